// The one list of cases that every back end runs.
#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>

#include "core/fail.hpp"
#include "ops/scenario.hpp"

namespace attnkit::test {
namespace {

using Calls = std::vector<Call>;
using Change = std::function<void(Config&)>;
using ops::DecayGate;

// A ragged prefill, then a decode. Slot 1 is never used.
Calls prefill_and_decode() {
  return {{{resumed(75, 2), fresh(2, 0), fresh(19, 3)}}, decode({3, 0, 2})};
}

Calls every_length() {
  return {{{fresh(0, 0), fresh(1, 9), fresh(2, 1), fresh(3, 8), fresh(8, 2), fresh(9, 7),
            fresh(63, 3), fresh(64, 6), fresh(65, 4), fresh(130, 5)}},
          {{resumed(65, 9), resumed(9, 1), resumed(1, 8), resumed(0, 2), resumed(64, 7),
            resumed(2, 3), resumed(3, 6), resumed(8, 4), resumed(17, 5), resumed(33, 0)}}};
}

// Needs 3 drafts and 10 slots. Two sequences speculate around a third's prefill and decode.
Calls speculation() {
  const std::vector<int> a = {1, 6, 3, 8};
  const std::vector<int> b = {7, 0, 5, 2};
  return {{{fresh(12, 1), resumed(2, 7)}},
          {{drafted(4, a, 1), fresh(70, 4), drafted(3, b, 0)}},
          {{resumed(1, 4), drafted(2, a, 4), drafted(4, b, 2)}},
          {.pieces = {drafted(1, b, 3), drafted(3, a, 2)}, .strided_slots = true},
          {{drafted(4, {1, -1, 3, 8}, 3), drafted(2, {-1, -1, -1, -1}, 1), drafted(0, b, 1),
            resumed(10, 4)}},
          decode({7, 1})};
}

// Lengths on both sides of the GPU's switch to chunks.
Calls many_sequences(int count) {
  Call prefill;
  for (int i = 0; i < count; ++i)
    prefill.pieces.push_back({1 + i * 7 % 20, {count - 1 - i}, i % 3 == 0});
  prefill.pieces[1].length = 40;  // or a core would chunk nothing
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return {prefill, decode(slots)};
}

class ScenarioList {
 public:
  void start(const Config& base) { base_ = base; }

  void add(const std::string& name, const Change& change, const Calls& calls = prefill_and_decode(),
           Devices devices = Devices::kFast) {
    Config config = base_;
    if (change) change(config);
    scenarios.push_back({name_of(config) + "_" + name, config, calls, devices});
  }

  void add_layout(const std::string& name, const Change& change) {
    add(name, change, prefill_and_decode(), Devices::kAll);
  }

  void add_batch(const std::string& name, const Calls& calls) {
    add(name, {}, calls, Devices::kAll);
  }

  std::vector<Scenario> scenarios;

