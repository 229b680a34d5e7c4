// A static layer's step on seeded weights and a part-filled ring. The reference runs its first
// rows.
#include <algorithm>

#include "attnkit/static_layer.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/sequences.hpp"
#include "layers/seeded.hpp"
#include "layers/staged_step.hpp"

namespace attnkit::cli {
namespace {

constexpr std::int64_t kSampledRows = 16;

const Checkpoint& llama() {
  static const Checkpoint checkpoint = seeded_checkpoint(kLlama1BConfig);
  return checkpoint;
}

std::int64_t weights_of(const StaticConfig& c) {
  return 2 * c.hidden * (c.heads + c.kv_heads) * c.dim;
}

StaticManager make_manager(const BenchCase& c) {
  StaticModel model = describe_static_model(llama());
  model.max_positions = 1 << 30;
  return {model,
          {.step_lengths = {c.tokens()},
           .cache_lengths = {c.slots},
           .style = CacheStyle::kSmartMask,
           .evict = true,
           .cache_dtype = DType::kBF16}};
}

class StaticWorkload final : public Workload {
 public:
  StaticWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : context_(context),
        case_(c),
        manager_(make_manager(c)),
        input_(Noise(DType::kBF16, {1, c.tokens(), c.hidden()}, 1, 1).upload(context)),
        output_(context.allocate(DType::kBF16, input_.tensor().shape())) {
    while (manager_.position() < c.past) advance();
    const StaticLayerIo& host = manager_.prepare(c.tokens()).layers[0];
    StaticLayerIo io{upload(host.cos), upload(host.sin), upload(host.mask)};
    io.new_keys = upload(host.new_keys);
    io.new_values = upload(host.new_values);
    for (std::int64_t copy = 0; copy < copies; ++copy) {
      layers_.push_back(StaticLayer::load(context, llama(), 0));
      io.keys = keep(Noise(DType::kBF16, host.keys.shape(), 1, 2).upload(context));
      io.values = keep(Noise(DType::kBF16, host.values.shape(), 1, 3).upload(context));
      ios_.push_back(io);
    }
    context.reserve_workspace(layers_[0].workspace_bytes(context, 1, c.tokens(), c.slots));
  }

  std::int64_t copies() const override { return std::ssize(layers_); }
  Work work() const override { return compulsory_work(case_, weights_of(*case_.llama)); }

  // The step keeps tensors of its own, so that every call finds the cache equally full. On the CPU
  // the manager's work for a step is timed beside it.
  void launch(std::int64_t copy) override {
    if (context_.device().kind == DeviceKind::kCpu) advance();
    layers_[copy].step(context_, input_.tensor(), ios_[copy], output_.tensor());
  }

  std::vector<Check> launch_and_sample() override {
    launch(0);
    const StaticLayerIo& io = ios_[0];
    std::vector<Buffer> host;
    for (const Tensor& tensor :
         {io.cos, io.sin, io.mask, io.keys, io.values, input_.tensor(), output_.tensor()}) {
      host.push_back(fetch(context_, tensor, DType::kF32));
    }
    return {[host, rows = std::min(case_.tokens(), kSampledRows), slots = case_.slots] {
      const auto first = [&](int index, int axis) {
        return host[index].tensor().slice(axis, 0, rows);
      };
      Context context({DeviceKind::kReference});
      const StaticLayer layer = StaticLayer::load(context, llama(), 0, {.dtype = DType::kF32});
      const Buffer new_keys = context.allocate(DType::kF32, first(3, 2).shape());
      const Buffer new_values = context.allocate(DType::kF32, first(3, 2).shape());
      const Buffer expected = context.allocate(DType::kF32, first(5, 1).shape());
      step_from_host(context, layer, first(5, 1),
                     {first(0, 0), first(1, 0), first(2, 0).slice(1, 0, slots + rows),
                      host[3].tensor(), host[4].tensor(), new_keys.tensor(), new_values.tensor()},
                     expected.tensor());
      return relative_error(first(6, 1), expected.tensor());
    }};
  }

 private:
  void advance() {
    manager_.prepare(case_.tokens());
    manager_.commit(0, case_.tokens());
  }

  Tensor keep(const Buffer& buffer) { return buffers_.emplace_back(buffer).tensor(); }

  Tensor upload(const Tensor& host) {
    const Tensor copy = keep(context_.allocate(host.dtype(), host.shape()));
    context_.copy(copy, host);
    return copy;
  }

  Context& context_;
  BenchCase case_;
  StaticManager manager_;
  Buffer input_;
  Buffer output_;
  std::vector<Buffer> buffers_;
  std::vector<StaticLayer> layers_;
  std::vector<StaticLayerIo> ios_;
};

}  // namespace

std::unique_ptr<Workload> make_static_workload(Context& context, const BenchCase& bench_case,
                                               std::int64_t rotation_bytes) {
  const std::int64_t bytes =
      weights_of(*bench_case.llama) * static_cast<std::int64_t>(size_of(DType::kBF16)) +
      bench_case.state_bytes();
  const bool rotates = bench_case.phase != Phase::kPrefill;
  return std::make_unique<StaticWorkload>(context, bench_case,
                                          rotates ? ceil_div(rotation_bytes, bytes) : 1);
}

}  // namespace attnkit::cli
