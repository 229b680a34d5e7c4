#pragma once

#include <string>

#include "io/json.hpp"

namespace attnkit {

/// A config's RoPE settings in either spelling: `rope_parameters`, or the older `rope_scaling`
/// beside a top-level `rope_theta`. Where it has both, transformers takes the older.
struct RopeFields {
  explicit RopeFields(const Json& config)
      : fields(config),
        settings(config[is_filled(config["rope_scaling"]) ? "rope_scaling" : "rope_parameters"]) {
    const Json named = settings["rope_type"] ? settings["rope_type"] : settings["type"];
    if (named) type = named.string();
  }

  /// A setting that may also stand at the top level.
  Json operator[](const char* key) const { return settings[key] ? settings[key] : fields[key]; }

  Json fields;
  Json settings;
  std::string type = "default";

 private:
  static bool is_filled(const Json& object) { return object && object.has_keys(); }
};

}  // namespace attnkit
