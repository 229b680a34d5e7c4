#include "layers/staged_step.hpp"

#include <vector>

#include "core/fail.hpp"

namespace attnkit {
namespace {

// Twins of CPU tensors where the layer can use them.
class Twins {
 public:
  explicit Twins(Context& context) : context_(context) {}

  Tensor of(const Tensor& host, DType dtype, bool is_read) {
    const bool on_gpu = context_.device().kind == DeviceKind::kCuda;
    if (!host.defined() || (!on_gpu && host.dtype() == dtype)) return host;
    // Transposed keys stay transposed.
    const bool transposed = host.rank() == 4 && host.stride(3) != 1;
    const Tensor stored = transposed ? host.transpose(2, 3) : host;
    const Buffer& twin = buffers_.emplace_back(context_.allocate(dtype, stored.shape()));
    if (is_read) {
      context_.copy(twin.tensor(), stored);
    } else {
      results_.emplace_back(stored, twin.tensor());
    }
    return transposed ? twin.tensor().transpose(2, 3) : twin.tensor();
  }
  Tensor read(const Tensor& host) { return of(host, host.dtype(), true); }
  Tensor written(const Tensor& host) { return of(host, host.dtype(), false); }

  void fetch_results() {
    for (const auto& [host, twin] : results_) context_.copy(host, twin);
  }

 private:
  Context& context_;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<Tensor, Tensor>> results_;
};

}  // namespace

void step_from_host(Context& context, const StaticLayer& layer, const Tensor& input,
                    const StaticLayerIo& io, const Tensor& output) {
  require(input.rank() == 3 && input.numel() > 0,
          "step: input must be [batch, rows, hidden_size=", layer.hidden_size(),
          "] and not empty, got ", input.shape());
  const std::int64_t slots = io.keys.rank() == 4 ? io.keys.size(2) : 0;
  context.reserve_workspace(layer.workspace_bytes(context, input.size(0), input.size(1), slots));
  Twins twins(context);
  layer.step(context, twins.of(input, layer.dtype(), true),
             {twins.read(io.cos), twins.read(io.sin), twins.read(io.mask), twins.read(io.keys),
              twins.read(io.values), twins.written(io.new_keys), twins.written(io.new_values)},
             twins.of(output, layer.dtype(), false));
  twins.fetch_results();
}

}  // namespace attnkit
