#include "runtime/static_state.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "attnkit/context.hpp"
#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "core/rope.hpp"

namespace attnkit {
namespace {

using detail::ManagerState;

constexpr std::int64_t kMaxSize = 1 << 30;
constexpr std::int64_t kMaxStepLength = 1 << 16;
constexpr std::int64_t kMaxKvHeads = 4096;

void check_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  require(value >= least && value <= most, name, " must be from ", least, " to ", most, ", got ",
          value);
}

void check_model(const StaticModel& model) {
  require(!model.layers.empty(), "the model has no static attention layer");
  std::set<int> indices;
  for (const StaticLayerShape& layer : model.layers) {
    check_range("a layer's index", layer.index, 0, kMaxSize);
    require(indices.insert(layer.index).second, "two layers have the index ", layer.index);
    check_range("kv_heads", layer.kv_heads, 1, kMaxKvHeads);
    check_range("window", layer.window.value_or(1), 1, kMaxSize);
  }
  check_range("max_positions", model.max_positions, 1, kMaxSize);
  check_range("vocab_size", model.vocab_size, 0, kMaxSize);
}

void check_options(const StaticOptions& options, std::size_t layers) {
  require(!options.step_lengths.empty(), "step_lengths must list at least one length");
  for (const std::int64_t length : options.step_lengths) {
    check_range("a step length", length, 1, kMaxStepLength);
  }
  const std::size_t given = options.cache_lengths.size();
  require(given == 1 || given == layers, "cache_lengths must have one entry, or one for each of ",
          layers, " layers, got ", given);
  for (const std::int64_t slots : options.cache_lengths) {
    check_range("a cache length", slots, 0, kMaxSize);
  }
  check_range("batch", options.batch, 1, kMaxSize);
  require(is_floating(options.rope_dtype) && is_floating(options.logits_dtype),
          "rope_dtype and logits_dtype must be floating-point, got ", options.rope_dtype, " and ",
          options.logits_dtype);
}

void name_parts(std::vector<NamedTensor>& list, const char* what, int layer, const KvLayout& layout,
                const Tensor& view) {
  for (std::int64_t head = 0; head < layout.parts(); ++head) {
    list.push_back({concat(what, "_l", std::to_string(layer), "_h", std::to_string(head)),
                    layout.part(view, head)});
  }
}

}  // namespace

ManagerState::ManagerState(const StaticModel& model, const StaticOptions& options)
    : model(model),
      options(options),
      frequencies(rope_frequencies(model.rope, model.head_dim)),
      mask_writer(options) {
  check_model(model);
  check_options(options, model.layers.size());
  for (std::size_t number = 0; number < model.layers.size(); ++number) add_layer(number);
  for (const std::int64_t length :
       std::set(options.step_lengths.begin(), options.step_lengths.end())) {
    add_step(length);
  }
  rewind();
}

void ManagerState::rewind() {
  position = 0;
  for (StaticStep& step : steps) {
    refresh(step);
    prepare(StepRows(step.length));
  }
  prepared = nullptr;
}

void* ManagerState::allocate(std::int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (!options.allocate) {
    Context host({DeviceKind::kReference});
    return memory.emplace_back(backend_of(host).allocate(bytes)).get();
  }
  void* data = memory.emplace_back(options.allocate(bytes)).get();
  if (data == nullptr)
    fail(ErrorKind::kDevice, "the allocator gave no memory for ", bytes, " bytes");
  require(reinterpret_cast<std::uintptr_t>(data) % sizeof(double) == 0,
          "the allocator must align memory to ", sizeof(double), " bytes, got address ", data);
  std::fill_n(static_cast<std::byte*>(data), bytes, std::byte{});
  return data;
}

Tensor ManagerState::allocate(DType dtype, const Dims& shape) {
  const auto element = static_cast<std::int64_t>(size_of(dtype));
  return {allocate(checked_product(Tensor(nullptr, dtype, shape).numel(), element)), dtype, shape};
}

void ManagerState::add_layer(std::size_t number) {
  const StaticLayerShape& layer = model.layers[number];
  const std::int64_t slots = options.cache_lengths[options.cache_lengths.size() > 1 ? number : 0];
  const MaskKind kind{slots, layer.window.value_or(INT64_MAX)};
  // A window that the context cannot fill is no window.
  const bool slides = kind.window < model.max_positions;
  require(!slides || slots >= kind.window - 1, "layer ", layer.index, " has a window of ",
          kind.window, ", so its cache needs at least ", kind.window - 1, " slots, got ", slots);
  if (!slides && !options.evict) exact_until = std::min(exact_until, slots);
  if (std::ranges::count(mask_kinds, kind) == 0) {
    mask_kinds.push_back(kind);
    first_layers.push_back(number);
  }
  for (const bool keys : {true, false}) {
    const KvLayout layout{options.batch,       layer.kv_heads,
                          model.head_dim,      options.cache_dtype,
                          options.split_heads, keys && options.transposed_keys};
    caches.emplace_back(layout, slots, options.style,
                        allocate(StaticCache::bytes(layout, slots, options.style)));
  }
}

