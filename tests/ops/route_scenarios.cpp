#include <functional>

#include "core/fail.hpp"
#include "ops/scenario.hpp"

namespace attnkit::test {
namespace {

// Several cuts in one sequence, one in the next, and a decode between them.
Call long_sequences() { return {{resumed(5003, 2), fresh(1, 0), fresh(1100, 1)}}; }

Call many_chunks() { return {{resumed(2100, 2), fresh(1300, 0), fresh(3, 3), resumed(1472, 1)}}; }

// More scans than multiprocessors, of every length that a ring of three stages can meet.
Call many_prompts() {
  Call call;
  for (const int length : {321, 9,   64, 1,  65,  128, 129, 192, 200, 256,
                           300, 320, 0,  63, 250, 270, 310, 191, 257, 318}) {
    const auto slot = static_cast<int>(call.pieces.size());
    call.pieces.push_back({length, {slot}, slot % 3 == 1});
  }
  call.trailing_rows = 5;
  return call;
}

// With enough heads for a block of the grouped kernel to take a whole one.
Call tiny_prompts() {
  return {{resumed(24, 2), fresh(8, 0), resumed(1, 4), fresh(17, 1), resumed(9, -1), fresh(3, 3)},
          2};
}

// The call's sequences with decodes before each.
Call among_decodes(const Call& call, int decodes) {
  Call mixed;
  for (Piece piece : call.pieces) {
    for (int i = 0; i <= decodes; ++i) {
      piece.slots = {static_cast<int>(mixed.pieces.size())};
      mixed.pieces.push_back(i < decodes ? resumed(1, piece.slots[0]) : piece);
    }
  }
  return mixed;
}

// More than twice as many prompts as lanes, so some blocks scan three in a row.
Call one_long_prompt_among_others() {
  Call call{{resumed(700, 0)}};
  for (const int length : {9, 130, 17, 64, 10, 65, 33, 20, 12, 11, 9, 13, 10, 14, 9, 15, 16}) {
    call.pieces.push_back({length, {0}, length % 2 == 1});
  }
  return among_decodes(call, 1);
}

}  // namespace

std::vector<Scenario> route_scenarios() {
  std::vector<Scenario> scenarios;
  const auto add = [&](Config config, const Call& call, const char* variant,
                       const std::function<void(Config&)>& change) {
    config.slots = static_cast<int>(call.pieces.size());
    change(config);
    scenarios.push_back({concat(name_of(config), "_", config.hopper_route, "_", variant),
                         config,
                         {call},
                         Devices::kGpu});
  };
  const auto add_variants = [&](const Config& config, const Call& call) {
    add(config, call, "plain", [](Config& /*c*/) {});
    add(config, call, "stress", [](Config& c) { c.stress = true; });
    add(config, call, "awkward", [](Config& c) {
      c.key_dim = 24, c.value_dim = c.value_heads > 8 ? 40 : 72, c.layout = Layout::kInterleaved;
      c.state_order = StateOrder::kKeyValue, c.state_dtype = DType::kBF16;
    });
  };
  const auto as_f16_mixer = [](Config& c) { c.op = Op::kMixer, c.dtype = DType::kF16; };

  for (const bool per_channel : {false, true}) {
    const Config cut{.per_channel = per_channel,
                     .key_heads = per_channel ? 2 : 1,
                     .value_heads = 2,
                     .hopper_route = "cuts"};
    add_variants(cut, long_sequences());
    add(cut, long_sequences(), "f16", as_f16_mixer);
    for (const char* route : {"cuts", "lanes"}) {
      add(cut, among_decodes(long_sequences(), 90), "among_decodes",
          [&](Config& c) { c.hopper_route = route; });
    }

    const Config lanes{.per_channel = per_channel,
                       .key_heads = per_channel ? 16 : 8,
                       .value_heads = 16,
                       .hopper_route = "lanes"};
    add_variants(lanes, one_long_prompt_among_others());
    add(lanes, one_long_prompt_among_others(), "f16", as_f16_mixer);

    Config grouped = lanes;
    grouped.hopper_route = "grouped";
    add(grouped, tiny_prompts(), "plain", [](Config& /*c*/) {});
    add(grouped, tiny_prompts(), "stress", [](Config& c) { c.stress = true; });
    add(grouped, tiny_prompts(), "bf16_state", [](Config& c) { c.state_dtype = DType::kBF16; });
  }

  const Config pipeline{.per_channel = true,
                        .key_heads = 32,
                        .value_heads = 32,
                        .key_dim = 32,
                        .value_dim = 32,
                        .hopper_route = "pipeline"};
  add_variants(pipeline, many_chunks());
  add(pipeline, many_chunks(), "f16", [](Config& c) { c.dtype = DType::kF16; });
  // Only heads of 128 take the convolution and the norm into the kernel.
  add(pipeline, many_chunks(), "whole_heads",
      [](Config& c) { c.op = Op::kMixer, c.key_dim = 128, c.value_dim = 128, c.extra_room = 3; });

  const Config fused{.key_heads = 4, .value_heads = 8, .hopper_route = "fused"};
  add_variants(fused, many_prompts());
  add(fused, many_prompts(), "head_major", [](Config& c) { c.layout = Layout::kHeadMajor; });
  // Each block then takes several scans in a row, whose chunks share its ring.
  add(fused, many_prompts(), "many_heads",
      [](Config& c) { c.key_heads = 16, c.value_heads = 48, c.key_dim = 16, c.value_dim = 16; });
  return scenarios;
}

}  // namespace attnkit::test
