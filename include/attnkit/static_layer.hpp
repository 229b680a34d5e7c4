// The attention of Llama, Qwen2 and Qwen3 as a step of fixed shapes. For ragged batches over a
// paged cache, load the same layer as an attnkit::Layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"
#include "attnkit/static_manager.hpp"

namespace attnkit {

namespace detail {
class StaticBody;
}

/// Reads only the config.
StaticModel describe_static_model(const Checkpoint& checkpoint);

struct StaticLayerOptions {
  /// The type of the input and the output.
  DType dtype = DType::kBF16;
  /// How the checkpoint's q and k weights pair their channels.
  RopeLayout weight_layout = RopeLayout::kHalfSplit;
  /// That of the step's cos, sin and keys. The output does not depend on it.
  RopeLayout rope_layout = RopeLayout::kHalfSplit;
  /// Where the q and k norm stands, if the layer has one.
  bool norm_after_rope = false;
  /// Gives hidden columns their row's lowest score minus 20, as some quantised graphs do. They are
  /// then read, so they must be finite.
  bool masked_softmax = false;
};

/// Copies share the weights; threads may too, each with its own context.
class StaticLayer {
 public:
  static StaticLayer load(Context& context, const Checkpoint& checkpoint, int index,
                          const StaticLayerOptions& options = {});

  std::int64_t hidden_size() const;
  DType dtype() const;
  Device device() const;

  /// Enough workspace for any step that is no larger than this.
  std::size_t workspace_bytes(Context& context, std::int64_t batch, std::int64_t rows,
                              std::int64_t slots) const;

  /// `input` and `output` are contiguous [batch, rows, hidden_size]. All tensors are on the
  /// context's device, and those of `io` have any floating types, one for keys and values.
  ///
  /// A mask entry of 0 shows a column and any other hides it. Cache slots that no row sees may hold
  /// anything. It writes no cache, and neither allocates nor waits for the device.
  void step(Context& context, const Tensor& input, const StaticLayerIo& io,
            const Tensor& output) const;

 private:
  explicit StaticLayer(std::shared_ptr<const detail::StaticBody> body);
  const detail::StaticBody& body() const;

  std::shared_ptr<const detail::StaticBody> body_;
};

}  // namespace attnkit
