// What the chunked kernels are given. docs/cuda-delta-rule.md derives the algebra.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/calls.hpp"
#include "core/step.hpp"
#include "cuda/gpu.hpp"

namespace attnkit::cuda::chunked {

constexpr int kChunk = 64;     // tokens
constexpr int kKeyDim = 128;   // narrower keys are padded with zeros
constexpr int kSlab = 64;      // value channels that one warpgroup carries
constexpr int kMaxSlabs = 2;   // of a head in a mixer
constexpr int kConvWidth = 4;  // the only one that is fused
constexpr int kMaxGroup = 64;  // value heads per key head
constexpr int kMaxCuts = 64;

constexpr std::size_t kTileBytes = std::size_t{kChunk} * 64 * 2;
constexpr std::size_t kReadFactorBytes = 4 * kTileBytes;
constexpr std::size_t kWriteFactorBytes = 3 * kTileBytes + kKeyDim * sizeof(float);

struct ReadFactors;
struct WriteFactors;

/// Cut i lies before the first chunk that starts at or after row (i + 1) * span * kChunk. It counts
/// only if that chunk continues a sequence.
struct Cuts {
  static constexpr int kValues = kMaxSlabs * kSlab;

  int count = 0;
  int span = 0;
  StatePool pool;  // fp32 [2 * count, value_heads, kValues, kKeyDim]

  ATTNKIT_HOST_DEVICE static int state_slot(int cut) { return 2 * cut; }
  ATTNKIT_HOST_DEVICE static int map_slot(int cut) { return 2 * cut + 1; }
  /// A sequence's first cut has no map, and keeps the state that the sequence began with instead.
  ATTNKIT_HOST_DEVICE static int first_state_slot(int cut) { return map_slot(cut); }
};

/// The order of the work, which a small kernel derives from the lengths on the device.
struct Schedule {
  struct Counts {
    int sequences = 0;
    int chunks = 0;
    int blocks_started = 0;
    int tasks_taken = 0;
    int scans_taken = 0;
  };
  struct Entry {
    int index;
    int position;
  };

  Counts* counts = nullptr;
  int* sequences = nullptr;  // indices; negative only if the offsets are out of order
  Entry* chunks = nullptr;   // not for the fused kernel
  int* prepared = nullptr;   // only for the pipeline; [chunks, read_heads]: 1 once it is
};

struct Plan {
  MixerCall call;  // only `call.rule` unless `mixer`
  bool mixer = false;
  /// Sequence i's chunks are numbered from first_chunk(i); the gaps stay unused.
  int chunks = 0;
  /// A head decay lets the value heads of a key head share their read factors.
  int read_heads = 0;
  int group = 0;  // value heads per key head
  float query_scale = 0;
  ReadFactors* read = nullptr;    // [chunks, read_heads]
  WriteFactors* write = nullptr;  // [chunks, value_heads]
  Rows values;                    // what the scan reads: v, or its convolution in the workspace
  Cuts cuts;
  bool summarises = false;  // the scan sums up the pieces that end at cuts
  Schedule schedule;
  int scanners = 0;  // see Route
  int parts = 1;     // likewise
  int lanes = 0;     // likewise

  /// This numbering needs no prefix sum: it rises with `index`, and leaves room for every chunk.
  ATTNKIT_HOST_DEVICE int first_chunk(int index) const {
    return call.rule.sequences.boundary(index) / kChunk + index;
  }
};

/// Each kernel's `load` readies all of its instances on the current device.
void load_prepare();
void launch_prepare(const Step& step, const Gpu& gpu, const Plan& plan);
void load_portable_scan();
void launch_portable_scan(const Step& step, const Gpu& gpu, const Plan& plan);
void load_hopper_scan();
void launch_hopper_scan(const Step& step, const Gpu& gpu, const Plan& plan);
void load_combine();
void launch_combine(const Step& step, const Gpu& gpu, const Plan& plan);
void load_schedule();
void launch_schedule(const Step& step, const Gpu& gpu, const Plan& plan);
void load_pipeline();
void launch_pipeline(const Step& step, const Gpu& gpu, const Plan& plan);
void load_fused();
void launch_fused(const Step& step, const Gpu& gpu, const Plan& plan);

}  // namespace attnkit::cuda::chunked
