// The model's constants are microseconds on an H100, from `attnkit bench --sweep`. Only their
// ratios decide, so they serve other GPUs too.
#include "cuda/chunked/route.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/chunked/plan.hpp"

namespace attnkit::cuda::chunked {
namespace {

// What the host knows of a call. Work is counted for each multiprocessor.
struct Load {
  double longest;        // chunks of a sequence, at most
  double longest_share;  // of the rows
  double chunks;         // of a head
  double scans;          // through a whole sequence, of a head
  double prepare;        // the time that preparing takes
  double traffic;        // and that a scan takes to read the factors

  Load(const Gpu& gpu, const DeltaRuleCall& call) {
    const Sequences& sequences = call.sequences;
    const int length = std::clamp(sequences.max_length, 1, std::max(sequences.rows, 1));
    const double share = static_cast<double>(call.value_heads) / gpu.multiprocessors;
    longest = ceil_div(length, kChunk);
    longest_share = static_cast<double>(length) / std::max(sequences.rows, 1);
    chunks = share * longest * sequences.rows / length;
    scans = share * sequences.rows / length;
    prepare = chunks * (call.per_channel ? 6.5 : 2.9);
    traffic = chunks * (call.per_channel ? 4.1 : 3.1);
  }

  double in_turn(int pieces) const {
    constexpr double kChunkUs = 0.9;
    constexpr double kSummaryUs = 1.15;
    const double piece = longest / pieces;
    const double cutting = pieces == 1 ? 0 : 12 + 1.2 * pieces + kSummaryUs * piece;
    return 12 + prepare + cutting + std::max(kChunkUs * piece, traffic + 7 * scans);
  }

  double pipeline() const {
    constexpr double kChunkUs = 1.65;
    return 45 + std::max(kChunkUs * longest, 7.9 * chunks + 14 * scans);
  }

  double fused() const {
    constexpr double kChunkUs = 2.8;
    constexpr double kScanUs = 8.5;
    const double one = kChunkUs * longest + kScanUs;
    // Equal sequences go in whole waves.
    return 8 + one * (scans <= 1 ? 1 : std::min(std::ceil(scans), scans + 0.5));
  }
};

// TMA takes no stride that is zero, negative or huge.
bool suits_tma(const Rows& rows, int heads) {
  const auto fits = [](std::int64_t stride, int count) {
    return stride >= (count > 1 ? 1 : 0) && stride < std::int64_t{1} << 39;
  };
  return fits(rows.token_stride, 2) && fits(rows.head_stride, rows.heads_per_group) &&
         fits(rows.group_stride, heads / rows.heads_per_group);
}

bool can_fuse(const DeltaRuleCall& call) {
  return call.q.dtype == DType::kBF16 && suits_tma(call.q, call.key_heads) &&
         suits_tma(call.k, call.key_heads) && suits_tma(call.v, call.value_heads) &&
         suits_tma(call.output, call.value_heads);
}

// Two blocks take a head's piece, and all must run at once.
int most_pieces(const Gpu& gpu, const DeltaRuleCall& call) {
  return std::min(gpu.multiprocessors / (2 * call.value_heads), kMaxCuts + 1);
}

// A few blocks are bound by their latency, which each further value head lengthens.
int prepare_parts(const Gpu& gpu, const DeltaRuleCall& call, bool mixer) {
  constexpr int kResidentTasks = 3;
  // A mixer's task replaces its key head's history, so it cannot share that head.
  if (mixer || call.per_channel) return 1;
  const int group = call.value_heads / call.key_heads;
  const std::int64_t tasks = chunk_count(call.sequences) * call.key_heads;
  int parts = group;
  while (parts > 1 &&
         (group % parts != 0 || tasks * parts > kResidentTasks * gpu.multiprocessors)) {
    --parts;
  }
  return parts;
}

// A block that finds a decode in its place holds a whole multiprocessor for a microsecond. The host
// cannot tell how many prompts there are, so the lanes fill whole waves, and idle ones cost a few
// percent of what the rows do.
int count_lanes(const Gpu& gpu, const DeltaRuleCall& call) {
  constexpr int kRowsPerLane = 256;
  constexpr int kLeastWaves = 2;
  constexpr int kWavesWorthListing = 6;
  const std::int64_t blocks = kMaxSlabs * call.value_heads;
  const std::int64_t wave = gpu.multiprocessors;
  const std::int64_t waves = std::max<std::int64_t>(
      ceil_div(call.sequences.rows / kRowsPerLane * blocks, wave), kLeastWaves);
  const std::int64_t lanes = std::max<std::int64_t>(waves * wave / blocks, 1);
  const std::int64_t spared = (call.sequences.count - lanes) * blocks;
  return spared > kWavesWorthListing * wave ? static_cast<int>(lanes) : 0;
}

// Every head needs one from the start. Without a convolution, two thirds of the blocks prepare as
// fast as those can follow, and more would only take their bandwidth. Only the sequences beside the
// longest get more, with a convolution or without.
int count_scanners(const Gpu& gpu, const DeltaRuleCall& call, bool mixer, const Load& load) {
  const int third = gpu.multiprocessors / 3;
  const double others = 1 - load.longest_share;
  if (!mixer) return third + static_cast<int>(0.15 * third * others);
  return std::min(call.value_heads + static_cast<int>(0.6 * call.value_heads * others), third);
}

}  // namespace

std::int64_t chunk_count(const Sequences& sequences) {
  return std::int64_t{sequences.rows} / kChunk + sequences.count;
}

int max_cuts(const Gpu& gpu, const DeltaRuleCall& call) {
  constexpr int kLeastPiece = 8;  // chunks
  const int pieces = std::min(most_pieces(gpu, call), call.sequences.rows / (kLeastPiece * kChunk));
  return gpu.batch_invariant ? 0 : std::max(pieces - 1, 0);
}

Route choose_route(const Gpu& gpu, const DeltaRuleCall& call, bool mixer) {
  const int lanes = count_lanes(gpu, call);
  Route best{.parts = prepare_parts(gpu, call, mixer), .lanes = lanes};
  if (call.value_dim > kMaxSlabs * kSlab) return best;
  const Load load(gpu, call);
  double least = load.in_turn(1);
  const auto consider = [&](const Route& route, double time) {
    if (time >= least) return;
    best = route;
    least = time;
  };
  for (int cuts = 1; cuts <= max_cuts(gpu, call); ++cuts) {
    // The cuts spread over all sequences, so the longest gets only its share.
    const auto pieces = static_cast<int>(std::lround((cuts + 1) * load.longest_share));
    consider({.method = Method::kCut, .cuts = cuts, .lanes = lanes},
             load.in_turn(std::max(pieces, 1)));
  }
  // The other kernels round differently.
  if (!gpu.hopper() || gpu.batch_invariant) return best;
  if (call.per_channel && call.value_heads <= gpu.multiprocessors / 3) {
    consider({.method = Method::kPipeline, .scanners = count_scanners(gpu, call, mixer, load)},
             load.pipeline());
  } else if (!call.per_channel && !mixer && can_fuse(call)) {
    consider({Method::kFused}, load.fused());
  }
  return best;
}

}  // namespace attnkit::cuda::chunked
