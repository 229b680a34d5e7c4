// Inkling's preparation against its formulas, under names such as Prepare.fp8_decode/cuda. Pools
// start as NaN, so every sequence without a past also starts in a used page.
#include "attention/prepare_rig.hpp"
#include "core/fail.hpp"

namespace attnkit::test {
namespace {

using Cases = std::vector<PrepareCase>;

// Adds the case as a mixed batch and as a decode.
void add_phases(Cases& cases, PrepareCase c) {
  const std::string name = c.name;
  c.name = name + "_mixed";
  c.batch = {{{70, 0}, {1, 0}, {2, 0}, {0, 5}, {3, 0}, {4, 1}, {2, 2}, {1, 31}, {37, 18}}};
  cases.push_back(c);
  c.name = name + "_decode";
  c.batch = {{{1, 0}, {1, 1}, {1, 2}, {1, 3}, {1, 16}, {1, 19}, {1, 20}, {1, 333}}};
  cases.push_back(c);
}

void add_settings(Cases& cases) {
  add_phases(cases, {.name = "global"});
  add_phases(cases, {.name = "local", .scaling = Scaling::kNoneWithoutR});
  add_phases(cases, {.name = "copied", .scaling = Scaling::kNone, .in_place = false});
  add_phases(cases, {.name = "given_factors", .scaling = Scaling::kGiven, .in_place = false});
  for (const int dim : {16, 32, 64, 256, 512, 37}) {
    add_phases(cases, {.name = concat("dim_", dim), .heads = 3, .kv_heads = 3, .dim = dim});
  }
  for (const int width : {1, 2, 3, 7, 16}) {
    add_phases(cases, {.name = concat("width_", width), .heads = 2, .width = width});
  }
  for (const int profiles : {3, 40}) {
    add_phases(cases, {.name = concat("profiles_", profiles), .profiles = profiles});
  }
}

void add_pools(Cases& cases) {
  constexpr DType kF8 = DType::kF8E4M3;
  add_phases(cases, {.name = "f16", .dtype = DType::kF16});
  add_phases(cases, {.name = "f32", .dtype = DType::kF32});
  add_phases(cases,
             {.name = "f32_bf16_history", .dtype = DType::kF32, .history_dtype = DType::kBF16});
  add_phases(cases, {.name = "f32_f16_cache", .dtype = DType::kF32, .cache_dtype = DType::kF16});
  add_phases(cases, {.name = "fp8", .cache_dtype = kF8});
  add_phases(cases, {.name = "fp8_f32", .dtype = DType::kF32, .cache_dtype = kF8, .dim = 37});
  for (const int size : {1, 7, 64}) {
    add_phases(cases,
               {.name = concat("page_", size), .page_size = size, .history_page_size = size});
  }
  for (const auto& [name, layout] : {std::pair{"head_major", PoolLayout::kHeadMajor},
                                     {"foreign_streams", PoolLayout::kWideRows},
                                     {"separate", PoolLayout::kSeparate},
                                     {"unaligned", PoolLayout::kUnaligned}}) {
    add_phases(cases, {.name = name, .layout = layout});
  }
  for (const auto& [name, stores] : {std::pair{"last_history_only", Stores::kLastHistoryOnly},
                                     {"slots_32", Stores::kSlots32},
                                     {"slots_64", Stores::kSlots64},
                                     {"negative_slots", Stores::kNegativeSlots}}) {
    add_phases(cases, {.name = name, .stores = stores});
  }
}

void add_batches(Cases& cases) {
  constexpr Tokens kPadding{1, 0, Flaw::kPadding};
  BatchShape crowd;
  for (int i = 0; i < 150; ++i) crowd.sequences.push_back({i % 4, i * 37 % 50});
  const BatchShape impossible{{{9, 6, Flaw::kPageOutside}, {5, 7}, {3, 5, Flaw::kTooLong}, {1, 2}}};
  cases.insert(cases.end(),
               {{"padded_decode", {{{1, 70}, kPadding, {1, 5}, {0, 0}, kPadding}, 3}},
                {"padded_prefill", {{{40, 0, Flaw::kPadding}, {0, 7}, {50, 20}, kPadding}, 70}},
                {"live_tokens", {.sequences = {{1, 9}, {60, 20}}, .spare_rows = 2, .cut_rows = 25}},
                {"hints_too_small", {.sequences = {{1, 9}, {90, 20}}, .hints = Hints::kTooSmall}},
                {"no_sequences", {{}, 5}},
                {"no_tokens", {{{0, 5}}}},
                {"crowd", crowd},
                {.name = "past_128000",
                 .batch = {{{12, 127994}, {1, 200000}, {3, 1048573}}},
                 .dtype = DType::kF32,
                 .floor = 128000},
                {.name = "impossible", .batch = impossible, .where = Where::kGpu}});
  for (const int kv_heads : {8, 16}) {
    cases.push_back({.name = concat("released_", kv_heads),
                     .batch = {{{300, 0}, {1, 900000}, {40, 127990}}},
                     .heads = 64,
                     .kv_heads = kv_heads,
                     .page_size = 64,
                     .floor = 128000,
                     .where = Where::kGpu});
  }
}

Cases all_cases() {
  Cases cases;
  add_settings(cases);
  add_pools(cases);
  add_batches(cases);
  return cases;
}

[[maybe_unused]] const bool kRegistered = register_cases<PrepareRig>("Prepare", all_cases());

}  // namespace
}  // namespace attnkit::test
