// A whole sparse MLA layer on seeded weights. The reference attends to the lists that the device
// chose, since a swapped key would hide every other error; the select cases judge those.
#include <algorithm>
#include <array>

#include "attnkit/layer.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/sparse_data.hpp"
#include "cli/bench/workload.hpp"
#include "layers/seeded.hpp"
#include "layers/sparse_mla_pools.hpp"

namespace attnkit::cli {
namespace {

constexpr int kSampledRows = 2;

const Checkpoint& deepseek() {
  static const Checkpoint checkpoint = seeded_checkpoint(sparse_mla_config());
  return checkpoint;
}

// The first sequence's first and last new rows, with its pages as the call left them.
struct Sample {
  BenchCase first_sequence;
  Buffer input, lists, output, latent;
};

// The two ends run as two sequences on the same pages.
double error_of(const Layer& layer, const Sample& sample) {
  const BenchCase& c = sample.first_sequence;
  Context context({DeviceKind::kReference});
  const Batches batches(context, c, 1);
  const Tensor table = batches.at(0).kv_pages.pages;
  const auto rows = static_cast<int>(sample.input.tensor().size(0));
  const auto past = static_cast<int>(c.past);
  std::array offsets = {0, rows / 2, rows};
  std::array contexts = {past + rows / 2, past + c.lengths.front()};
  const Batch batch{
      .offsets = Tensor(offsets.data(), DType::kI32, {3}),
      .context_lengths = Tensor(contexts.data(), DType::kI32, {2}),
      .kv_pages = {Tensor(table.data(), DType::kI32, {2, table.size(1)}, {0, 1}, Device{})}};
  Cache cache;
  cache.bind(kLatentPool, sample.latent.tensor());
  const Buffer expected = context.allocate(DType::kF32, sample.output.tensor().shape());
  context.reserve_workspace(layer.workspace_bytes(context, rows, 2, contexts[1]));
  layer.forward(context, batch, sample.input.tensor(), cache, expected.tensor(),
                {.indices = sample.lists.tensor(), .reuse = true});
  return relative_error(sample.output.tensor(), expected.tensor());
}

class SparseLayerWorkload final : public Workload {
 public:
  SparseLayerWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : context_(context),
        case_(c),
        batches_(context, c, copies),
        input_(Noise(DType::kBF16, {c.tokens(), c.hidden()}, 1, 1).upload(context)),
        output_(context.allocate(DType::kBF16, input_.tensor().shape())),
        lists_(context.allocate(DType::kI32, {c.tokens(), c.mla->top_k})) {
    for (std::int64_t copy = 0; copy < copies; ++copy) {
      layers_.push_back(Layer::load(context, deepseek(), 0));
    }
    cache_ = Cache(context, layers_[0].cache_spec(batches_.cache_options()));
    const Tensor& latent = cache_.pool(kLatentPool);
    Noise(DType::kBF16, latent.shape(), 1, 2).fill(context, latent);
    context.copy(cache_.pool(kIndexPool),
                 SparseData().index_cache(batches_.pages(), c.mla->index_dim).tensor());
    context.reserve_workspace(
        layers_[0].workspace_bytes(context, c.tokens(), c.sequences(), c.past + c.lengths.front()));
  }

  std::int64_t copies() const override { return batches_.copies(); }
  Work work() const override { return compulsory_work(case_, count_weights(deepseek())); }

  void launch(std::int64_t copy) override {
    layers_[copy].forward(context_, batches_.at(copy), input_.tensor(), cache_, output_.tensor(),
                          {lists_.tensor()});
  }

  std::vector<Check> launch_and_sample() override {
    launch(0);
    BenchCase first = case_;
    first.lengths.resize(1);
    const Tensor pages = cache_.pool(kLatentPool).slice(0, 0, case_.pages_per_sequence());
    const Sample sample{first, ends_of(input_, DType::kF32), ends_of(lists_, DType::kI32),
                        ends_of(output_, DType::kF32), fetch(context_, pages, DType::kF32)};
    return {[layer = reference_layer(deepseek()), sample] { return error_of(layer, sample); }};
  }

 private:
  Buffer ends_of(const Buffer& all, DType dtype) const {
    const std::int64_t length = case_.lengths.front();
    const std::int64_t rows = std::min<std::int64_t>(length, 2 * kSampledRows);
    const std::int64_t early = rows / 2;
    const std::int64_t late = rows - early;
    Buffer ends = allocate_on_host(dtype, {rows, all.tensor().size(1)});
    context_.copy(ends.tensor().slice(0, 0, early), all.tensor().slice(0, 0, early));
    context_.copy(ends.tensor().slice(0, early, late), all.tensor().slice(0, length - late, late));
    return ends;
  }

  Context& context_;
  BenchCase case_;
  Batches batches_;
  Buffer input_;
  Buffer output_;
  Buffer lists_;
  std::vector<Layer> layers_;
  Cache cache_;
};

}  // namespace

std::unique_ptr<Workload> make_sparse_layer_workload(Context& context, const BenchCase& bench_case,
                                                     std::int64_t rotation_bytes) {
  return std::make_unique<SparseLayerWorkload>(
      context, bench_case, layer_copies(bench_case, deepseek(), rotation_bytes));
}

}  // namespace attnkit::cli