 private:
  Config base_;
};

void add_lengths_and_speculation(ScenarioList& list, DType dtype) {
  const std::string type = to_string(dtype);
  list.add("lengths_" + type, [=](Config& c) { c.dtype = dtype, c.slots = 10; }, every_length());
  list.add(
      "speculation_" + type, [=](Config& c) { c.dtype = dtype, c.slots = 10, c.drafts = 3; },
      speculation());
  // A new sequence in a used slot, beside running ones. The longest is as long as a draft step.
  const std::vector<int> running = {4, 5, 6, 7};
  Calls calls = {{{fresh(1, 0), drafted(4, running, 1), fresh(2, 1), fresh(3, 2), fresh(4, 3),
                   resumed(1, 8)}}};
  calls.insert(calls.end(), 5, decode({0, 1, 2, 3, 8}));
  list.add(
      "stale_slots_" + type,
      [=](Config& c) { c.dtype = dtype, c.slots = 9, c.drafts = 3, c.nan_slots = {0, 1, 2, 3}; },
      calls);
}

void add_batches(ScenarioList& list) {
  list.add("stale_slots_prefill", [](Config& c) { c.nan_slots = {0, 1, 2}; },
           {{{fresh(70, 0), resumed(9, 3), fresh(9, 2)}}, {{fresh(1, 1), resumed(1, 0)}}});
  list.add("fresh_and_speculative", [](Config& c) { c.drafts = 2, c.nan_slots = {0, 1, 2}; },
           {{{{3, {2, 0, 1}, true, 3}}}, {{drafted(2, {2, 0, 1}, 2)}}});
  list.add("long_drafts", [](Config& c) { c.slots = 11, c.drafts = 10; },
           {{{drafted(11, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, 1)}},
            {{drafted(9, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, 10)}}});
  list.add_batch("empty_sequences", {{{fresh(0, 0), fresh(5, 1), resumed(0, 2)}},
                                     {{resumed(0, 1), fresh(0, 3)}},
                                     {.pieces = {fresh(0, 1)}, .trailing_rows = 20},
                                     {.trailing_rows = 3},
                                     {},
                                     decode({1, 0})});
  list.add_batch(
      "padding_rows",
      {{.pieces = {resumed(21, 0), resumed(70, -1), fresh(30, 2), fresh(1, -7), resumed(3, 1)},
        .trailing_rows = 67},
       {.pieces = decode({2, -1, 0}).pieces, .trailing_rows = 2}});
  list.add_batch("live_tokens",
                 {{.pieces = {resumed(3, 0), fresh(70, 1), fresh(12, 2)}, .live_tokens = 40},
                  {.pieces = {resumed(40, 1), resumed(20, 0)}, .live_tokens = 42},
                  {.pieces = decode({2, 1, 0}).pieces, .live_tokens = 2}});
  list.add_batch(
      "slot_zero_is_padding",
      {{.pieces = {fresh(40, 0), resumed(40, 1), resumed(2, 0)}, .slot_zero_is_padding = true},
       {.pieces = decode({0, 3, 0, 1}).pieces, .slot_zero_is_padding = true}});
  list.add_batch("strided_slots", {{.pieces = {resumed(40, 3), fresh(2, 1)}, .strided_slots = true},
                                   {.pieces = decode({1, 0, 3}).pieces, .strided_slots = true}});
  list.add("length_hints", {},
           {{.pieces = {resumed(1, 0), fresh(40, 1)}, .hint = LengthHint::kAbsent},
            {.pieces = {resumed(40, 0), resumed(2, 1)}, .hint = LengthHint::kTooSmall},
            {.pieces = decode({1, 0}).pieces, .trailing_rows = 10, .hint = LengthHint::kAbsent}});
  // The CPU refuses these; a GPU cannot without waiting for the device.
  list.add(
      "impossible_batch", [](Config& c) { c.drafts = 1; },
      {{{resumed(40, 4), resumed(40, 0), fresh(1, 1 << 30), resumed(1, 1)}},
       {{drafted(3, {0, 1}, 1), drafted(2, {2, 99}, 1), drafted(1, {3, 1}, 3)}},
       {{drafted(2, {0, 99}, 2), drafted(2, {2, 3}, 1)}}},
      Devices::kGpu);
}

void add_activation_layouts(ScenarioList& list) {
  list.add_layout("packed", [](Config& c) { c.layout = Layout::kPacked; });
  list.add_layout("unaligned", [](Config& c) {
    c.layout = Layout::kPacked, c.unaligned = true, c.slot_gap = 3;
  });
  list.add("unaligned_f32", [](Config& c) { c.dtype = DType::kF32, c.unaligned = true; });
  list.add_layout("slot_gaps", [](Config& c) { c.slot_gap = 200; });
  list.add("odd_slot_stride", [](Config& c) { c.slot_gap = 1; });
}

void add_convolutions(ScenarioList& list) {
  const Calls short_calls = {{{resumed(1, 0), fresh(2, 1), resumed(40, 2)}},
                             {{resumed(3, 1), resumed(2, 0)}},
                             decode({2, 1})};
  for (const int width : {1, 2, 3, 5, 16}) {
    list.add(
        concat("width", width), [=](Config& c) { c.width = width, c.bias = width % 2 == 1; },
        short_calls);
  }
  for (const int width : {1, 2}) {
    list.add(
        concat("speculation_width", width),
        [=](Config& c) { c.width = width, c.slots = 10, c.drafts = 3; }, speculation());
  }
  list.add("bias", [](Config& c) { c.bias = true; });
  list.add("no_silu", [](Config& c) { c.silu = false; });
  list.add_layout("channels_first_history", [](Config& c) { c.history_channels_first = true; });
  list.add(
      "channels_first_speculation",
      [](Config& c) { c.history_channels_first = true, c.slots = 10, c.drafts = 3; }, speculation(),
      Devices::kAll);
  list.add("f32_history", [](Config& c) { c.history_dtype = DType::kF32; });
  list.add("f32_with_bf16_history",
           [](Config& c) { c.dtype = DType::kF32, c.history_dtype = DType::kBF16; });
  list.add("f16_with_bf16_history",
           [](Config& c) { c.dtype = DType::kF16, c.history_dtype = DType::kBF16; });
}

void add_gates(ScenarioList& list) {
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    const std::string type = to_string(dtype);
    list.add("bounded_" + type, [=](Config& c) { c.dtype = dtype, c.gate = DecayGate::kBounded; });
    list.add("identity_" + type,
             [=](Config& c) { c.dtype = dtype, c.gate = DecayGate::kIdentity; });
    list.add("raw_beta_" + type, [=](Config& c) { c.dtype = dtype, c.beta_sigmoid = false; });
  }
  list.add("f32_decay", [](Config& c) { c.f32_decay = true; });
  list.add("f32_beta", [](Config& c) { c.f32_beta = true; });
  list.add("f16_with_f32_gates", [](Config& c) {
    c.dtype = DType::kF16, c.gate = DecayGate::kIdentity, c.f32_decay = c.f32_beta = true;
  });
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    list.add("stress_" + to_string(dtype), [=](Config& c) { c.dtype = dtype, c.stress = true; },
             {{{fresh(199, 1)}}, {{resumed(8, 1)}}});
  }
}

