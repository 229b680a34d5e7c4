#include "io/shard_index.hpp"

#include <algorithm>
#include <filesystem>

namespace attnkit {
namespace {

// By the name alone: the files of a hub snapshot are links that lead out of it.
bool stays_inside(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

ShardIndex read_shard_index(const Json& document) {
  const Json weight_map = document["weight_map"];
  ShardIndex index;
  for (const std::string& name : weight_map.keys()) {
    const Json shard = weight_map[name];
    if (!stays_inside(shard.string())) shard.reject("a file inside the model's folder");
    index.emplace_hint(index.end(), name, shard.string());
  }
  return index;
}

}  // namespace attnkit
