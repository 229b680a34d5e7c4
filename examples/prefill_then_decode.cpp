// Runs a prompt through one layer of a checkpoint on the fastest device, then decodes.
//
//   prefill_then_decode MODEL_FOLDER LAYER_INDEX
#include <attnkit/attnkit.hpp>

#include <array>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <string>
#include <vector>

namespace {

using attnkit::Buffer;
using attnkit::DType;
using attnkit::Tensor;

constexpr int kPromptTokens = 100;
constexpr int kDecodeSteps = 3;

void run(const std::string& folder, int index) {
  attnkit::Context context(attnkit::best_device());
  const auto layer = attnkit::Layer::load(context, attnkit::Checkpoint::open(folder), index);
  const std::int64_t hidden = layer.info().hidden_size;

  // All memory is set aside first, zero-filled: `forward` never allocates.
  const attnkit::Cache cache(context, layer.cache_spec({.slots = 1}));
  context.reserve_workspace(layer.workspace_bytes(context, kPromptTokens, 1));
  const Buffer input = context.allocate(layer.dtype(), {kPromptTokens, hidden});
  const Buffer output = context.allocate(layer.dtype(), {kPromptTokens, hidden});
  const Buffer offsets = context.allocate(DType::kI32, {2});
  const Buffer slots = context.allocate(DType::kI32, {1});

  std::mt19937 random;
  std::normal_distribution<float> normal;
  const auto step = [&](int tokens) {
    // Random rows stand in for the hidden states that the rest of a model would supply.
    std::vector<float> values(tokens * hidden);
    for (float& value : values) value = normal(random);
    const Tensor on_host(values.data(), DType::kF32, {tokens, hidden});
    const Tensor x = input.tensor().slice(0, 0, tokens);
    const Tensor y = output.tensor().slice(0, 0, tokens);
    std::array<std::int32_t, 2> bounds = {0, tokens};
    context.copy(offsets.tensor(), Tensor(bounds.data(), DType::kI32, {2}));
    context.copy(x, on_host);

    const attnkit::Batch batch{
        .offsets = offsets.tensor(), .slots = slots.tensor(), .max_length = tokens};
    layer.forward(context, batch, x, cache, y);

    context.copy(on_host, y);
    std::cout << tokens << " new tokens; the last output value is " << values.back() << '\n';
  };

  step(kPromptTokens);
  for (int i = 0; i < kDecodeSteps; ++i) step(1);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: prefill_then_decode MODEL_FOLDER LAYER_INDEX\n";
    return 2;
  }
  try {
    run(argv[1], std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
