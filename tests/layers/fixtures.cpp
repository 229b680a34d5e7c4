#include "layers/fixtures.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <numeric>
#include <sstream>

#include "core/context_state.hpp"
#include "core/fail.hpp"
#include "support/targets.hpp"

namespace attnkit::test {

namespace fs = std::filesystem;

Array run_on_device(Context& context, DType dtype, const Array& input, std::size_t bytes,
                    const std::function<void(const Tensor&, const Tensor&)>& forward) {
  Array output(input.tensor().shape(), NAN);
  const Buffer x = context.allocate(dtype, input.tensor().shape());
  const Buffer y = context.allocate(dtype, input.tensor().shape());
  context.copy(x.tensor(), input.tensor());
  context.copy(y.tensor(), output.tensor());
  const Buffer workspace = context.allocate(DType::kBool, {static_cast<std::int64_t>(bytes)});
  const std::unique_ptr<Context, void (*)(Context*)> lent(
      &context, [](Context* borrower) { borrower->use_workspace(nullptr, 0); });
  context.use_workspace(workspace.tensor().data(), bytes);
  forward(x.tensor(), y.tensor());
  context.copy(output.tensor(), y.tensor());
  return output;
}

std::vector<std::string> small_configs() {
  return {gdn_config(kTunedSizes), gdn_config(kOddSizes, "qwen3_5"), kda_config(kTunedSizes),
          kda_config(kOddSizes, "glm5_next")};
}

std::string with_fields(const std::string& config, const std::string& members) {
  return config.substr(0, config.rfind('}')) + ", " + members + "}";
}

Tensors tensors_of(const Checkpoint& checkpoint) {
  Tensors tensors;
  for (const std::string& name : checkpoint.tensor_names()) tensors[name] = checkpoint.tensor(name);
  return tensors;
}

Array random_input(std::int64_t tokens, std::int64_t hidden, std::uint64_t seed) {
  Random random(seed);
  return Array::normal(random, {tokens, hidden}).rounded_to(DType::kBF16);
}

Array rows_of(const Array& array, std::int64_t first, std::int64_t count) {
  return Array(array.tensor().slice(0, first, count));
}

Array stacked(const std::vector<Array>& arrays) {
  std::vector<double> values;
  Dims shape = arrays.front().tensor().shape();
  shape[0] = 0;
  for (const Array& array : arrays) {
    values.insert(values.end(), array.values().begin(), array.values().end());
    shape[0] += array.tensor().size(0);
  }
  return Array(Tensor(values.data(), DType::kF64, shape));
}

Array reference_output(const Checkpoint& checkpoint, const Array& input,
                       const LayerOptions& options) {
  const std::int64_t tokens = std::max<std::int64_t>(input.tensor().size(0), 1);
  return PooledLayer(reference_context(), checkpoint, options,
                     {.tokens = tokens, .cache = {.page_size = tokens}})
      .forward({input.tensor().size(0)}, input);
}

testing::AssertionResult close(const Array& actual, const Array& expected, double limit) {
  const double error = relative_error(actual.values(), expected.values());
  if (error <= limit) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the error " << error << " is over " << limit;
}

LoadedLayer::LoadedLayer(Context& context, const Checkpoint& checkpoint,
                         const LayerOptions& options, const CacheOptions& cache_options)
    : LoadedLayer(context, Layer::load(context, checkpoint, 0, options), cache_options) {}

LoadedLayer::LoadedLayer(Context& context, const Layer& loaded, const CacheOptions& cache_options)
    : context(context), layer(loaded), cache(context, loaded.cache_spec(cache_options)) {}

Tensor LoadedLayer::upload(const Array& values, DType dtype) {
  const Tensor tensor =
      buffers_.emplace_back(context.allocate(dtype, values.tensor().shape())).tensor();
  context.copy(tensor, values.tensor());
  return tensor;
}

Tensor LoadedLayer::upload(std::vector<int> values, const Dims& shape) {
  const Tensor tensor = buffers_.emplace_back(context.allocate(DType::kI32, shape)).tensor();
  context.copy(tensor, Tensor(values.data(), DType::kI32, {std::ssize(values)}).reshape(shape));
  return tensor;
}

Batch LoadedLayer::upload(const Schedule& schedule) {
  const auto list = [&]<class T>(std::vector<T> values, DType dtype) {
    if (values.empty()) return Tensor();
    const Dims shape = {std::ssize(values)};
    const Tensor tensor = buffers_.emplace_back(context.allocate(dtype, shape)).tensor();
    context.copy(tensor, Tensor(values.data(), dtype, shape));
    return tensor;
  };
  const auto flags = [&](const std::vector<int>& values) {
    return list(std::vector<std::uint8_t>(values.begin(), values.end()), DType::kBool);
  };
  std::vector<int> offsets = {0};
  std::partial_sum(schedule.lengths.begin(), schedule.lengths.end(), std::back_inserter(offsets));
  const std::int64_t sequences = std::ssize(schedule.lengths);
  const std::int64_t columns = std::ssize(schedule.slots) / sequences;
  return {.offsets = list(offsets, DType::kI32),
          .slots = list(schedule.slots, DType::kI32).reshape({sequences, columns}),
          .has_state = flags(schedule.has_state),
          .accepted = list(schedule.accepted, DType::kI32),
          .speculative = flags(schedule.speculative),
          .max_length = std::ranges::max(schedule.lengths)};
}

Array LoadedLayer::download(const Tensor& tensor) {
  Array values(tensor.shape());
  context.copy(values.tensor(), tensor);
  return values;
}

Array LoadedLayer::forward(const Schedule& schedule, const Array& input) {
  return forward_batch(upload(schedule), input);
}

Array LoadedLayer::forward_batch(const Batch& batch, const Array& input) {
  return run_on_device(
      context, layer.dtype(), input,
      layer.workspace_bytes(context, input.tensor().size(0), batch.offsets.size(0) - 1),
      [&](const Tensor& x, const Tensor& y) { layer.forward(context, batch, x, cache, y); });
}

Array LoadedLayer::forward(const Array& input) {
  return forward({{static_cast<int>(input.tensor().size(0))}, {0}}, input);
}

PooledLayer::PooledLayer(Context& context, const Checkpoint& checkpoint,
                         const LayerOptions& options, const PoolOptions& pool_options)
    : context(context),
      layer(Layer::load(context, checkpoint, 0, options)),
      pool(context, layer, pool_options) {}

Array PooledLayer::forward(const std::vector<std::int64_t>& lengths, const Array& input) {
  return run_on_device(
      context, layer.dtype(), input, pool.workspace_bytes(context, input.tensor().size(0)),
      [&](const Tensor& x, const Tensor& y) { pool.forward(context, lengths, x, y); });
}

Array PooledLayer::feed(const Array& input, const std::vector<std::int64_t>& cuts) {
  std::vector<Array> outputs;
  for (std::int64_t done = 0; done < input.tensor().size(0);) {
    const std::int64_t length =
        std::min(cuts[outputs.size() % cuts.size()], input.tensor().size(0) - done);
    outputs.push_back(forward({length}, rows_of(input, done, length)));
    done += length;
  }
  return stacked(outputs);
}

Array PooledLayer::replay(const Array& input, std::int64_t length) {
  const auto next_plan = [&] { return pool.plan(std::array{length}, /*for_graph=*/true); };
  const Buffer table = context.allocate(DType::kI32, next_plan().table().shape());
  const Buffer x = context.allocate(layer.dtype(), {length, input.tensor().size(1)});
  const Buffer y = context.allocate(layer.dtype(), x.tensor().shape());
  context.reserve_workspace(pool.workspace_bytes(context, length));
  const auto recording = record(
      context, [&] { pool.run(context, next_plan(), table.tensor(), x.tensor(), y.tensor()); });
  Array output(input.tensor().shape());
  for (std::int64_t done = 0; done < input.tensor().size(0); done += length) {
    const SequencePool::Plan plan = next_plan();
    context.copy(table.tensor(), plan.table());
    context.copy(x.tensor(), input.tensor().slice(0, done, length));
    recording->replay();
    pool.commit(plan);
    context.copy(output.tensor().slice(0, done, length), y.tensor());
  }
  return output;
}

std::unique_ptr<Recording> record(Context& context, const std::function<void()>& calls) {
  return backend_of(context).record([&context, calls](void* stream) {
    context.set_stream(stream);
    calls();
    context.set_stream(nullptr);
  });
}

TemporaryFolder::TemporaryFolder() {
  std::string name = (fs::temp_directory_path() / "attnkit modèle XXXXXX").string();
  require(mkdtemp(name.data()) != nullptr, "cannot make ", name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void TemporaryFolder::write(const std::string& name, const std::string& contents) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << contents;
}

std::string TemporaryFolder::read(const std::string& name) const {
  std::ostringstream contents;
  contents << std::ifstream(path_ / name, std::ios::binary).rdbuf();
  return contents.str();
}

std::vector<std::string> TemporaryFolder::list() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(path_)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace attnkit::test
