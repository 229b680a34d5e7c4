#pragma once

#include <map>
#include <string>

#include "io/json.hpp"

namespace attnkit {

/// From a tensor's name to that of its file, relative to the model's folder.
using ShardIndex = std::map<std::string, std::string>;

/// Reads a model.safetensors.index.json, and refuses a path that leaves the folder.
ShardIndex read_shard_index(const Json& document);

}  // namespace attnkit
