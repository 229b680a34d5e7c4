// Paged attention against the reference, under names such as Attention.local_prefill/cuda.
#include "attention/attention_rig.hpp"
#include "core/fail.hpp"

namespace attnkit::test {
namespace {

using Cases = std::vector<AttentionCase>;

// Sequences are {new tokens, cached tokens}.
BatchShape prefill() { return {{{150, 0}, {70, 203}, {17, 64}}}; }
BatchShape decode() { return {{{1, 0}, {1, 63}, {1, 64}, {1, 300}, {1, 47}, {1, 1029}}}; }
BatchShape drafts() { return {{{4, 0}, {2, 63}, {1, 200}, {3, 510}, {4, 126}}}; }
BatchShape mixed() { return {{{1, 400}, {67, 30}, {0, 9}, {3, 127}, {33, 0}, {1, 0}}}; }

// Adds the case as a prefill, a decode and a multi-token decode.
void add_phases(Cases& cases, AttentionCase c) {
  const std::string name = c.name;
  for (const auto& [phase, batch] :
       {std::pair{"prefill", prefill()}, {"decode", decode()}, {"drafts", drafts()}}) {
    c.name = concat(name, "_", phase);
    c.batch = batch;
    c.row_step = batch.rows() > 100 ? 3 : 1;
    cases.push_back(c);
  }
}

void add_masks_and_biases(Cases& cases) {
  cases.push_back({.name = "global_every_row", .batch = prefill(), .heads = 8, .kv_heads = 1});
  cases.push_back({.name = "local_every_row", .batch = prefill(), .window = 48});
  add_phases(cases, {.name = "plain", .bias = Bias::kNone, .log_sum_exp = false});
  add_phases(cases, {.name = "global", .heads = 16});
  add_phases(cases, {.name = "local", .window = 48});
  add_phases(cases, {.name = "window_only", .window = 100, .bias = Bias::kNone});
  add_phases(cases, {.name = "window_1", .window = 1, .extent = 1});
  add_phases(cases, {.name = "window_past_extent", .window = 129, .extent = 5});
  add_phases(cases, {.name = "extent_past_window", .window = 21, .extent = 200});
  add_phases(cases, {.name = "extent_2000", .extent = 2000});
  add_phases(cases, {.name = "global_table", .bias = Bias::kTable, .extent = 77});
  add_phases(cases, {.name = "local_table", .window = 64, .bias = Bias::kTable, .extent = 64});
  add_phases(cases, {.name = "f32_table", .bias = Bias::kF32Table});
  for (const int profiles : {1, 4, 24}) {
    add_phases(cases, {.name = concat("profiles_", profiles), .profiles = profiles});
  }
  // Scores in the hundreds overflow unless the maximum is subtracted, and it moves often.
  add_phases(cases, {.name = "large_scores", .bias = Bias::kNone, .score_deviation = 40});
}

void add_heads(Cases& cases) {
  for (const int group : {1, 2, 3, 5, 16}) {
    add_phases(cases, {.name = concat("group_", group), .heads = 2 * group});
  }
  for (const int dim : {16, 32, 64, 256, 37}) {
    add_phases(cases, {.name = concat("dim_", dim), .heads = 4, .dim = dim});
  }
  add_phases(cases, {.name = "dim_64_local", .dim = 64, .window = 48});
  cases.push_back({.name = "dim_512", .batch = mixed(), .heads = 2, .kv_heads = 1, .dim = 512});
}

void add_pools(Cases& cases) {
  for (const int size : {1, 7, 16, 128, 256}) {
    add_phases(cases, {.name = concat("page_", size), .page_size = size});
    add_phases(cases, {.name = concat("local_page_", size), .window = 48, .page_size = size});
  }
  for (const auto& [name, layout] : {std::pair{"head_major", PoolLayout::kHeadMajor},
                                     {"wide_rows", PoolLayout::kWideRows},
                                     {"separate", PoolLayout::kSeparate},
                                     {"unaligned", PoolLayout::kUnaligned}}) {
    add_phases(cases, {.name = name, .page_size = 32, .layout = layout});
  }
}

void add_types(Cases& cases) {
  constexpr DType kF8 = DType::kF8E4M3;
  add_phases(cases, {.name = "f16", .dtype = DType::kF16});
  add_phases(cases, {.name = "f32", .dtype = DType::kF32});
  add_phases(cases, {.name = "f32_local", .dtype = DType::kF32, .dim = 37, .window = 48});
  add_phases(cases, {.name = "f32_by_table", .dtype = DType::kF32, .bias = Bias::kTable});
  add_phases(cases, {.name = "f32_on_bf16", .dtype = DType::kF32, .cache_dtype = DType::kBF16});
  add_phases(cases, {.name = "fp8", .cache_dtype = kF8, .heads = 16});
  add_phases(cases, {.name = "fp8_local", .cache_dtype = kF8, .window = 48, .page_size = 16});
  add_phases(cases, {.name = "fp8_f16", .dtype = DType::kF16, .cache_dtype = kF8, .dim = 64});
  add_phases(cases, {.name = "fp8_table", .cache_dtype = kF8, .heads = 32, .bias = Bias::kTable});
  // A GPU multiplies FP8 in fp16, whose range these queries exceed.
  cases.push_back({.name = "fp8_huge_queries",
                   .batch = drafts(),
                   .cache_dtype = kF8,
                   .log_sum_exp = false,
                   .score_deviation = 1e4,
                   .where = Where::kGpu});
  add_phases(cases, {.name = "fp8_f32", .dtype = DType::kF32, .cache_dtype = kF8, .dim = 37});
}

void add_batches(Cases& cases) {
  constexpr Tokens kPadding{1, 0, Flaw::kPadding};
  BatchShape crowd;
  for (int i = 0; i < 150; ++i) crowd.sequences.push_back({i % 50 == 7 ? 40 : i % 3, i * 37 % 140});
  const std::vector<std::pair<const char*, BatchShape>> batches = {
      {"mixed", mixed()},
      {"no_hints", {.sequences = mixed().sequences, .hints = Hints::kNone}},
      {"hints_too_small", {.sequences = mixed().sequences, .hints = Hints::kTooSmall}},
      {"padded_decode", {{{1, 70}, kPadding, {1, 5}, {0, 0}, kPadding}, 3}},
      {"padded_prefill", {{{40, 0, Flaw::kPadding}, {0, 7}, {50, 20}, kPadding}, 70}},
      {"live_tokens", {.sequences = {{1, 9}, {60, 20}}, .spare_rows = 2, .cut_rows = 25}},
      {"no_sequences", {{}, 5}},
      {"no_tokens", {{{0, 5}}}},
      {"drafts_8_and_16", {{{8, 500}, {16, 120}, {9, 0}}}},
      {"whole_tiles", {{{128, 0}, {64, 128}}}},
      {"crowd", crowd}};
  for (const auto& [name, batch] : batches) {
    cases.push_back({.name = concat("global_", name), .batch = batch, .kv_heads = 1});
    cases.push_back({.name = concat("local_", name), .batch = batch, .window = 48});
  }
  for (const int length : {1, 40}) {
    const BatchShape batch{
        {{length, 90, Flaw::kPageOutside}, {length, 70}, {length, 5, Flaw::kTooLong}, {1, 130}}};
    cases.push_back({.name = concat("impossible_", length), .batch = batch, .where = Where::kGpu});
  }
}

// Hopper's last tile has 1, 31, 32, 33 or all of its keys, and the window's edge is at many places.
void add_tile_edges(Cases& cases) {
  const BatchShape batch{{{32, 97}, {32, 127}, {32, 128}, {32, 129}, {33, 0}, {64, 224}}};
  for (const DType cache : {DType::kBF16, DType::kF8E4M3}) {
    for (const int window : {97, 128, 130, 1000}) {
      cases.push_back({.name = concat("tile_edges_", cache, "_window_", window),
                       .batch = batch,
                       .cache_dtype = cache,
                       .heads = 4,
                       .kv_heads = 1,
                       .window = window,
                       .extent = 128,
                       .where = Where::kGpu,
                       .gpu_kernel = "prefill"});
    }
  }
}

void add_long_contexts(Cases& cases) {
  const auto add = [&](const char* name, const BatchShape& batch, AttentionCase c = {}) {
    c.name = name;
    c.batch = batch;
    c.kv_heads = 1;
    c.extent = c.window ? 512 : 1024;
    c.row_step = batch.rows() > 30 ? 23 : 1;
    cases.push_back(c);
  };
  add("long_decode", {{{1, 9000}, {1, 3}, {1, 2047}}});
  add("long_drafts", {{{4, 5000}, {2, 1023}}});
  add("long_drafts_of_two_tiles", {{{12, 9000}}}, {.dim = 64});
  add("long_drafts_fp8", {{{8, 9000}}}, {.cache_dtype = DType::kF8E4M3, .dim = 64});
  add("long_drafts_padded", {.sequences = {{1, 9000}, {9, 4000}}, .spare_rows = 3});
  add("long_decode_f32", {{{1, 3000}}}, {.dtype = DType::kF32});
  add("long_decode_fp8", {{{1, 9000}, {1, 700}}}, {.cache_dtype = DType::kF8E4M3});
  add("long_decode_page_16", {{{1, 9000}}}, {.page_size = 16});
  add("long_decode_hint_too_small", {.sequences = {{1, 9000}}, .hints = Hints::kTooSmall});
  add("long_chunk", {{{200, 3000}, {1, 4000}}});
  add("released_extent", {{{1300, 0}}});
  add("released_window", {{{700, 0}, {140, 1000}}}, {.heads = 4, .window = 512});
  add("decode_past_128000", {{{1, 131000}}}, {.heads = 4});
  add("local_past_a_million", {{{70, 1048000}, {1, 128000}}}, {.heads = 4, .window = 512});
  add("chunk_past_128000", {{{40, 127990}}},
      {.where = Where::kGpu, .hopper_kernel = "prefill_join", .portable_kernel = "decode"});
  add("prefill_past_128000", {{{640, 127700}}}, {.where = Where::kGpu, .gpu_kernel = "prefill"});
  cases.back().row_step = 211;
}

// Hopper's prefill divides the keys of the row tiles that would leave SMs idle.
void add_cut_prefills(Cases& cases) {
  const auto add = [&](const char* name, const BatchShape& batch, AttentionCase c = {}) {
    c.name = concat("cut_", name);
    c.batch = batch;
    c.row_step = batch.rows() > 100 ? 29 : 1;
    c.where = Where::kGpu;
    c.hopper_kernel = "prefill_join";
    cases.push_back(c);
  };
  const BatchShape chunk{{{37, 2100}}};
  add("chunk", chunk, {.heads = 16, .extent = 1024});
  add("few_rows", {{{5, 1500}}}, {.heads = 16});
  add("group_3_f16", chunk, {.dtype = DType::kF16, .heads = 6, .dim = 64});
  add("fp8", chunk, {.cache_dtype = DType::kF8E4M3});
  add("page_7_table", chunk, {.bias = Bias::kTable, .page_size = 7});
  add("window", chunk, {.window = 1100});
  add("group_1", {{{128, 1090}}}, {.heads = 2, .log_sum_exp = false});
  add("beside_prompts", {{{40, 0}, {1, 900}, {50, 4000}, {30, 0, Flaw::kPadding}, {70, 200}}, 3});
  // The last sequence has fewer tiles of keys than there are pieces, and its first rows see no key
  // of their last piece.
  add("around_a_prompt", {{{20, 4000}, {10, 230}, {40, 1010}}});
  // Blocks go on from empty pieces to others, and from pieces to whole row tiles.
  const BatchShape busy{{{16, 5000}, {150, 0}, {32, 1000}, {150, 30}}};
  add("busy", busy, {.heads = 64, .kv_heads = 8});
  add("busy_fp8", busy, {.cache_dtype = DType::kF8E4M3, .heads = 64, .kv_heads = 8});
  BatchShape crowd;
  for (int i = 0; i < 70; ++i) crowd.sequences.push_back({i % 9 == 0 ? 20 : 1, i % 2 * 900});
  add("crowd", crowd);
  add("no_hints", {.sequences = chunk.sequences, .hints = Hints::kNone});
  add("last_wave", {{{290, 1200}}}, {.heads = 64, .kv_heads = 8});
  add("three_waves", {{{190, 7000}}}, {.heads = 64, .kv_heads = 8});
}

void add_released_sizes(Cases& cases) {
  BatchShape decodes;
  for (int i = 0; i < 24; ++i) decodes.sequences.push_back({1, 20 + i * 67});
  const std::vector<AttentionCase> layers = {
      {.name = "released_global", .heads = 64, .kv_heads = 8, .extent = 1024},
      {.name = "released_local", .heads = 64, .kv_heads = 16, .window = 512, .extent = 512},
      {.name = "released_small", .heads = 32, .kv_heads = 8, .extent = 1024}};
  for (const AttentionCase& layer : layers) {
    const auto add = [&](const char* phase, const BatchShape& batch, const char* kernel) {
      AttentionCase& c = cases.emplace_back(layer);
      c.name += phase;
      c.batch = batch;
      c.log_sum_exp = false;
      c.row_step = batch.rows() > 100 ? 61 : 1;
      c.where = Where::kGpu;
      c.gpu_kernel = kernel;
    };
    add("_prefill", {{{1400, 0}, {300, 1100}}}, "prefill");
    add("_decode", decodes, "decode");
    add("_drafts", {{{4, 2500}, {4, 510}, {2, 1023}}}, "decode");
  }
}

// Every SM takes several row tiles in a row, with one to a dozen tiles of keys each.
void add_busy_prefills(Cases& cases) {
  const std::vector<AttentionCase> settings = {
      {.name = "busy_window_48", .window = 48},
      {.name = "busy_page_1", .window = 200, .page_size = 1},
      {.name = "busy_fp8", .cache_dtype = DType::kF8E4M3},
      {.name = "busy_fp8_window_48", .cache_dtype = DType::kF8E4M3, .window = 48},
      {.name = "busy_window_512", .window = 512, .extent = 512},
      {.name = "busy_table", .dim = 64, .bias = Bias::kTable}};
  for (AttentionCase c : settings) {
    for (const int group : {3, 4, 8}) {
      c.batch = {{{1500, 0}, {1, 90}, {333, 70}}};
      c.kv_heads = 64 / group;
      c.heads = c.kv_heads * group;
      c.row_step = 61;
      c.where = Where::kGpu;
      c.gpu_kernel = "prefill";
      cases.emplace_back(c).name += concat("_group_", group);
    }
  }
}

Cases all_cases() {
  Cases cases;
  add_masks_and_biases(cases);
  add_heads(cases);
  add_pools(cases);
  add_types(cases);
  add_batches(cases);
  add_tile_edges(cases);
  add_long_contexts(cases);
  add_cut_prefills(cases);
  add_released_sizes(cases);
  add_busy_prefills(cases);
  return cases;
}

[[maybe_unused]] const bool kRegistered = register_cases<AttentionRig>("Attention", all_cases());

}  // namespace
}  // namespace attnkit::test