void add_heads(ScenarioList& list) {
  for (const auto& [key_dim, value_dim] :
       {std::pair{64, 128}, {64, 64}, {128, 64}, {256, 256}, {96, 192}, {40, 24}, {33, 7}}) {
    list.add(concat("dims", key_dim, "x", value_dim),
             [k = key_dim, v = value_dim](Config& c) { c.key_dim = k, c.value_dim = v; });
  }
  list.add("dims33x7_f32",
           [](Config& c) { c.key_dim = 33, c.value_dim = 7, c.dtype = DType::kF32; });
  list.add(
      "dims512x512",
      [](Config& c) { c.key_dim = c.value_dim = 512, c.key_heads = c.value_heads = c.slots = 1; },
      {{{resumed(10, 0)}}, decode({0})});
  for (const int group : {1, 3, 4}) {
    list.add(concat("group", group),
             [=](Config& c) { c.key_heads = 2, c.value_heads = 2 * group, c.slots = 2; },
             {{{resumed(67, 1), fresh(3, 0)}}, decode({1})});
  }
  list.add("long", [](Config& c) { c.slots = 1; }, {{{resumed(517, 0)}}});
  list.add("long_one_head", [](Config& c) { c.key_heads = c.value_heads = c.slots = 1; },
           {{{resumed(2100, 0)}}});
  // More (sequence, head) pairs than a GPU has multiprocessors.
  list.add(
      "many_sequences", [](Config& c) { c.key_heads = 2, c.value_heads = 4, c.slots = 36; },
      many_sequences(36));
  list.add_layout("interleaved", [](Config& c) {
    c.layout = Layout::kInterleaved, c.key_heads = 2, c.value_heads = 4;
  });
  list.add_layout("head_major", [](Config& c) { c.layout = Layout::kHeadMajor, c.key_heads = 2; });
}

void add_state_pools(ScenarioList& list) {
  Calls decoding = prefill_and_decode();
  decoding.insert(decoding.end(), 3, decode({2, 3}));
  list.add("bf16_pool", [](Config& c) { c.state_dtype = DType::kBF16; }, decoding);
  list.add("f16_pool", [](Config& c) { c.dtype = c.state_dtype = DType::kF16; }, decoding);
  list.add("f32_with_bf16_pool",
           [](Config& c) { c.dtype = DType::kF32, c.state_dtype = DType::kBF16; });
  list.add_layout("key_value_order", [](Config& c) { c.state_order = StateOrder::kKeyValue; });
  list.add("key_value_order_dims64x128", [](Config& c) {
    c.state_order = StateOrder::kKeyValue, c.key_dim = 64, c.dtype = DType::kF32;
  });
  list.add(
      "key_value_order_bf16_pool_speculation",
      [](Config& c) {
        c.state_order = StateOrder::kKeyValue, c.state_dtype = DType::kBF16;
        c.slots = 10, c.drafts = 3;
      },
      speculation());
}

}  // namespace

std::vector<Config> delta_configs() {
  return {{.op = Op::kCore},
          {.op = Op::kCore, .per_channel = true, .key_heads = 2},
          {.op = Op::kMixer},
          {.op = Op::kMixer, .per_channel = true, .key_heads = 2}};
}

std::string name_of(const Config& config) {
  if (config.op == Op::kConv) return "conv";
  return concat(config.per_channel ? "kda" : "gdn", config.op == Op::kCore ? "_core" : "_mixer");
}

std::vector<Scenario> all_scenarios() {
  std::vector<Config> bases = delta_configs();
  bases.push_back({.op = Op::kConv});
  ScenarioList list;
  for (const Config& base : bases) {
    list.start(base);
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      add_lengths_and_speculation(list, dtype);
    }
    add_batches(list);
    add_activation_layouts(list);
    if (base.op != Op::kCore) add_convolutions(list);
    if (base.op == Op::kConv) {
      list.add("odd_channels",
               [](Config& c) { c.key_dim = 33, c.value_heads = 1, c.value_dim = 7; });
      list.add("long", [](Config& c) { c.slots = 1; }, {{{resumed(1100, 0)}}});
      list.add("many_sequences", [](Config& c) { c.slots = 300; }, many_sequences(300));
      continue;
    }
    if (base.op == Op::kMixer) {
      list.add_layout("three_histories", [](Config& c) { c.three_histories = true; });
    }
    add_gates(list);
    add_heads(list);
    add_state_pools(list);
  }
  std::ranges::copy(route_scenarios(), std::back_inserter(list.scenarios));
  return list.scenarios;
}

}  // namespace attnkit::test
