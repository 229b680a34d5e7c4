// Writes a small GDN model into the current folder.
#include <fstream>
#include <map>
#include <string>

#include "io/safetensors.hpp"
#include "layers/seeded.hpp"

int main() {
  const std::string config = attnkit::gdn_config({64, 1, 2, 32, 32, 4});
  const attnkit::Checkpoint checkpoint = attnkit::seeded_checkpoint(config);
  std::map<std::string, attnkit::Tensor> tensors;
  for (const std::string& name : checkpoint.tensor_names()) tensors[name] = checkpoint.tensor(name);
  std::ofstream("config.json") << config;
  attnkit::write_safetensors("model.safetensors", tensors);
}
