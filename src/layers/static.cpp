// Grouped-query attention with RoPE. One set of weights serves Layer::forward, over a paged cache,
// and StaticLayer::step.
#include <cmath>

#include "attnkit/static_layer.hpp"
#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "io/checkpoint_state.hpp"
#include "layers/model_config.hpp"
#include "layers/paged_pools.hpp"
#include "layers/projection.hpp"
#include "layers/static_config.hpp"
#include "ops/checker.hpp"
#include "ops/static_ops.hpp"
#include "ops/step_ops.hpp"

namespace attnkit {

class detail::StaticBody final : public LayerBody {
 public:
  StaticBody(Context& context, const Identity& identity, const Weights& weights,
             const StaticConfig& config, const StaticLayerOptions& options)
      : LayerBody(identity),
        config_(config),
        options_(options),
        working_type_(backend_of(context).working_type(identity.dtype)),
        in_(context, weights, {"q", "k", "v"}, identity.dtype),
        out_(context, weights, {"out"}, identity.dtype),
        frequencies_(context.allocate(DType::kF64, {config.dim / 2})) {
    std::vector<double> frequencies = rope_frequencies(config.rope, config.dim);
    context.copy(frequencies_.tensor(), Tensor(frequencies.data(), DType::kF64, {config.dim / 2}));
    if (!config.head_norm) return;
    q_norm_ = weights.upload(context, {"q_norm"}, {config.dim});
    k_norm_ = weights.upload(context, {"k_norm"}, {config.dim});
  }

  const StaticConfig& config() const { return config_; }
  RopeLayout rope_layout() const { return options_.rope_layout; }

  CacheSpec cache_spec(const CacheOptions& options) const override {
    if (options.kv_dtype == DType::kF8E4M3) {
      fail(ErrorKind::kUnsupported, "a static layer has no FP8 cache");
    }
    return kv_cache_spec(options, config_.kv_heads, config_.dim, working_type_);
  }

  void forward(Step& step, const Batch& batch, const Tensor& input, const Cache& cache,
               const Tensor& output) const override {
    const auto halves = pool_halves(step, cache, "kv", config_.kv_heads, config_.dim);
    run(step, input, output, [&](const ops::RotaryHeads& heads, const Tensor& attended) {
      ops::rotary_paged_attention(step, batch, heads, frequencies_.tensor(),
                                  {halves.first, halves.second}, config_.window, attended);
    });
  }

  void static_step(Step& step, const Tensor& input, const StaticLayerIo& io,
                   const Tensor& output) const {
    require(step.backend.device() == identity().device, "it was loaded for ", identity().device,
            ", but the context is on ", step.backend.device());
    const ops::Checker check(step, "step");
    const auto as_rows = [&](const char* name, const Tensor& tensor, ops::Axis batch,
                             ops::Axis rows) {
      check.shape(name, tensor, {batch, rows, {"hidden_size", config_.hidden}});
      check.dtype(name, tensor, identity().dtype);
      check.that(tensor.is_contiguous() && tensor.numel() > 0, name,
                 " must be contiguous and not empty, got shape ", tensor.shape(), " with strides ",
                 tensor.strides());
      return tensor.reshape({tensor.size(0) * tensor.size(1), config_.hidden});
    };
    const Tensor x = as_rows("input", input, {"batch"}, {"rows"});
    const Tensor y = as_rows("output", output, {"batch", input.size(0)}, {"rows", input.size(1)});
    run(step, x, y, [&](const ops::RotaryHeads& heads, const Tensor& attended) {
      ops::static_attention(step, heads, input.size(0), io, options_.masked_softmax, attended);
    });
  }

 private:
  enum InputPart : std::uint8_t { kQ, kK, kV };

  template <class Attend>
  void run(Step& step, const Tensor& input, const Tensor& output, const Attend& attend) const {
    const StaticConfig& c = config_;
    const Tensor joined = in_(step, input);
    const Tensor attended = scratch_rows(step, working_type_, input.size(0), c.heads * c.dim);
    const HeadNorm norm = options_.norm_after_rope ? HeadNorm::kAfterRope : HeadNorm::kBeforeRope;
    attend({.q = in_.part(joined, kQ).unflatten(1, {c.heads, c.dim}),
            .k = in_.part(joined, kK).unflatten(1, {c.kv_heads, c.dim}),
            .v = in_.part(joined, kV).unflatten(1, {c.kv_heads, c.dim}),
            .norm = c.head_norm ? norm : HeadNorm::kNone,
            .q_norm = q_norm_.tensor(),
            .k_norm = k_norm_.tensor(),
            .epsilon = c.epsilon,
            .input_layout = options_.weight_layout,
            .output_layout = options_.rope_layout,
            .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(c.dim)))},
           attended.unflatten(1, {c.heads, c.dim}));
    ops::linear(step, attended, out_.matrix(), output, out_.bias());
  }

  StaticConfig config_;
  StaticLayerOptions options_;
  DType working_type_;
  Projection in_;
  Projection out_;
  Buffer frequencies_;
  Buffer q_norm_;
  Buffer k_norm_;
};

