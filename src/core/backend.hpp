#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "attnkit/context.hpp"
#include "core/attention_calls.hpp"
#include "core/calls.hpp"
#include "core/step.hpp"

namespace attnkit {

struct CommitCall;           // in core/ring.hpp
struct FoldCall;             // likewise
struct RotateCall;           // in core/static_calls.hpp
struct MaskedAttentionCall;  // likewise
struct IndexedCopyCall;      // in core/indexed_copy.hpp
class SparseBackend;         // in core/sparse_backend.hpp

/// A projection's weights in a back end's own layout. Any context on that device can use them.
class PackedMatrix {
 public:
  PackedMatrix(std::int64_t outputs, std::int64_t inputs) : outputs_(outputs), inputs_(inputs) {}
  virtual ~PackedMatrix() = default;

  std::int64_t outputs() const { return outputs_; }
  std::int64_t inputs() const { return inputs_; }

 private:
  std::int64_t outputs_;
  std::int64_t inputs_;
};

/// output = input * weight^T + bias. Both have contiguous rows and any row stride. Their type is
/// the one given to `pack`, or on the reference back end any floating type.
struct LinearCall {
  Tensor input;  // [tokens, inputs]
  const PackedMatrix* weight = nullptr;
  Tensor output;  // [tokens, outputs], or only the leading ones
  Tensor bias;    // optional [outputs], contiguous, from `allocate`, of the working type
};

/// A product for each head, under the rules of LinearCall, but with all its outputs.
struct HeadLinearCall {
  Tensor input;                          // [tokens, heads, inputs]
  const PackedMatrix* weight = nullptr;  // from `pack_heads`; its sizes are one head's
  Tensor output;                         // [tokens, heads, outputs]
};

/// Work that can be run again on the same memory: a CUDA graph on a GPU.
class Recording {
 public:
  virtual ~Recording() = default;
  /// Runs it, waits for it, and returns the microseconds that it took.
  virtual double replay() = 0;
};

/// What a device implements. Each context has its own instance, so it needs no locks.
///
/// An operation gets checked arguments and at least one row. It takes its workspace, logs its
/// kernels, and returns before touching any tensor if `step.planning`. The workspace that it takes
/// must not shrink when rows or sequences are added.
class Backend {
 public:
  virtual ~Backend();

  virtual Device device() const = 0;
  virtual std::string description() const = 0;
  /// The type of a layer's intermediate values, given that of its input.
  virtual DType working_type(DType activations) const { return activations; }

  /// Zero-filled and aligned to Arena::kAlignment. The defaults of these serve CPU memory.
  virtual std::shared_ptr<void> allocate(std::size_t bytes);
  /// Between this device and the CPU, either way, after the stream's earlier work. It waits.
  virtual void copy_bytes(void* to, const void* from, std::size_t bytes, void* stream);
  virtual void synchronize(void* stream);
  /// Writes the CPU's `values` to this device after the stream's earlier work, without waiting.
  /// They may change once it returns.
  virtual void upload(const Step& step, std::int32_t* to, std::span<const std::int32_t> values);
  /// Whether the stream's work is going into a CUDA graph.
  virtual bool is_capturing(void* /*stream*/) { return false; }
  /// `work` must run on the stream that it is given, and stay callable while the recording lives.
  virtual std::unique_ptr<Recording> record(std::function<void(void* stream)> work);

  /// Stacks `blocks`: CPU tensors [rows, inputs] with contiguous rows, of any floating types and
  /// perhaps unaligned. Weights may be rounded to `activations`, and no further.
  virtual std::unique_ptr<PackedMatrix> pack(std::span<const Tensor> blocks, DType activations) = 0;

  /// As `pack`, for blocks of one shape that stay apart. The defaults of this and of `head_linear`
  /// treat each head as a projection of its own.
  virtual std::unique_ptr<PackedMatrix> pack_heads(std::span<const Tensor> heads,
                                                   DType activations);

  virtual void linear(Step& step, const LinearCall& call) = 0;
  virtual void head_linear(Step& step, const HeadLinearCall& call);
  virtual void causal_conv(Step& step, const ConvCall& call) = 0;
  virtual void delta_rule(Step& step, const DeltaRuleCall& call) = 0;
  virtual void gated_norm(Step& step, const NormCall& call) = 0;
  /// The default composes the three operations above, and defines what an override must give.
  virtual void delta_mixer(Step& step, const MixerCall& call);

  /// The default serves CPU memory.
  virtual void indexed_copy(Step& step, const IndexedCopyCall& call);

  /// The defaults of these refuse the call.
  virtual void commit(Step& step, const CommitCall& call);
  virtual void fold(Step& step, const FoldCall& call);
  virtual void inkling_prepare(Step& step, const InklingPrepareCall& call);
  virtual void paged_attention(Step& step, const PagedAttentionCall& call);
  virtual void rotate(Step& step, const RotateCall& call);
  virtual void masked_attention(Step& step, const MaskedAttentionCall& call);
  virtual SparseBackend& sparse();
};

/// Where the tensors of a back end live.
inline Device memory_of(Device device) {
  return device.kind == DeviceKind::kCuda ? device : Device{};
}

std::unique_ptr<Backend> make_reference_backend(int threads);
std::unique_ptr<Backend> make_cpu_backend(const ContextOptions& options);

}  // namespace attnkit

// What the CUDA library exports. Both throw attnkit::Error; the caller owns the back end.
extern "C" int attnkit_cuda_device_count();
extern "C" attnkit::Backend* attnkit_cuda_make_backend(int index,
                                                       const attnkit::ContextOptions* options);
