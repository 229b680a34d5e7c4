// A whole layer on seeded weights. The reference runs the call's first rows.
#include <algorithm>
#include <optional>
#include <string>

#include "attnkit/layer.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/sequences.hpp"
#include "layers/seeded.hpp"

namespace attnkit::cli {
namespace {

constexpr int kSampledTokens = 80;  // past the first chunk of any kernel
constexpr std::size_t kSampledSequences = 4;

const Checkpoint& checkpoint_of(const BenchCase& bench_case) {
  if (bench_case.inkling && bench_case.inkling->local) {
    static const Checkpoint local = seeded_checkpoint(inkling_config(kInklingLocalLayer));
    return local;
  }
  if (bench_case.inkling) {
    static const Checkpoint global = seeded_checkpoint(inkling_config(kInklingGlobalLayer));
    return global;
  }
  if (bench_case.is_kda) {
    static const Checkpoint kda = seeded_checkpoint(kda_config());
    return kda;
  }
  static const Checkpoint gdn = seeded_checkpoint(gdn_config());
  return gdn;
}

class LayerWorkload final : public Workload {
 public:
  LayerWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : context_(context),
        case_(c),
        batches_(context, c, copies),
        input_(Noise(DType::kBF16, {c.tokens(), c.hidden()}, 1, 1).upload(context)),
        output_(context.allocate(DType::kBF16, input_.tensor().shape())) {
    for (std::int64_t copy = 0; copy < copies; ++copy) {
      layers_.push_back(Layer::load(context, checkpoint_of(c), 0));
    }
    cache_spec_ = layers_[0].cache_spec(batches_.cache_options());
    cache_ = Cache(context, cache_spec_);
    for (const PoolSpec& pool : cache_spec_.pools) {
      Noise(pool.dtype, pool.shape, 0.2F, 2).fill(context, cache_.pool(pool.name));
    }
    context.reserve_workspace(layers_[0].workspace_bytes(context, c.tokens(), c.sequences()));
  }

  std::int64_t copies() const override { return batches_.copies(); }
  Work work() const override { return compulsory_work(case_, count_weights(checkpoint_of(case_))); }

  void launch(std::int64_t copy) override {
    layers_[copy].forward(context_, batches_.at(copy), input_.tensor(), cache_, output_.tensor());
  }

  std::vector<Check> launch_and_sample() override {
    BenchCase part = case_;
    part.lengths.resize(std::min(part.lengths.size(), part.inkling ? 2 : kSampledSequences));
    if (part.lengths[0] > kSampledTokens) part.lengths = {kSampledTokens};
    const auto first_rows = [&](const Buffer& rows) {
      return fetch(context_, rows.tensor().slice(0, 0, part.tokens()), DType::kF32);
    };

    Context reference({DeviceKind::kReference});
    const Layer layer = reference_layer(checkpoint_of(case_));
    const Cache cache(reference, layer.cache_spec(Batches(reference, part, 1).cache_options()));
    for (const PoolSpec& pool : cache_spec_.pools) {
      const Tensor& copy = cache.pool(pool.name);
      context_.copy(copy, cache_.pool(pool.name).slice(0, 0, copy.size(0)));
    }
    launch(0);

    return {[part, layer, cache, input = first_rows(input_), actual = first_rows(output_)] {
      Context context({DeviceKind::kReference});
      const Batches batches(context, part, 1);
      const Buffer expected = context.allocate(DType::kF32, actual.tensor().shape());
      context.reserve_workspace(layer.workspace_bytes(context, part.tokens(), part.sequences()));
      layer.forward(context, batches.at(0), input.tensor(), cache, expected.tensor());
      return relative_error(actual.tensor(), expected.tensor());
    }};
  }

 private:
  Context& context_;
  BenchCase case_;
  Batches batches_;
  Buffer input_;
  Buffer output_;
  std::vector<Layer> layers_;
  CacheSpec cache_spec_;
  Cache cache_;
};

}  // namespace

Layer reference_layer(const Checkpoint& checkpoint) {
  static const Checkpoint* loaded = nullptr;
  static std::optional<Layer> layer;
  if (loaded != &checkpoint) {
    Context reference({DeviceKind::kReference});
    layer = Layer::load(reference, checkpoint, 0, {.dtype = DType::kF32});
    loaded = &checkpoint;
  }
  return *layer;
}

std::int64_t count_weights(const Checkpoint& checkpoint) {
  std::int64_t count = 0;
  for (const std::string& name : checkpoint.tensor_names())
    count += checkpoint.tensor(name).numel();
  return count;
}

std::int64_t layer_copies(const BenchCase& bench_case, const Checkpoint& checkpoint,
                          std::int64_t rotation_bytes) {
  const std::int64_t bytes =
      count_weights(checkpoint) * static_cast<std::int64_t>(size_of(DType::kBF16)) +
      bench_case.state_bytes();
  return bench_case.phase == Phase::kPrefill ? 1 : ceil_div(rotation_bytes, bytes);
}

std::unique_ptr<Workload> make_layer_workload(Context& context, const BenchCase& bench_case,
                                              std::int64_t rotation_bytes) {
  return std::make_unique<LayerWorkload>(
      context, bench_case, layer_copies(bench_case, checkpoint_of(bench_case), rotation_bytes));
}

}  // namespace attnkit::cli