namespace {

using detail::StaticBody;

class StaticBlueprint final : public Blueprint {
 public:
  explicit StaticBlueprint(const StaticConfig& config) : config_(config) {}

  LayerInfo info(int index) const override { return config_.info(index); }
  WeightTable weight_table() const override { return config_.weight_table(); }

  std::unique_ptr<detail::LayerBody> build(Context& context,
                                           const detail::LayerBody::Identity& identity,
                                           const Weights& weights, int ranks) const override {
    return std::make_unique<StaticBody>(context, identity, weights, config_.share(ranks),
                                        StaticLayerOptions{});
  }

 private:
  StaticConfig config_;
};

// The model's own checks of the index and the layer's type come first.
StaticConfig checked_config(const ModelConfig& model, int index) {
  model.blueprint(index);
  return StaticConfig::read(model, index);
}

}  // namespace

std::unique_ptr<Blueprint> read_static(const ModelConfig& model, int index) {
  return std::make_unique<StaticBlueprint>(StaticConfig::read(model, index));
}

StaticModel describe_static_model(const Checkpoint& checkpoint) {
  const ModelConfig config(config_of(checkpoint));
  const StaticConfig first = StaticConfig::read(config, 0);
  const Json vocab_size = config.fields()["vocab_size"];
  StaticModel model{.head_dim = first.dim,
                    .rope = first.rope,
                    .max_positions = first.max_positions,
                    .vocab_size = vocab_size ? vocab_size.integer(1, INT32_MAX) : 0};
  for (int index = 0; index < config.layer_count(); ++index) {
    model.layers.push_back({index, first.kv_heads, checked_config(config, index).window});
  }
  return model;
}

StaticLayer::StaticLayer(std::shared_ptr<const StaticBody> body) : body_(std::move(body)) {}

StaticLayer StaticLayer::load(Context& context, const Checkpoint& checkpoint, int index,
                              const StaticLayerOptions& options) {
  return in_layer(index, [&] {
    check_layer_dtype(options.dtype, context.device());
    const StaticConfig config = checked_config(ModelConfig(config_of(checkpoint)), index);
    const Weights weights(checkpoint, index, config.weight_table(), {});
    const StaticBody::Identity identity{config.info(index), options.dtype, context.device()};
    return StaticLayer(std::make_shared<StaticBody>(context, identity, weights, config, options));
  });
}

const StaticBody& StaticLayer::body() const {
  require(body_ != nullptr, "the layer was moved from");
  return *body_;
}

std::int64_t StaticLayer::hidden_size() const { return body().config().hidden; }

DType StaticLayer::dtype() const { return body().identity().dtype; }

Device StaticLayer::device() const { return body().identity().device; }

std::size_t StaticLayer::workspace_bytes(Context& context, std::int64_t batch, std::int64_t rows,
                                         std::int64_t slots) const {
  const StaticConfig& c = body().config();
  return in_layer(body().identity().info.index, [&] {
    require(batch >= 1 && rows >= 1 && slots >= 0 && std::max({batch, rows, slots}) < INT32_MAX,
            "workspace_bytes: batch and rows must be positive and slots not negative, all in 32 "
            "bits; got ",
            batch, ", ", rows, " and ", slots);
    const auto shaped = [&](const Dims& shape) {
      return Tensor(nullptr, dtype(), shape, device());
    };
    const Tensor table = shaped({rows, rope_width(body().rope_layout(), c.dim)});
    const Tensor cached = shaped({batch, c.kv_heads, slots, c.dim});
    const Tensor fresh = shaped({batch, c.kv_heads, rows, c.dim});
    const Tensor x = shaped({batch, rows, c.hidden});
    const StaticLayerIo io{table, table, shaped({rows, slots + rows}), cached, cached,
                           fresh, fresh};
    return plan_step(context, [&](Step& step) { body().static_step(step, x, io, x); });
  });
}

void StaticLayer::step(Context& context, const Tensor& input, const StaticLayerIo& io,
                       const Tensor& output) const {
  in_layer(body().identity().info.index, [&] {
    run_step(context, "step", [&](Step& step) { body().static_step(step, input, io, output); });
  });
}

}  // namespace attnkit
