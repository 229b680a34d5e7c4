#include "core/parallel_backend.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/backend.hpp"
#include "core/elements.hpp"

namespace attnkit {
namespace {

struct HostElements {
  double load(const void* data, DType dtype, std::int64_t offset) const {
    return load_element(data, dtype, offset);
  }
  void store(void* data, DType dtype, std::int64_t offset, double value) const {
    store_element(data, dtype, offset, value);
  }
};

void fill_run(std::byte* to, std::size_t bytes, std::uint64_t pattern) {
  const std::size_t whole = bytes - bytes % sizeof(pattern);
  for (std::size_t at = 0; at < whole; at += sizeof(pattern)) {
    std::memcpy(to + at, &pattern, sizeof(pattern));
  }
  std::memcpy(to + whole, &pattern, bytes - whole);
}

// The sums are fp64 because decayed maps would make fp32 products subnormal, which is slow.
template <class Real>
void chain_row(const ChainCall& call, int sequence, int head, int value) {
  const int keys = call.key_dim;
  const std::int64_t flat_head = std::int64_t{sequence} * call.heads + head;
  const StatePool& pool = call.pool;
  const auto in_pool = [&](int key) {
    return pool.offset(call.slots.in_pool[sequence], head, value, key);
  };
  std::array<double, kMaxHeadDim> row{};
  for (int key = 0; key < keys && call.slots.fresh[sequence] == 0; ++key) {
    row[key] = load_element(pool.data, pool.dtype, in_pool(key));
  }
  for (int piece = 0; piece < call.ranks; ++piece) {
    if (piece == call.rank) {
      std::copy_n(row.begin(), keys,
                  static_cast<Real*>(call.entering) + (flat_head * call.value_dim + value) * keys);
    }
    const Real* map = static_cast<const Real*>(call.maps) + call.map_at(piece, flat_head);
    std::array<double, kMaxHeadDim> next;
    std::copy_n(map + value * keys, keys, next.begin());
    for (int from = 0; from < keys; ++from) {
      if (row[from] == 0) continue;
      const Real* factors = map + (call.value_dim + from) * keys;
      for (int key = 0; key < keys; ++key) next[key] += row[from] * factors[key];
    }
    std::copy_n(next.begin(), keys, row.begin());
  }
  for (int key = 0; key < keys; ++key) store_element(pool.data, pool.dtype, in_pool(key), row[key]);
}

[[noreturn]] void refuse_nccl() {
  fail(ErrorKind::kUnsupported, "NCCL needs a context on a CUDA device");
}

}  // namespace

ParallelBackend::~ParallelBackend() = default;

void ParallelBackend::copy(Step& step, const CopyCall& call) {
  for (std::int64_t index = 0; !step.planning && index < call.runs(); ++index) {
    const CopyCall::Run run = call.run(index);
    if (run.to == nullptr) continue;
    if (call.fills) {
      fill_run(run.to, call.run_bytes, call.pattern);
    } else {
      std::memcpy(run.to, run.from, call.run_bytes);
    }
  }
}

void ParallelBackend::run_job(Step& step, std::int64_t count, const Job& job) {
  if (step.planning) return;
  const auto run = [count](const auto& work) {
    for (std::int64_t index = 0; index < count; ++index) run_job_at<HostElements>(work, index);
  };
  std::visit(run, job);
}

void ParallelBackend::chain_states(Step& step, const ChainCall& call) {
  step.log.ran("host.chain_states");
  const auto chain = call.dtype == DType::kF64 ? chain_row<double> : chain_row<float>;
  for (int sequence = 0; !step.planning && sequence < call.sequences; ++sequence) {
    for (int head = 0; head < call.heads && call.slots.in_pool[sequence] >= 0; ++head) {
      for (int value = 0; value < call.value_dim; ++value) chain(call, sequence, head, value);
    }
  }
}

std::shared_ptr<Communicator> ParallelBackend::start_nccl(Context& /*context*/,
                                                          Communicator& /*peers*/,
                                                          Timeout /*timeout*/) {
  refuse_nccl();
}

std::shared_ptr<Communicator> ParallelBackend::adopt_nccl(void* /*nccl_comm*/) { refuse_nccl(); }

ParallelBackend& parallel_backend(Backend& backend) {
  static ParallelBackend host;
  auto* own = dynamic_cast<ParallelBackend*>(&backend);
  return own != nullptr ? *own : host;
}

}  // namespace attnkit
