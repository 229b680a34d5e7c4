#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <set>
#include <system_error>

#include "cli/commands.hpp"
#include "cli/feed.hpp"
#include "cli/feed_static.hpp"
#include "cli/launch.hpp"
#include "core/fail.hpp"
#include "io/atomic_file.hpp"
#include "io/checkpoint_state.hpp"
#include "parallel/agreement.hpp"

namespace attnkit::cli {
namespace {

constexpr const char* kOutputName = "output";

// Bounds the workspace, and the time between reports of progress.
std::int64_t default_piece(Device device) {
  if (device.kind == DeviceKind::kCuda) return 8192;
  return device.kind == DeviceKind::kCpu ? 1024 : 64;
}

namespace fs = std::filesystem;

std::set<fs::path> files_of(const Checkpoint& checkpoint, const fs::path& folder) {
  std::set<fs::path> files = {folder / "config.json"};
  // These names belong to the model even if it is loaded from other files.
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with("model.") || name.starts_with("model-")) files.insert(entry->path());
  }
  TensorSource& source = *detail::CheckpointState::of(checkpoint).source;
  for (const std::string& name : source.names()) {
    // Without an index, an earlier run's output beside the shards is taken for one of them.
    if (name != kOutputName && name != kListsName) files.insert(source.file_of(name));
  }
  return files;
}

// The output replaces a whole file, so it must not be the input or part of the model.
void check_output_path(const RunOptions& options, const Checkpoint& checkpoint) {
  require_writable(options.output);
  std::error_code ignored;
  if (!fs::exists(options.output, ignored)) return;
  require(!fs::equivalent(options.output, options.input, ignored), "--output ", options.output,
          " is the input file, which would be lost");
  for (const fs::path& file : files_of(checkpoint, options.model)) {
    require(!fs::equivalent(options.output, file, ignored), "--output ", options.output,
            " is one of the model's files, which would be lost");
  }
}

void warn_if_not_finite(const Tensor& output, DType dtype) {
  const std::span values(static_cast<const float*>(output.data()), output.numel());
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad == values.end()) return;
  std::cerr << "attnkit: warning: the output is not finite at token "
            << (bad - values.begin()) / output.size(1)
            << "; the input or the weights hold NaN or infinity, or values too large for " << dtype
            << "\n";
}

void check_sparse_options(const RunOptions& options, const LayerInfo& info) {
  const auto refuse = [&](bool given, const char* option) {
    require(!given || info.sparsity, option, " does not apply to layer ", info.index, " (",
            info.kind, "); it is for sparse MLA layers");
  };
  refuse(options.use_topk, "--use-topk");
  refuse(options.unquantised_index, "--unquantised-index");
  refuse(options.kv_dtype == DType::kU8, "--kv-dtype fp8_ds_mla");
  require(!info.sparsity || info.sparsity->owns_indexer || options.use_topk, "layer ", info.index,
          " has no indexer and shares an earlier layer's selection; put that layer's ", kListsName,
          " in the input file and give --use-topk");
}

Buffer run_steps(Context& context, const Checkpoint& checkpoint, const Layer& layer,
                 const Tensor& input, const RunOptions& options) {
  constexpr std::int64_t kDefaultStep = 128;
  const LayerInfo& info = layer.info();
  require(info.kind == "static", "--cache-style does not apply to layer ", info.index, " (",
          info.kind, "); it is for static layers");
  require(options.page_size == 0, "--page-size and --cache-style exclude each other");
  layer.cache_spec({.kv_dtype = options.kv_dtype});  // the same types as a paged cache
  return feed_static(
      context, checkpoint, info.index, input,
      options.chunks.empty() ? std::vector{kDefaultStep} : options.chunks, {.dtype = layer.dtype()},
      {.style = *options.cache_style, .cache_dtype = options.kv_dtype.value_or(layer.dtype())});
}

// What the ranks must have in common besides their layers and caches.
std::string settings_of(const RunOptions& options) {
  std::string chunks = options.chunks.empty() ? "no --chunks" : "--chunks";
  for (const std::int64_t chunk : options.chunks) chunks += concat(" ", chunk);
  return concat(options.use_topk ? "--use-topk" : "no --use-topk", "\n", chunks);
}

void run_rank(const RunOptions& options, const Member& member) {
  Context& context = member.context;
  std::optional<Checkpoint> checkpoint;
  std::optional<SafetensorsFile> input_file;
  parallel::agree(context, member.everyone, [&] {
    require(!options.cache_style || !member.everyone.tensor,
            "--cache-style runs on one rank; leave out --tp, --pcp and --dcp");
    checkpoint = Checkpoint::open(options.model);
    if (member.leads()) check_output_path(options, *checkpoint);
    input_file.emplace(options.input);
    return settings_of(options);
  });

  const Device device = context.device();
  const DType dtype =
      options.compute.dtype.value_or(device.kind == DeviceKind::kCuda ? DType::kBF16 : DType::kF32);
  const Layer layer =
      Layer::load(context, checkpoint.value(), options.layer, {.dtype = dtype}, member.ranks);
  const LayerInfo& info = layer.info();
  check_sparse_options(options, info);
  const Tensor input = read_input(input_file.value(), options.input, info);
  require(!options.kv_dtype || info.paging, "--kv-dtype does not apply to layer ", info.index, " (",
          info.kind, "), which caches no keys and values");
  CacheOptions cache_options{.kv_dtype = options.kv_dtype,
                             .quantise_index = !options.unquantised_index};
  if (options.page_size > 0) cache_options.page_size = options.page_size;
  if (options.page_size > 0 && !info.paging && member.leads()) {
    std::cerr << "attnkit: note: --page-size does not apply to layer " << info.index << " ("
              << info.kind << "), whose cache has no pages\n";
  }

  const std::vector chunks =
      options.chunks.empty() ? std::vector{default_piece(device)} : options.chunks;
  const Buffer given = options.use_topk
                           ? read_lists(input_file.value(), options.input, info, input.size(0))
                           : Buffer();
  const FedSequence fed =
      options.cache_style
          ? FedSequence{run_steps(context, checkpoint.value(), layer, input, options), Cache()}
          : feed(context, layer, input, chunks, cache_options, {given.tensor(), options.use_topk});
  if (!member.leads()) return;
  std::map<std::string, Tensor> results = {{kOutputName, fed.output.tensor()}};
  if (info.sparsity) results[kListsName] = fed.lists.tensor();
  write_safetensors(options.output, results);
  warn_if_not_finite(fed.output.tensor(), dtype);
  std::cout << "layer " << info.index << " (" << info.kind << ") on " << device << " in " << dtype
            << (member.description.empty() ? "" : ", ") << member.description << ": wrote output "
            << input.shape() << (info.sparsity ? " and topk_indices" : "") << " to "
            << options.output << "\n";
}

}  // namespace

int run_layer(const RunOptions& options) {
  launch({options.tensor_ranks, options.prefill_ranks, options.decode_ranks}, options.compute,
         [&](const Member& member) { run_rank(options, member); });
  return 0;
}

}  // namespace attnkit::cli
