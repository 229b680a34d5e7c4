// The attnkit command: its arguments and its exit status.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <csignal>
#include <iostream>
#include <new>

#include "attnkit/context.hpp"
#include "cli/bench.hpp"
#include "cli/commands.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
constexpr int kMaxThreads = 1024;
constexpr int kMaxRanks = 256;

// Always decimal: CLI11 would read "010" as 8.
template <class Int>
Int parse_integer(const std::string& text, Int least, Int most = std::numeric_limits<Int>::max()) {
  Int value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  require(parsed.ec == std::errc() && parsed.ptr == end && value >= least && value <= most,
          "expected an integer from ", least, " to ", most, ", got '", text, "'");
  return value;
}

std::vector<std::int64_t> parse_chunks(const std::string& text) {
  std::vector<std::int64_t> chunks;
  std::istringstream items(text);
  for (std::string item; std::getline(items >> std::ws, item, ',');) {
    chunks.push_back(parse_integer<std::int64_t>(item, 0));
  }
  require(!chunks.empty() && std::ranges::max(chunks) > 0,
          "expected at least one positive length, got '", text, "'");
  return chunks;
}

DType parse_activations(const std::string& name) {
  const DType dtype = parse_dtype(name);
  require(is_floating(dtype) && dtype != DType::kF64, "expected f32, bf16 or f16, got '", name,
          "'");
  return dtype;
}

DType parse_cache_type(const std::string& name) {
  if (name == "fp8_ds_mla") return DType::kU8;
  require(name == "f8" || name == "bf16" || name == "f16" || name == "f32",
          "expected f8, bf16, f16 or f32, or fp8_ds_mla, got '", name, "'");
  return parse_dtype(name);
}

CacheStyle parse_cache_style(const std::string& name) {
  require(name == "shift_pointer" || name == "smart_mask",
          "expected shift_pointer or smart_mask, got '", name, "'");
  return name == "smart_mask" ? CacheStyle::kSmartMask : CacheStyle::kShiftPointer;
}