void ManagerState::add_step(std::int64_t length) {
  StaticStep& step = steps.emplace_back();
  step.length = length;
  step.tokens = allocate(DType::kI64, {options.batch, length});
  step.last_row = allocate(DType::kI64, {1});
  if (model.vocab_size > 0) {
    const std::int64_t rows = options.last_logits_only ? 1 : length;
    step.logits = allocate(options.logits_dtype, {options.batch, rows, model.vocab_size});
    step.inputs.push_back({"tokens", step.tokens});
    if (options.last_logits_only) step.inputs.push_back({"last_row", step.last_row});
    step.outputs.push_back({"logits", step.logits});
  }
  const Dims rope_shape = {length, rope_width(options.rope_layout, model.head_dim)};
  StaticLayerIo io{allocate(options.rope_dtype, rope_shape),
                   allocate(options.rope_dtype, rope_shape)};
  step.inputs.insert(step.inputs.end(), {{"cos", io.cos}, {"sin", io.sin}});
  const std::size_t first_mask = step.inputs.size();
  for (const MaskKind& kind : mask_kinds) {
    const std::string window = kind.window == INT64_MAX ? "" : "_w" + std::to_string(kind.window);
    step.inputs.push_back({"mask_c" + std::to_string(kind.slots) + window,
                           allocate(options.mask_dtype, {length, kind.slots + length})});
  }
  for (std::size_t number = 0; number < model.layers.size(); ++number) {
    const StaticLayerShape& layer = model.layers[number];
    const KvLayout& keys = caches[2 * number].layout();
    const KvLayout& values = caches[2 * number + 1].layout();
    io.keys = caches[2 * number].view();
    io.values = caches[2 * number + 1].view();
    io.new_keys = keys.view(allocate(keys.bytes(length)), length);
    io.new_values = values.view(allocate(values.bytes(length)), length);
    const MaskKind kind{io.keys.size(2), layer.window.value_or(INT64_MAX)};
    io.mask =
        step.inputs[first_mask + (std::ranges::find(mask_kinds, kind) - mask_kinds.begin())].tensor;
    step.layers.push_back(io);
    name_parts(step.outputs, "new_k", layer.index, keys, io.new_keys);
    name_parts(step.outputs, "new_v", layer.index, values, io.new_values);
    if (kind.slots == 0) continue;
    name_parts(step.inputs, "k", layer.index, keys, io.keys);
    name_parts(step.inputs, "v", layer.index, values, io.values);
  }
}

StaticStep& ManagerState::step_for(std::int64_t rows) {
  require(rows >= 1 && rows <= steps.back().length, "a step takes from 1 to ", steps.back().length,
          " rows, got ", rows);
  return *std::ranges::lower_bound(steps, rows, {}, &StaticStep::length);
}

void ManagerState::refresh(StaticStep& step) const {
  if (options.style == CacheStyle::kSmartMask) return;
  // The caches are the last of the inputs.
  auto input = step.inputs.end();
  for (std::size_t number = caches.size(); number-- > 0;) {
    const StaticCache& cache = caches[number];
    StaticLayerIo& io = step.layers[number / 2];
    (number % 2 == 0 ? io.keys : io.values) = cache.view();
    if (cache.view().size(2) == 0) continue;
    for (std::int64_t head = cache.layout().parts(); head-- > 0;) {
      (--input)->tensor = cache.layout().part(cache.view(), head);
    }
  }
}

void ManagerState::check_fit(std::int64_t tokens, std::int64_t before_last_step) const {
  require(tokens <= model.max_positions - position, "context full: ", position, " tokens and ",
          tokens, " more pass max_positions=", model.max_positions);
  require(before_last_step <= exact_until - position, "cache full: a step would have to see ",
          position + before_last_step, " earlier tokens, but the cache has ", exact_until,
          " slots");
}

void ManagerState::check_idle() const {
  require(!running, "the manager is running a prefill or decode, which its callbacks cannot alter");
}

void ManagerState::write_rope_rows(const StaticLayerIo& io, const StepRows& rows) const {
  const std::int64_t pairs = std::ssize(frequencies);
  const std::int64_t width = io.cos.size(1);
  for (std::int64_t row = 0; row < io.cos.size(0); ++row) {
    // Only padding and guesses lie past the limit.
    const std::int64_t place = std::min(position + rows.offset(row), model.max_positions - 1);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(place) * frequencies[pair];
      const double cos = std::cos(angle);
      const double sin = std::sin(angle);
      for (std::int64_t column = pair; column < width; column += pairs) {
        store_element(io.cos.data(), options.rope_dtype, row * width + column, cos);
        store_element(io.sin.data(), options.rope_dtype, row * width + column, sin);
      }
    }
  }
}

const StaticStep& ManagerState::prepare(const StepRows& rows) {
  const StaticStep& step = step_for(rows.count());
  write_rope_rows(step.layers.front(), rows);
  for (std::size_t kind = 0; kind < mask_kinds.size(); ++kind) {
    mask_writer.write(step.layers[first_layers[kind]].mask, mask_kinds[kind], position, rows);
  }
  std::fill_n(static_cast<Token*>(step.tokens.data()), step.tokens.numel(), 0);
  *static_cast<std::int64_t*>(step.last_row.data()) = rows.count() - 1;
  prepared = &step;
  prepared_rows = rows.count();
  return step;
}

void ManagerState::commit(std::int64_t first_row, std::int64_t rows) {
  for (std::size_t number = 0; number < caches.size(); ++number) {
    const StaticLayerIo& io = prepared->layers[number / 2];
    const Tensor& fresh = number % 2 == 0 ? io.new_keys : io.new_values;
    caches[number].append(fresh.slice(2, first_row, rows), position);
  }
  position += rows;
  for (StaticStep& step : steps) refresh(step);
}

}  // namespace attnkit
