#include "core/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxRopeDim = 1 << 16;

void check_head_dim(std::int64_t head_dim) {
  require(head_dim >= 2 && head_dim <= kMaxRopeDim && head_dim % 2 == 0,
          "head_dim must be even and from 2 to ", kMaxRopeDim, ", got ", head_dim);
}

void check_positive(const char* name, double value) {
  require(value > 0 && std::isfinite(value), "RoPE's ", name, " must be positive, got ", value);
}

void slow_down(std::vector<double>& frequencies, const Llama3Scaling& scaling) {
  check_positive("factor", scaling.factor);
  check_positive("low_freq_factor", scaling.low_freq_factor);
  check_positive("high_freq_factor - low_freq_factor",
                 scaling.high_freq_factor - scaling.low_freq_factor);
  const auto context = static_cast<double>(scaling.original_max_positions);
  check_positive("original_max_positions", context);
  for (double& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp(
        (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor),
        0.0, 1.0);
    frequency *= kept + (1 - kept) / scaling.factor;
  }
}

}  // namespace

std::vector<double> rope_frequencies(const Rope& rope, std::int64_t head_dim) {
  check_head_dim(head_dim);
  check_positive("theta", rope.theta);
  std::vector<double> frequencies(head_dim / 2);
  for (std::int64_t pair = 0; pair < head_dim / 2; ++pair) {
    frequencies[pair] =
        std::pow(rope.theta, static_cast<double>(-2 * pair) / static_cast<double>(head_dim));
  }
  if (rope.llama3) slow_down(frequencies, *rope.llama3);
  return frequencies;
}

void convert_rope_layout(const Tensor& to, const Tensor& from, std::int64_t head_dim,
                         RopeLayout layout) {
  check_head_dim(head_dim);
  require(from.rank() >= 1 && from.size(0) % head_dim == 0 && to.shape() == from.shape(),
          "convert_rope_layout: both tensors must be [heads * head_dim=", head_dim, ", ...], got ",
          to.shape(), " and ", from.shape());
  for (const Tensor* tensor : {&to, &from}) {
    require(tensor->device() == Device{} && is_floating(tensor->dtype()) &&
                (tensor->data() != nullptr || tensor->numel() == 0),
            "convert_rope_layout: both tensors must hold floating-point data on the cpu");
  }
  require(to.data() != from.data() || to.numel() == 0,
          "convert_rope_layout: it cannot work in place");
  const std::int64_t heads = from.size(0) / head_dim;
  const auto by_pairs = [&](const Tensor& tensor, bool interleaved) {
    return interleaved ? tensor.unflatten(0, {heads, head_dim / 2, 2})
                       : tensor.unflatten(0, {heads, 2, head_dim / 2}).transpose(1, 2);
  };
  const bool to_interleaved = layout == RopeLayout::kInterleaved;
  convert(by_pairs(to, to_interleaved), by_pairs(from, !to_interleaved));
}

}  // namespace attnkit