// An option that sets `target` to `parse(text)`. What that throws is a usage error.
template <class Target, class Parse>
CLI::Option* add_parsed(CLI::App& command, const std::string& name, Target& target, Parse parse,
                        const char* help) {
  const auto assign = [name, &target, parse](const std::string& text) {
    try {
      target = parse(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return command.add_option_function<std::string>(name, assign, help);
}

CLI::Option* add_integer(CLI::App& command, const std::string& name, int& target, int least,
                         const char* help, int most = std::numeric_limits<int>::max()) {
  const auto parse = [=](const std::string& text) { return parse_integer(text, least, most); };
  return add_parsed(command, name, target, parse, help)->type_name("N");
}

void add_device(CLI::App& command, std::optional<Device>& device, int& threads, const char* help) {
  add_parsed(command, "--device", device, parse_device, help)->type_name("cpu|cuda|reference");
  add_integer(command, "--threads", threads, 0, "CPU threads; default: all", kMaxThreads);
}

void add_dtype(CLI::App& command, std::optional<DType>& dtype, const char* help) {
  add_parsed(command, "--dtype", dtype, parse_activations, help)->type_name("f32|bf16|f16");
}

void describe_run(CLI::App& run, RunOptions& options) {
  run.add_option("MODEL", options.model, "A Hugging Face folder, whole or holding one layer")
      ->required();
  add_integer(run, "--layer", options.layer, 0, "The layer's index, from 0")->required();
  run.add_option("--input", options.input, "A safetensors file with `input` [tokens, hidden]")
      ->required()
      ->type_name("FILE");
  run.add_option("--output", options.output, "The safetensors file that gets float32 `output`")
      ->required()
      ->type_name("FILE");
  add_device(run, options.compute.device, options.compute.threads, "Default: the fastest present");
  add_dtype(run, options.compute.dtype, "Activations and caches; default: bf16 on cuda, else f32");
  add_parsed(run, "--chunks", options.chunks, parse_chunks,
             "Feed the sequence in calls of these lengths, repeating the list")
      ->type_name("N,N,...");
  add_integer(run, "--page-size", options.page_size, 1,
              "Tokens in a page of a KV cache; default: 64");
  add_parsed(run, "--kv-dtype", options.kv_dtype, parse_cache_type,
             "The type of cached keys and values; default: --dtype")
      ->type_name("f8|fp8_ds_mla|bf16|f16|f32");
  add_parsed(run, "--cache-style", options.cache_style, parse_cache_style,
             "Run a static layer in fixed-shape steps on such a cache; default: a paged cache")
      ->type_name("shift_pointer|smart_mask");
  run.add_flag("--use-topk", options.use_topk,
               "Sparse MLA: attend to the input file's `topk_indices`");
  run.add_flag("--unquantised-index", options.unquantised_index,
               "Sparse MLA: score with keys and queries of --dtype; default: FP8");
  add_integer(run, "--tp", options.tensor_ranks, 1, "Ranks that share out the heads", kMaxRanks);
  add_integer(run, "--pcp", options.prefill_ranks, 1, "Ranks that share out each call's tokens",
              kMaxRanks);
  add_integer(run, "--dcp", options.decode_ranks, 1, "Sparse MLA: ranks that share out the caches",
              kMaxRanks);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Runs, checks and times attention layers.", "attnkit");
  app.set_version_flag("--version", concat("attnkit ", version()));
  app.require_subcommand(0, 1);

  RunOptions run_options;
  CLI::App& run = *app.add_subcommand("run", "Run one layer of a model on a sequence");
  describe_run(run, run_options);

  std::vector<std::string> cases;
  Compute compute;
  CLI::App& check = *app.add_subcommand("check", "Run reference cases and print each error");
  check.add_option("CASE_DIR", cases, "A case, or a folder of cases")->required();
  add_device(check, compute.device, compute.threads, "Default: every one present");
  add_dtype(check, compute.dtype, "Default: all three");

  BenchOptions bench_options;
  CLI::App& bench = *app.add_subcommand("bench", "Time the operations and layers");
  add_device(bench, bench_options.device, bench_options.threads, "Default: the fastest present");
  bench.add_option("--filter", bench_options.filter, "Only cases whose names contain this");
  bench.add_flag("--batch-invariant", bench_options.batch_invariant,
                 "Time the mode whose bits do not depend on the batch");
  bench.add_flag("--sweep", bench_options.sweep,
                 "Time the cores over lengths, batches and head counts, and list the cliffs");
  add_integer(bench, "--milliseconds", bench_options.milliseconds, 1,
              "To spend on each time; default: 40 on a GPU, 1000 on the CPU", 60000);
  bench.add_option("--json", bench_options.json_path, "Also write the results to this file")
      ->type_name("FILE");

  std::string model;
  CLI::App& info = *app.add_subcommand("info", "List the devices, and a model's layers");
  const CLI::Option* given_model = info.add_option("MODEL", model, "A Hugging Face folder");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {  // --help and --version
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "attnkit: " << error.what() << " (see --help)\n";
    return kBadUsage;
  }
  if (run.parsed()) return run_layer(run_options);
  if (check.parsed()) return check_cases(cases, compute);
  if (bench.parsed()) return run_bench(bench_options);
  if (info.parsed()) return print_info(*given_model ? std::optional(model) : std::nullopt);
  std::cerr << "attnkit: expected a command: run, check, bench or info (see --help)\n";
  return kBadUsage;
}

}  // namespace
}  // namespace attnkit::cli

int main(int argc, char** argv) {
  // Past a limit on file size, a write should fail and be cleaned up, not end the process.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return attnkit::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "attnkit: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "attnkit: " << error.what() << "\n";
  }
  return attnkit::cli::kFailed;
}
