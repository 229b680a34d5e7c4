#pragma once

#include <cstdint>
#include <vector>

#include "io/json.hpp"

namespace attnkit {

/// The rotary embedding of sparse MLA: plain, or stretched by YaRN.
struct MlaRopeSettings {
  std::vector<float> frequencies;  // one for each pair
  float amplitude = 1;
  double logit_factor = 1;  // what YaRN multiplies the softmax's scale by
  double theta = 10000;
  double yarn_factor = 0;  // 0 without YaRN

  static MlaRopeSettings read(const Json& fields, std::int64_t dim, std::int64_t max_positions);
};

}  // namespace attnkit
