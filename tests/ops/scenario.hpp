// What a test of the convolution, the delta rule or the mixer can vary, as plain data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attnkit/ops.hpp"

namespace attnkit::test {

enum class Op : std::uint8_t { kConv, kCore, kMixer };

/// Where a token's q, k, v and gates lie.
enum class Layout : std::uint8_t {
  kSeparate,     // a contiguous tensor each
  kPacked,       // side by side in one row, with the output
  kInterleaved,  // grouped by key head, as Qwen3-Next projects them
  kHeadMajor,    // [heads, tokens, dim] in memory
};

struct Config {
  Op op = Op::kCore;
  bool per_channel = false;  // KDA's decay and output gate, and not GDN's
  DType dtype = DType::kBF16;
  int key_heads = 1;
  int value_heads = 2;
  int key_dim = 128;
  int value_dim = 128;

  ops::DecayGate gate = ops::DecayGate::kSoftplus;
  bool f32_decay = false;
  bool f32_beta = false;
  bool beta_sigmoid = true;
  /// Decays from none to total, runs of one token, and zero rows.
  bool stress = false;

  int width = 4;
  bool bias = false;
  bool silu = true;

  Layout layout = Layout::kSeparate;
  bool unaligned = false;  // every tensor starts one element late, and packed rows have odd strides

  int slots = 4;
  int drafts = 0;
  bool deferred = false;  // with a ring, and a row of history for each of 1 + drafts tokens
  DType state_dtype = DType::kF32;
  StateOrder state_order = StateOrder::kValueKey;
  std::optional<DType> history_dtype;  // the activations' unless set
  bool history_channels_first = false;
  bool three_histories = false;
  int slot_gap = 0;            // unused elements between slots
  std::vector<int> nan_slots;  // the others start with random contents

  /// If set, every call must take this route on Hopper.
  const char* hopper_route = nullptr;
  int extra_room = 0;  // for a call's tensors, in multiples of the usual

  int key_channels() const { return key_heads * key_dim; }
  int value_channels() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_channels() + value_channels(); }
  int decays_per_head() const { return per_channel ? key_dim : 1; }
};

struct Save {
  int length;
  int slot;
};

/// One sequence's share of a call.
struct Piece {
  int length = 0;
  std::vector<int> slots;
  bool fresh = false;
  std::optional<int> accepted;  // set for a speculative sequence
  std::vector<int> parents;     // or else these, for drafts on a ring
  std::vector<Save> checkpoints;
};

inline Piece fresh(int length, int slot) { return {length, {slot}, true}; }
inline Piece resumed(int length, int slot) { return {length, {slot}}; }
inline Piece drafted(int length, const std::vector<int>& slots, int accepted) {
  return {length, slots, false, accepted};
}

enum class LengthHint : std::uint8_t { kExact, kAbsent, kTooSmall };

struct Call {
  std::vector<Piece> pieces;
  int trailing_rows = 0;  // after the last sequence
  std::optional<std::int64_t> live_tokens;
  bool slot_zero_is_padding = false;
  bool strided_slots = false;
  LengthHint hint = LengthHint::kExact;

  int rows() const {
    int total = trailing_rows;
    for (const Piece& piece : pieces) total += piece.length;
    return total;
  }
};

/// One token for each slot.
inline Call decode(const std::vector<int>& slots) {
  Call call;
  for (const int slot : slots) call.pieces.push_back(resumed(1, slot));
  return call;
}

/// The reference is its own oracle, so it is only tested where the layout or the padding differs.
enum class Devices : std::uint8_t { kAll, kFast, kGpu };

/// Calls that follow each other on one set of pools.
struct Scenario {
  std::string name;
  Config config;
  std::vector<Call> calls;
  Devices devices = Devices::kFast;

  bool runs_on(DeviceKind kind) const {
    if (devices == Devices::kGpu) return kind == DeviceKind::kCuda;
    return devices == Devices::kAll || kind != DeviceKind::kReference;
  }
};

std::vector<Scenario> all_scenarios();
/// Batches that are large enough for each way of spreading a prefill over a GPU.
std::vector<Scenario> route_scenarios();

/// The delta rule and the mixer, each for GDN and KDA.
std::vector<Config> delta_configs();
/// Such as "gdn_core", "kda_mixer" or "conv".
std::string name_of(const Config& config);

}  // namespace attnkit::test
