// The host side of static attention. A step is a pure function of fixed shapes; the manager owns
// its caches, masks and position, and knows no runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/lookahead.hpp"
#include "attnkit/rope.hpp"
#include "attnkit/tensor.hpp"

namespace attnkit {

namespace detail {
struct ManagerState;
}

struct StaticLayerShape {
  int index = 0;
  std::int64_t kv_heads = 1;
  /// A token sees this many keys, counting its own. Without it, a token sees all.
  std::optional<std::int64_t> window;
};

/// What the manager needs to know of a model.
struct StaticModel {
  std::vector<StaticLayerShape> layers;
  std::int64_t head_dim = 0;
  Rope rope;
  std::int64_t max_positions = 0;
  std::int64_t vocab_size = 0;  // 0 for layers alone, which have no logits
};

enum class CacheStyle : std::uint8_t {
  kShiftPointer,  // oldest first, newest in the last slot; a commit moves the tensor's address
  kSmartMask,     // a ring: position p lies in slot p % length, and the address never changes
};

struct StaticOptions {
  /// The rows of each step that the model can run. All share one set of caches.
  std::vector<std::int64_t> step_lengths;
  /// Slots: one number for all layers, or one for each. A windowed layer needs window - 1.
  std::vector<std::int64_t> cache_lengths;
  std::int64_t batch = 1;
  CacheStyle style = CacheStyle::kShiftPointer;
  /// Lets a layer without a window forget its oldest tokens, where it would report a full cache.
  /// Every row then sees the whole cache, so results depend on the step's length.
  bool evict = false;

  // The layout of the step's tensors.

  bool split_heads = false;      // a cache tensor for each KV head, not for each layer
  bool transposed_keys = false;  // keys are stored [..., head_dim, slots]
  bool last_logits_only = false;
  RopeLayout rope_layout = RopeLayout::kHalfSplit;
  DType cache_dtype = DType::kF32;
  DType mask_dtype = DType::kF32;
  DType rope_dtype = DType::kF32;
  DType logits_dtype = DType::kF32;
  double mask_visible = 0;
  double mask_hidden = -std::numeric_limits<double>::infinity();

  /// Optional. Gives the memory of every tensor, for example memory shared with an accelerator.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate;
};

/// What one layer's step reads and writes. Splitting and transposing show only in the strides.
struct StaticLayerIo {
  Tensor cos;         // [rows, head_dim] if half-split, [rows, head_dim / 2] if interleaved
  Tensor sin;         // likewise
  Tensor mask;        // [rows, slots + rows]: the cache's slots, then this step's rows
  Tensor keys;        // [batch, kv_heads, slots, head_dim]; may be left out if there are no slots
  Tensor values;      // likewise
  Tensor new_keys;    // [batch, kv_heads, rows, head_dim]; written
  Tensor new_values;  // likewise
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// The CPU tensors of one step length. The object stays where it is, and so does their memory,
/// except for the caches of kShiftPointer.
struct StaticStep {
  std::int64_t length = 0;
  Tensor tokens;    // [batch, length] int64, padded with 0
  Tensor last_row;  // [1] int64: the last row that is not padding
  Tensor logits;    // [batch, length or 1, vocab_size]; written
  std::vector<StaticLayerIo> layers;

  /// The same memory as the flat, contiguous inputs and outputs of an exported graph.
  std::vector<NamedTensor> inputs;
  std::vector<NamedTensor> outputs;
  /// The input or output of this name, checked against what a graph declares.
  const Tensor& bind(std::string_view name, DType dtype, const Dims& shape) const;
};

/// Runs the model: it reads the step's inputs and writes its outputs.
using StepFunction = std::function<void(const StaticStep& step)>;
/// Chooses a token from logits [vocab_size].
using Sampler = std::function<Token(const Tensor& logits)>;
/// The index of the largest of logits [vocab_size], the lowest on ties. NaN is an error.
Token greedy_token(const Tensor& logits);

/// The sequences of a batch advance together. No step allocates, and a call that is refused changes
/// nothing. If a callback throws, what was committed before stays.
class StaticManager {
 public:
  StaticManager(const StaticModel& model, const StaticOptions& options);
  StaticManager(StaticManager&&) noexcept;
  StaticManager& operator=(StaticManager&&) noexcept;
  ~StaticManager();

  /// The tokens committed so far.
  std::int64_t position() const;
  /// How many more tokens decoding can emit.
  std::int64_t room() const;
  const StaticStep& step(std::int64_t length) const;
  void reset();

  /// Runs and commits tokens [batch, count], in chunks of the longest step. `on_logits` gets each
  /// chunk's [batch, real rows or 1, vocab_size]. Returns the last token's [batch, vocab_size],
  /// which is valid until the next step.
  Tensor prefill(const StepFunction& model, std::span<const Token> tokens,
                 const std::function<void(const Tensor& logits)>& on_logits = {});
  /// Continues from `token`, which is not committed yet. It needs a batch of 1.
  Generation decode(const StepFunction& model, Token token, const DecodeOptions& options,
                    const Sampler& sampler = greedy_token);
  /// Gives the same tokens as greedy `decode`. It needs the logits of all rows.
  Generation decode_lookahead(const StepFunction& model, Token token, const DecodeOptions& options,
                              NgramPool& pool, std::int64_t window);

  // For a loop of your own.

  /// Sets the masks, RoPE rows and `last_row` of the shortest step that has this many rows.
  const StaticStep& prepare(std::int64_t rows);
  const StaticStep& prepare(const RowLinks& links);
  /// Appends prepared rows of that step's new keys and values to every cache.
  void commit(std::int64_t first_row, std::int64_t rows);

 private:
  detail::ManagerState& state() const;

  std::unique_ptr<detail::ManagerState> state_;
};

}  // namespace attnkit
