// The subcommands other than `bench`. Each returns the exit status, or throws attnkit::Error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attnkit/static_manager.hpp"

namespace attnkit::cli {

/// Where and how a layer runs. What is not set, `run` chooses and `check` tries in every way.
struct Compute {
  std::optional<Device> device;
  std::optional<DType> dtype;
  int threads = 0;
};

struct RunOptions {
  std::string model;
  int layer = 0;
  std::string input;
  std::string output;
  Compute compute;
  std::vector<std::int64_t> chunks;  // empty for pieces of a size that suits the device
  int page_size = 0;
  std::optional<DType> kv_dtype;
  std::optional<CacheStyle> cache_style;  // runs fixed-shape steps
  bool use_topk = false;
  bool unquantised_index = false;
  int tensor_ranks = 1;
  int prefill_ranks = 1;
  int decode_ranks = 1;
};

int run_layer(const RunOptions& options);
/// Each path is a case or a folder of cases.
int check_cases(const std::vector<std::string>& paths, const Compute& compute);
int print_info(const std::optional<std::string>& model);

}  // namespace attnkit::cli
