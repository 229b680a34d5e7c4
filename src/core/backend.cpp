#include "core/backend.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "core/indexed_copy.hpp"

namespace attnkit {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

class HostRecording final : public Recording {
 public:
  explicit HostRecording(std::function<void(void*)> work) : work_(std::move(work)) {}

  double replay() override {
    const auto start = std::chrono::steady_clock::now();
    work_(nullptr);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::micro>(elapsed).count();
  }

 private:
  std::function<void(void*)> work_;
};

struct SeparateHeads final : PackedMatrix {
  using PackedMatrix::PackedMatrix;

  std::vector<std::unique_ptr<PackedMatrix>> heads;
};

[[noreturn]] void fail_to_allocate(std::size_t bytes) {
  fail(ErrorKind::kDevice, "cannot allocate ", bytes, " bytes of CPU memory");
}

// Mapped pages are zero without being touched, and huge ones spare the TLB when weights stream.
std::shared_ptr<void> map_pages(std::size_t bytes) {
  const std::size_t mapped = bytes + kHugePageBytes;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_to_allocate(bytes);
  void* data = base;
  std::size_t space = mapped;
  std::align(kHugePageBytes, bytes, data, space);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, [base, mapped](void* /*data*/) { munmap(base, mapped); }};
}

}  // namespace

Backend::~Backend() = default;

std::shared_ptr<void> Backend::allocate(std::size_t bytes) {
  if (bytes >= kHugePageBytes) return map_pages(bytes);
  const std::size_t blocks = std::max<std::size_t>(ceil_div(bytes, Arena::kAlignment), 1);
  void* data = std::aligned_alloc(Arena::kAlignment, blocks * Arena::kAlignment);
  if (data == nullptr) fail_to_allocate(bytes);
  std::memset(data, 0, blocks * Arena::kAlignment);
  return {data, std::free};
}

void Backend::upload(const Step& /*step*/, std::int32_t* to, std::span<const std::int32_t> values) {
  std::ranges::copy(values, to);
}

void Backend::copy_bytes(void* to, const void* from, std::size_t bytes, void* /*stream*/) {
  std::memmove(to, from, bytes);
}

void Backend::synchronize(void* /*stream*/) {}

std::unique_ptr<Recording> Backend::record(std::function<void(void*)> work) {
  return std::make_unique<HostRecording>(std::move(work));
}

std::unique_ptr<PackedMatrix> Backend::pack_heads(std::span<const Tensor> heads,
                                                  DType activations) {
  auto packed = std::make_unique<SeparateHeads>(heads.front().size(0), heads.front().size(1));
  for (const Tensor& head : heads) packed->heads.push_back(pack({&head, 1}, activations));
  return packed;
}

void Backend::head_linear(Step& step, const HeadLinearCall& call) {
  const auto* packed = dynamic_cast<const SeparateHeads*>(call.weight);
  require(packed != nullptr && std::ssize(packed->heads) == call.input.size(1),
          "head_linear: the weights were not packed for ", call.input.size(1), " heads on ",
          device());
  for (std::int64_t head = 0; head < call.input.size(1); ++head) {
    KernelLog repeated;
    Step own{*this,         step.stream,  step.arena, head == 0 ? step.log : repeated,
             step.planning, step.has_data};
    linear(own,
           {call.input.select(1, head), packed->heads[head].get(), call.output.select(1, head)});
    step.arena = own.arena;
  }
}

void Backend::delta_mixer(Step& step, const MixerCall& call) {
  const Arena::Scope scope(step.arena);
  DeltaRuleCall rule = call.rule;
  const auto convolve = [&](const Rows& input, const ConvPart& conv, int heads, int dim) {
    // The reference, which takes rows of any type, must not round keys that are nearly equal.
    const DType dtype = working_type(input.dtype);
    void* data = step.arena.take(size_of(dtype) * rule.sequences.rows * heads * dim);
    const Rows output = Rows::contiguous(data, dtype, heads, dim);
    causal_conv(step, {rule.sequences, heads, dim, input, output, conv});
    return output;
  };
  rule.q = convolve(rule.q, call.q_conv, rule.key_heads, rule.key_dim);
  rule.k = convolve(rule.k, call.k_conv, rule.key_heads, rule.key_dim);
  rule.v = convolve(rule.v, call.v_conv, rule.value_heads, rule.value_dim);
  delta_rule(step, rule);
  gated_norm(step, {rule.sequences.rows, rule.value_heads, rule.value_dim, rule.output, rule.output,
                    call.norm});
}

void Backend::indexed_copy(Step& step, const IndexedCopyCall& call) {
  if (step.planning) return;
  for (int index = 0; index < call.count; ++index) {
    std::byte* to = call.to.entry(index);
    const std::byte* from = call.from.entry(index);
    if (to != nullptr && from != nullptr) std::memcpy(to, from, call.bytes);
  }
}

void Backend::commit(Step& /*step*/, const CommitCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "commit: no kernel on ", device());
}

void Backend::fold(Step& /*step*/, const FoldCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "fold: no kernel on ", device());
}

void Backend::inkling_prepare(Step& /*step*/, const InklingPrepareCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "inkling_prepare: no kernel on ", device());
}

void Backend::paged_attention(Step& /*step*/, const PagedAttentionCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "paged_attention: no kernel on ", device());
}

void Backend::rotate(Step& /*step*/, const RotateCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "rotate: no kernel on ", device());
}

void Backend::masked_attention(Step& /*step*/, const MaskedAttentionCall& /*call*/) {
  fail(ErrorKind::kUnsupported, "masked_attention: no kernel on ", device());
}

SparseBackend& Backend::sparse() {
  fail(ErrorKind::kUnsupported, "sparse MLA: no kernels on ", device());
}

}  // namespace attnkit
