#include "cli/bench/data.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "core/elements.hpp"

namespace attnkit::cli {
namespace {

// A prime, so that no two rows or heads line up.
constexpr std::int64_t kNoisePeriod = 524287;

Buffer upload_ints(Context& context, std::vector<std::int32_t> values, const Dims& shape) {
  Buffer buffer = context.allocate(DType::kI32, shape);
  context.copy(buffer.tensor(), Tensor(values.data(), DType::kI32, shape));
  return buffer;
}

}  // namespace

double bias_for_decay(double decay) { return std::log(std::expm1(decay)); }

// The device doubles what it has.
void fill_with_copies(Context& context, const Tensor& to, const Tensor& pattern) {
  const std::int64_t count = to.numel();
  const Tensor flat = to.reshape({count});
  std::int64_t done = std::min(count, pattern.numel());
  context.copy(flat.slice(0, 0, done), pattern.reshape({pattern.numel()}).slice(0, 0, done));
  for (; done < count; done *= 2) {
    const std::int64_t length = std::min(done, count - done);
    context.copy(flat.slice(0, done, length), flat.slice(0, 0, length));
  }
}

Noise::Noise(DType dtype, const Dims& shape, float deviation, unsigned seed)
    : whole_(nullptr, dtype, shape),
      period_(allocate_on_host(dtype, {std::min(whole_.numel(), kNoisePeriod)})) {
  // Drawn from a table, since converting each value would take most of a case's set-up.
  constexpr int kLevelBits = 12;
  constexpr int kLevels = 1 << kLevelBits;
  std::vector<std::uint64_t> levels(kLevels);
  for (int i = 0; i < kLevels; ++i) {
    store_element(&levels[i], dtype, 0, deviation * std::sqrt(3.0) * ((2 * i + 1.0) / kLevels - 1));
  }
  const std::size_t size = size_of(dtype);
  const auto count = static_cast<std::size_t>(period_.tensor().numel());
  std::vector<std::byte> values(count * size + sizeof(std::uint64_t));
  std::mt19937_64 engine(seed);
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < count; ++i, bits >>= kLevelBits) {
    if (i % (64 / kLevelBits) == 0) bits = engine();
    std::memcpy(&values[i * size], &levels[bits % kLevels], sizeof(std::uint64_t));
  }
  std::memcpy(period_.tensor().data(), values.data(), count * size);
}

void Noise::fill(Context& context, const Tensor& tensor) const {
  fill_with_copies(context, tensor, period_.tensor());
}

Buffer Noise::upload(Context& context) const {
  Buffer buffer = context.allocate(whole_.dtype(), whole_.shape());
  fill(context, buffer.tensor());
  return buffer;
}

Buffer Noise::head(std::int64_t first_token, std::int64_t tokens, std::int64_t index) const {
  Buffer part = allocate_on_host(DType::kF64, whole_.slice(0, 0, tokens).slice(1, 0, 1).shape());
  auto* next = static_cast<double*>(part.tensor().data());
  const std::int64_t dim = whole_.stride(1);
  for (std::int64_t token = first_token; token < first_token + tokens; ++token) {
    const std::int64_t first = token * whole_.stride(0) + index * dim;
    for (std::int64_t i = first; i < first + dim; ++i) {
      *next++ = load_element(period_.tensor().data(), whole_.dtype(), i % kNoisePeriod);
    }
  }
  return part;
}

Buffer fetch(Context& context, const Tensor& tensor, DType dtype) {
  Buffer buffer = allocate_on_host(dtype, tensor.shape());
  context.copy(buffer.tensor(), tensor);
  return buffer;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  double difference = 0;
  double norm = 0;
  for (std::int64_t i = 0, count = expected.numel(); i < count; ++i) {
    const double value = load_element(expected.data(), expected.dtype(), i);
    difference += std::pow(load_element(actual.data(), actual.dtype(), i) - value, 2);
    norm += value * value;
  }
  return std::sqrt(difference / norm);
}

double worse_error(double a, double b) { return std::isnan(a) || a > b ? a : b; }

Batches::Batches(Context& context, const BenchCase& bench_case, std::int64_t copies)
    : max_length_(std::ranges::max(bench_case.lengths)),
      max_context_(bench_case.past + max_length_) {
  const std::int64_t sequences = bench_case.sequences();
  const int columns = bench_case.slots_per_sequence();
  std::vector<std::int32_t> offsets(sequences + 1);
  std::partial_sum(bench_case.lengths.begin(), bench_case.lengths.end(), offsets.begin() + 1);
  offsets_ = upload_ints(context, offsets, {sequences + 1});
  std::vector<std::int32_t> slots(copies * sequences * columns);
  std::iota(slots.begin(), slots.end(), 0);
  slots_ = upload_ints(context, slots, {copies, sequences, columns});
  if (bench_case.inkling || bench_case.sparse || bench_case.mla) {
    const auto context_length = static_cast<std::int32_t>(max_context_);
    context_lengths_ = upload_ints(context, std::vector(sequences, context_length), {sequences});
    const std::int64_t run = bench_case.pages_per_sequence();
    std::vector<std::int32_t> pages(copies * sequences * run);
    std::iota(pages.begin(), pages.end(), 0);
    for (auto first = pages.begin(); first != pages.end(); first += run) {
      std::shuffle(first, first + run, std::minstd_rand(run));
    }
    pages_ = upload_ints(context, pages, {copies, sequences, run});
  } else if (bench_case.phase == Phase::kVerify && bench_case.deferred) {
    std::vector<std::int32_t> chains(bench_case.tokens());
    for (int row = 0; row < std::ssize(chains); ++row) chains[row] = row % max_length_ - 1;
    parents_ = upload_ints(context, chains, {bench_case.tokens()});
    kept_ = upload_ints(context, bench_case.lengths, {sequences});
  } else if (bench_case.phase == Phase::kVerify) {
    accepted_ = upload_ints(context, std::vector(sequences, columns), {sequences});
  }
}

Batch Batches::at(std::int64_t copy) const {
  const PageTable table{pages() > 0 ? pages_.tensor().select(0, copy) : Tensor()};
  return {.offsets = offsets_.tensor(),
          .slots = slots_.tensor().select(0, copy),
          .accepted = accepted_.tensor(),
          .max_length = max_length_,
          .context_lengths = context_lengths_.tensor(),
          .kv_pages = table,
          .conv_pages = table,
          .max_context = max_context_,
          .parents = parents_.tensor()};
}

CacheOptions Batches::cache_options() const {
  return {.slots = slots(),
          .pages = pages(),
          .conv_pages = pages(),
          .page_size = kPageSize,
          .conv_page_size = kPageSize};
}

}  // namespace attnkit::cli
