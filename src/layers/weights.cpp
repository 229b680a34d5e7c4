#include "layers/weights.hpp"

#include <algorithm>
#include <string_view>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit {
namespace {

using Layout = std::vector<WeightSpec>;

// The layer's tensors in the checkpoint.
struct Found {
  std::string prefix;
  std::vector<std::string> names;  // without the prefix

  bool has(const WeightSpec& spec) const { return std::ranges::count(names, spec.name) > 0; }
};

Found find_tensors(const Checkpoint& checkpoint, int index, const WeightTable& table) {
  const std::vector<std::string> names = checkpoint.tensor_names();
  const std::vector<std::string> prefixes = tensor_prefixes(index, table);
  for (const std::string& prefix : prefixes) {
    Found found{prefix, {}};
    for (const std::string& name : names) {
      if (name.starts_with(prefix)) found.names.push_back(name.substr(prefix.size()));
    }
    for (const std::string& name : table.ignored) std::erase(found.names, name);
    if (!found.names.empty()) return found;
  }
  fail(ErrorKind::kInvalidArgument,
       "the checkpoint has none of this layer's tensors; expected names like '", prefixes.front(),
       table.layouts.front().front().name, "', but it has ",
       names.empty() ? "no tensors" : concat("names like '", names.front(), "'"));
}

// The one with most tensors present, so that an error names what that layout lacks.
const Layout& closest_layout(const WeightTable& table, const Found& found) {
  return *std::ranges::max_element(table.layouts, {}, [&](const Layout& layout) {
    return std::ranges::count_if(layout, [&](const WeightSpec& spec) { return found.has(spec); });
  });
}

bool belongs_to_quantisation(std::string_view name) {
  const auto marks = {"scale", "qweight", "qzeros", "packed", "absmax", "quant", "SCB"};
  return std::ranges::any_of(
      marks, [&](const char* mark) { return name.find(mark) != std::string_view::npos; });
}

bool is_block_scaled(const Tensor& tensor, const WeightSpec& spec, const WeightTable& table) {
  return table.fp8_block && spec.role == Role::kProjection && tensor.dtype() == DType::kF8E4M3;
}

// A tensor that the layer would ignore, such as a bias or a scale, would make its output wrong.
void check_names(const Layout& layout, const Found& found, bool reads_fp8) {
  std::string unexpected;
  for (const std::string& name : found.names) {
    if (std::ranges::count(layout, name, &WeightSpec::name) > 0) continue;
    unexpected = found.prefix + name;
    if (belongs_to_quantisation(name)) {
      fail(ErrorKind::kUnsupported, "tensor '", unexpected,
           "' shows that the weights are quantised; only bf16, f16 and f32 weights are supported",
           reads_fp8 ? ", and F8_E4M3 ones with a weight_scale_inv" : "");
    }
  }
  for (const WeightSpec& spec : layout) {
    require(found.has(spec), "the checkpoint has no tensor '", found.prefix, spec.name,
            "'; expected one of shape ", spec.shape(),
            unexpected.empty() ? "" : concat(" (it has an unexpected '", unexpected, "')"));
  }
  if (!unexpected.empty()) {
    fail(ErrorKind::kUnsupported, "unexpected tensor '", unexpected,
         "': this variant of the layer is not supported");
  }
}

Dims without_unit_axes(const Dims& shape) {
  Dims result;
  for (const std::int64_t size : shape) {
    if (size != 1) result.push_back(size);
  }
  return result;
}

}  // namespace

std::vector<std::string> tensor_prefixes(int index, const WeightTable& table) {
  std::vector<std::string> prefixes;
  if (!table.own_prefix.empty()) prefixes.push_back(table.own_prefix);
  for (const char* root :
       {"model.", "model.language_model.", "language_model.model.", "language_model.", ""}) {
    prefixes.push_back(concat(root, "layers.", std::to_string(index), ".", table.module, "."));
  }
  return prefixes;
}

