attnkit_require(nlohmann_json VERSION 3.10 TARGET nlohmann_json::nlohmann_json
  DEBIAN nlohmann-json3-dev
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)

target_sources(attnkit PRIVATE
  atomic_file.cpp
  checkpoint.cpp
  json.cpp
  mapped_file.cpp
  safetensors.cpp
  shard_index.cpp)
target_link_libraries(attnkit PRIVATE nlohmann_json::nlohmann_json)
