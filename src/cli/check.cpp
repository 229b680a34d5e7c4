// Runs reference cases. A case is a one-layer model folder with two more files: case.json, and
// io.safetensors, which has an input and the output that it must give, and for a layer without
// pages the final state too.
#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>

#include "cli/check_sparse.hpp"
#include "cli/check_table.hpp"
#include "cli/commands.hpp"
#include "cli/feed.hpp"
#include "cli/feed_static.hpp"
#include "core/fail.hpp"
#include "io/json.hpp"

namespace attnkit::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCaseFile = "case.json";
constexpr std::array<const char*, 3> kResults = {"output", "conv_state", "recurrent_state"};

struct Tally {
  int passed = 0;
  int failed = 0;
  int skipped = 0;
};

std::vector<fs::path> find_cases(const fs::path& path) {
  require(fs::is_directory(path), path.string(), " is not a folder");
  if (fs::exists(path / kCaseFile)) return {path};
  std::vector<fs::path> cases;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    if (entry.is_directory() && fs::exists(entry.path() / kCaseFile)) cases.push_back(entry.path());
  }
  require(!cases.empty(), "there is no ", kCaseFile, " in ", path.string(),
          " or in any folder directly below it");
  std::ranges::sort(cases);
  return cases;
}

std::vector<Context> open_contexts(const Compute& compute) {
  const ContextOptions options{.threads = compute.threads};
  std::vector<Context> contexts;
  if (compute.device) {
    contexts.emplace_back(*compute.device, options);
    return contexts;
  }
  for (const DeviceInfo& info : list_devices()) {
    if (!info.available) {
      std::cout << info.device << " is not checked: " << info.description << "\n";
    } else if (info.device.index == 0) {
      contexts.emplace_back(info.device, options);
    }
  }
  return contexts;
}

// A stress case is one that its own reference implementation gets less exactly in fp32.
double error_limit(const Json& description, DType dtype) {
  if (size_of(dtype) == 2) return 1e-2;
  const Json own_error = description["reference_fp32_rel_l2"];
  return own_error && own_error.number() > 1e-6 ? 1e-4 : 1e-5;
}

// Slot 0 of the convolution pools side by side, which is how a case holds them.
Buffer joined_conv_state(Context& context, const Layer& layer, const Cache& cache) {
  std::vector<Tensor> parts;
  std::int64_t channels = 0;
  for (const PoolSpec& pool : layer.cache_spec({}).pools) {
    if (!pool.name.starts_with("conv")) continue;
    channels += parts.emplace_back(cache.pool(pool.name).select(0, 0)).size(1);
  }
  Buffer joined = allocate_on_host(DType::kF64, {parts.front().size(0), channels});
  std::int64_t first = 0;
  for (const Tensor& part : parts) {
    context.copy(joined.tensor().slice(1, first, part.size(1)), part);
    first += part.size(1);
  }
  return joined;
}

bool check_schedule(Context& context, const Layer& layer, const Tensor& input,
                    const SafetensorsFile& expected, const Schedule& schedule, double limit) {
  const bool paged = layer.info().paging.has_value();
  const FedSequence fed =
      feed(context, layer, input, schedule.chunks, {.page_size = schedule.page_size});
  const Buffer conv_state = paged ? Buffer() : joined_conv_state(context, layer, fed.cache);
  std::vector actual = {fed.output.tensor()};
  if (!paged) {
    actual.insert(actual.end(), {conv_state.tensor(), fed.cache.pool("recurrent").select(0, 0)});
  }
  std::vector<std::string> errors(actual.size());
  bool passed = true;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double error =
        relative_error(context, kResults[i], actual[i], expected.tensor(kResults[i]));
    passed = passed && error <= limit;  // false for NaN
    errors[i] = scientific(error);
  }
  print_row(to_string(context.device()), to_string(layer.dtype()),
            paged ? concat(schedule.name, ", page ", schedule.page_size) : schedule.name, errors,
            scientific(limit), passed ? "ok" : "FAILED");
  return passed;
}