Weights::Weights(const Checkpoint& checkpoint, int index, const WeightTable& table,
                 const LayerOptions& options)
    : activations_(options.dtype) {
  const std::int64_t rank = options.tensor_parallel_rank;
  const std::int64_t ranks = options.tensor_parallel_size;
  require(table.heads % ranks == 0, "tensor_parallel_size must divide ", table.heads_name, "=",
          table.heads, ", got ", ranks);
  require(table.kv_heads % ranks == 0 || ranks % table.kv_heads == 0,
          "tensor_parallel_size must divide the ", table.kv_heads,
          " KV heads or be a multiple of them, got ", ranks);
  Found found = find_tensors(checkpoint, index, table);
  const Layout& layout = closest_layout(table, found);
  for (const WeightSpec& spec : layout) {
    if (table.fp8_block && found.has(spec) &&
        is_block_scaled(checkpoint.tensor(found.prefix + spec.name), spec, table)) {
      std::erase(found.names, spec.name + kBlockScalesSuffix);
    }
  }
  check_names(layout, found, table.fp8_block.has_value());
  for (const WeightSpec& spec : layout) {
    const std::string name = found.prefix + spec.name;
    const Tensor stored = checkpoint.tensor(name);
    const bool block_scaled = is_block_scaled(stored, spec, table);
    const Tensor matrix = as_matrix(name, stored, spec, block_scaled);
    const std::int64_t shares =
        spec.split == Split::kKvRows ? std::min(ranks, table.kv_heads) : ranks;
    if (spec.split != Split::kFirstRank || rank == 0) {
      cut(matrix, spec, rank * shares / ranks, shares);
    }
    if (!block_scaled) continue;
    for (const Part& part : spec.parts) {
      block_scaled_.try_emplace(part.name, checkpoint, name, matrix, *table.fp8_block);
    }
  }
}

Tensor Weights::as_matrix(const std::string& name, const Tensor& tensor, const WeightSpec& spec,
                          bool block_scaled) {
  if (!is_floating(tensor.dtype()) && !block_scaled) {
    fail(ErrorKind::kUnsupported, "tensor '", name, "' must have type bf16, f16 or f32, got ",
         tensor.dtype(), " (quantised weights are not supported)");
  }
  const Dims shape = spec.shape();
  const bool fits = shape.size() == 1
                        ? tensor.numel() == shape[0]
                        : without_unit_axes(tensor.shape()) == without_unit_axes(shape);
  require(fits, "tensor '", name, "' must have shape ", shape, " to match the config, got ",
          tensor.shape());
  Tensor compact = tensor;
  if (!tensor.is_contiguous()) {
    void* data = compacted_.emplace_back(tensor.numel() * size_of(tensor.dtype())).data();
    compact = Tensor(data, tensor.dtype(), tensor.shape());
    convert(compact, tensor);
  }
  return compact.reshape({shape[0], compact.numel() / shape[0]});
}

void Weights::cut(const Tensor& matrix, const WeightSpec& spec, std::int64_t rank,
                  std::int64_t ranks) {
  const auto share = [&](const Tensor& tensor, int axis) {
    const std::int64_t length = tensor.size(axis) / ranks;
    return tensor.slice(axis, rank * length, length);
  };
  const Tensor groups = matrix.unflatten(0, {spec.groups, matrix.size(0) / spec.groups});
  std::int64_t first_row = 0;
  for (const Part& part : spec.parts) {
    Tensor runs = groups.slice(1, first_row, part.rows / spec.groups);  // [groups, rows, columns]
    first_row += runs.size(1);
    if (spec.split == Split::kRows) runs = share(runs, spec.groups > 1 ? 0 : 1);
    if (spec.split == Split::kKvRows) runs = share(runs, 1);
    if (spec.split == Split::kColumns) runs = share(runs, 2);
    for (std::int64_t i = 0; i < runs.size(0); ++i) parts_[part.name].push_back(runs.select(0, i));
  }
}

std::vector<Buffer> Weights::floating_blocks(const std::string& part) const {
  const auto scaled = block_scaled_.find(part);
  std::vector<Buffer> result;
  for (const Tensor& block : blocks(part)) {
    result.push_back(scaled == block_scaled_.end()
                         ? Buffer(nullptr, block)
                         : scaled->second.dequantise(block, activations_));
  }
  return result;
}

Buffer Weights::upload(Context& context, std::initializer_list<const char*> parts,
                       const Dims& shape) const {
  std::vector<float> values;
  for (const char* part : parts) {
    for (const Tensor& block : blocks(part)) {
      const std::size_t begin = values.size();
      values.resize(begin + block.numel());
      convert(Tensor(values.data() + begin, DType::kF32, block.shape()), block);
    }
  }
  const Tensor stacked(values.data(), DType::kF32, {static_cast<std::int64_t>(values.size())});
  Buffer buffer = context.allocate(DType::kF32, shape);
  context.copy(buffer.tensor(), stacked.reshape(shape));
  return buffer;
}

}  // namespace attnkit
