#include <iomanip>
#include <iostream>

#include "attnkit/layer.hpp"
#include "cli/commands.hpp"
#include "core/fail.hpp"

namespace attnkit::cli {
namespace {

std::string in_binary_units(std::int64_t bytes) {
  constexpr double kKiB = 1024;
  const double kib = static_cast<double>(bytes) / kKiB;
  return concat(std::fixed, std::setprecision(1), kib < kKiB ? kib : kib / kKiB,
                kib < kKiB ? " KiB" : " MiB");
}

std::string cache_size(std::int64_t fixed_bytes, const char* unit, std::int64_t token_bytes) {
  std::string fixed = in_binary_units(fixed_bytes) + unit;
  if (token_bytes == 0) return fixed;
  return concat(fixed_bytes > 0 ? fixed + " plus " : "", in_binary_units(token_bytes),
                " per token");
}

void print_devices() {
  std::cout << "attnkit " << version() << "\n\nDevices, fastest first\n" << std::left;
  for (const DeviceInfo& info : list_devices()) {
    std::cout << "  " << std::setw(11) << info.device << (info.available ? "" : "unavailable: ")
              << info.description << "\n";
  }
}

void print_layers(const std::string& model, const std::vector<LayerInfo>& layers) {
  std::cout << "\nLayers of " << model << "\n";
  int supported = 0;
  std::int64_t cache_bytes = 0;
  std::int64_t token_bytes = 0;
  for (const LayerInfo& layer : layers) {
    std::cout << std::right << std::setw(5) << layer.index << "  " << layer.kind << ": ";
    if (layer.supported) {
      std::cout << "hidden size " << layer.hidden_size << ", " << layer.description << "; cache "
                << cache_size(layer.cache_bytes_per_sequence, "", layer.cache_bytes_per_token)
                << "\n";
      ++supported;
      cache_bytes += layer.cache_bytes_per_sequence;
      token_bytes += layer.cache_bytes_per_token;
    } else {
      std::cout << layer.description << "\n";
    }
  }
  std::cout << supported << " of " << layers.size() << " layers are supported.";
  if (supported > 0) {
    std::cout << " Their caches take " << cache_size(cache_bytes, " per sequence", token_bytes)
              << " (bf16 activations, fp32 state).";
  }
  std::cout << "\n";
}

}  // namespace

int print_info(const std::optional<std::string>& model) {
  // Read first, so that a bad model prints nothing but its error.
  const auto layers = model ? describe_layers(Checkpoint::open(*model)) : std::vector<LayerInfo>();
  print_devices();
  if (model) print_layers(*model, layers);
  return 0;
}

}  // namespace attnkit::cli
