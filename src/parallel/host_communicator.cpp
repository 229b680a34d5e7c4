#include "parallel/host_communicator.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "core/sequences.hpp"

namespace attnkit::parallel {
namespace {

template <class Stored, class Widen, class Round>
void add_parts(void* sums, const void* parts, std::int64_t count, int ranks, const Widen& widen,
               const Round& round) {
  constexpr std::int64_t kBlock = 1024;
  for (std::int64_t first = 0; first < count; first += kBlock) {
    const std::int64_t length = std::min(kBlock, count - first);
    std::array<decltype(widen(Stored())), kBlock> totals{};
    for (int rank = 0; rank < ranks; ++rank) {
      const Stored* part = static_cast<const Stored*>(parts) + rank * count + first;
      for (std::int64_t i = 0; i < length; ++i) totals[i] += widen(part[i]);
    }
    std::transform(totals.begin(), totals.begin() + length, static_cast<Stored*>(sums) + first,
                   round);
  }
}

void add_parts(void* sums, const void* parts, std::int64_t count, int ranks, DType dtype) {
  const auto same = [](auto value) { return value; };
  if (dtype == DType::kBF16) {
    add_parts<std::uint16_t>(sums, parts, count, ranks, bf16_to_float, float_to_bf16);
  } else if (dtype == DType::kF16) {
    add_parts<std::uint16_t>(sums, parts, count, ranks, f16_to_float, float_to_f16);
  } else if (dtype == DType::kF32) {
    add_parts<float>(sums, parts, count, ranks, same, same);
  } else {
    add_parts<double>(sums, parts, count, ranks, same, same);
  }
}

}  // namespace

void check_timeout(Timeout timeout) {
  constexpr Timeout kLongest = std::chrono::hours(24 * 365);
  require(timeout.count() > 0 && timeout <= kLongest,
          "the timeout must be positive and at most a year, got ", timeout.count(), " s");
}

void HostCommunicator::check_intents(std::span<const Intent> intents) {
  const auto describe = [](const Intent& intent) {
    constexpr std::array kNames = {"all_reduce", "all_gather", "all_to_all"};
    return concat(kNames.at(intent.operation), " with ", intent.bytes, " bytes of ", intent.dtype,
                  " for each rank");
  };
  for (std::size_t rank = 1; rank < intents.size(); ++rank) {
    if (intents[rank] == intents[0]) continue;
    // Not a refusal: the step has already changed the cache.
    fail(ErrorKind::kDevice, "the ranks' calls differ: rank 0 is in ", describe(intents[0]),
         ", but rank ", rank, " is in ", describe(intents[rank]));
  }
}

void HostCommunicator::stage(Context& context, const Tensor& tensor, std::int64_t part_bytes) {
  const std::size_t bytes = part_bytes * size();
  for (std::vector<std::byte>* buffer : {&buffers_->sent, &buffers_->received}) {
    if (buffer->size() < bytes) buffer->resize(bytes);
  }
  context.copy(Tensor(buffers_->sent.data(), tensor.dtype(), tensor.shape()), tensor);
}

void HostCommunicator::unstage(Context& context, const Tensor& tensor) {
  context.copy(tensor, Tensor(buffers_->received.data(), tensor.dtype(), tensor.shape()));
}

// Each rank adds one part of the values for all.
void HostCommunicator::sum(Context& context, const Tensor& values) {
  const DType dtype = values.dtype();
  const std::int64_t part = ceil_div<std::int64_t>(values.numel(), size());
  const Intent intent{part * static_cast<std::int64_t>(size_of(dtype)), Intent::kAllReduce, dtype};
  stage(context, values, intent.bytes);
  deal(intent, /*apart=*/true);
  add_parts(buffers_->sent.data(), buffers_->received.data(), part, size(), dtype);
  deal(intent, /*apart=*/false);
  unstage(context, values);
}

void HostCommunicator::gather(Context& context, const Tensor& own, const Tensor& all) {
  stage(context, own, bytes_of(own));
  deal({bytes_of(own), Intent::kAllGather, own.dtype()}, /*apart=*/false);
  unstage(context, all);
}

void HostCommunicator::exchange(Context& context, const Tensor& sent, const Tensor& received) {
  const Intent intent{bytes_of(sent) / size(), Intent::kAllToAll, sent.dtype()};
  stage(context, sent, intent.bytes);
  deal(intent, /*apart=*/true);
  unstage(context, received);
}

}  // namespace attnkit::parallel