// Both cache styles, with each step length and each layout.
bool check_steps(Context& context, const Checkpoint& checkpoint, const Layer& layer,
                 const Tensor& input, const Tensor& expected, double limit) {
  struct Form {
    const char* name;
    std::int64_t length;
    StaticLayerOptions layer;
    StaticOptions cache;
  };
  const std::array<Form, 6> forms = {
      {{"", 1},
       {"", 256},
       {" split", 7, {}, {.split_heads = true}},
       {" transposed", 32, {}, {.transposed_keys = true}},
       {" interleaved", 16, {.rope_layout = RopeLayout::kInterleaved}},
       {" masked softmax", 5, {.masked_softmax = true}}}};
  bool passed = true;
  for (const CacheStyle style : {CacheStyle::kShiftPointer, CacheStyle::kSmartMask}) {
    for (Form form : forms) {
      form.layer.dtype = form.cache.cache_dtype = layer.dtype();
      form.cache.style = style;
      form.cache.step_lengths = {form.length};
      const Buffer output = feed_static(context, checkpoint, layer.info().index, input,
                                        std::array{form.length}, form.layer, form.cache);
      const double error = relative_error(context, "output", output.tensor(), expected);
      passed = passed && error <= limit;
      print_row(
          to_string(context.device()), to_string(layer.dtype()),
          concat(style == CacheStyle::kSmartMask ? "ring " : "shift ", form.length, form.name),
          {scientific(error)}, scientific(limit), error <= limit ? "ok" : "FAILED");
    }
  }
  return passed;
}

void check_case(const fs::path& folder, std::vector<Context>& contexts,
                const std::vector<DType>& dtypes, Tally& tally) {
  const Json description = Json::read(folder / kCaseFile);
  const Checkpoint checkpoint = Checkpoint::open(folder);
  const std::vector<LayerInfo> layers = describe_layers(checkpoint);
  const LayerInfo& info = layers[description["layer"].integer(0, std::ssize(layers) - 1)];
  if (!info.supported) {
    std::cout << folder.string() << ": skipped: " << info.description << "\n";
    ++tally.skipped;
    return;
  }
  const std::string io_path = (folder / "io.safetensors").string();
  const SafetensorsFile io(io_path);
  const Tensor input = read_input(io, io_path, info);
  require(input.size(0) > 0, io_path, ": tensor 'input' has no tokens");
  std::cout << folder.string() << ": layer " << info.index << " (" << info.kind << "), "
            << input.size(0) << " tokens\n";
  std::vector<std::string> columns(kResults.begin(), kResults.end());
  if (info.paging) columns.resize(1);
  print_row("device", "dtype", "calls", info.sparsity ? sparse_columns() : columns, "limit",
            "result");

  // The odd lengths fall below the convolution's width and on both sides of a 64-token chunk.
  const std::vector<std::int64_t> odd = {37, 1, 2, 67, 3, 17};
  std::vector<Schedule> schedules = {
      {"whole", {input.size(0)}, 64}, {"token by token", {1}, 16}, {"odd chunks", odd, 7}};
  if (info.paging) {
    schedules.insert(schedules.end(), {{"odd chunks", odd, 1}, {"odd chunks", odd, 256}});
  }
  bool passed = true;
  for (Context& context : contexts) {
    for (const DType dtype : dtypes) {
      const Layer layer = Layer::load(context, checkpoint, info.index, {.dtype = dtype});
      const double limit = error_limit(description, dtype);
      if (info.sparsity) {
        passed = check_sparse(context, layer, io, io_path, schedules, limit) && passed;
        continue;
      }
      for (const Schedule& schedule : schedules) {
        passed = check_schedule(context, layer, input, io, schedule, limit) && passed;
      }
      if (info.kind != "static") continue;
      passed = check_steps(context, checkpoint, layer, input, io.tensor("output"), limit) && passed;
    }
  }
  ++(passed ? tally.passed : tally.failed);
}

}  // namespace

int check_cases(const std::vector<std::string>& paths, const Compute& compute) {
  std::vector<fs::path> cases;
  for (const std::string& path : paths) {
    const std::vector<fs::path> found = find_cases(path);
    cases.insert(cases.end(), found.begin(), found.end());
  }
  std::vector<Context> contexts = open_contexts(compute);
  const std::vector<DType> dtypes = compute.dtype
                                        ? std::vector{*compute.dtype}
                                        : std::vector{DType::kF32, DType::kBF16, DType::kF16};
  Tally tally;
  for (const fs::path& folder : cases) {
    try {
      check_case(folder, contexts, dtypes, tally);
    } catch (const Error& error) {
      std::cerr << folder.string() << ": FAILED: " << error.what() << "\n";
      ++tally.failed;
    }
  }
  std::cout << "cases: " << tally.passed << " passed, " << tally.failed << " failed, "
            << tally.skipped << " skipped\n";
  if (tally.passed + tally.failed == 0) {
    fail(ErrorKind::kUnsupported, "nothing was checked: every case was skipped");
  }
  return tally.failed == 0 ? 0 : 1;
}

}  // namespace attnkit::cli
