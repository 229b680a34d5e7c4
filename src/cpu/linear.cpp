// output = input * weight^T + bias.
//
// Inputs are staged as [block of inputs][row][input]. A task owns one group of outputs for a band
// of rows: it holds a block of weights in cache while tiles of rows pass by. Every output is the
// sum, in order, of its blocks' sums, so its bits do not depend on the number of rows.
#include "cpu/dispatch.hpp"
#include "cpu/packed_weights.hpp"
#include "cpu/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/linear_amx-inl.hpp"
#include "cpu/linear_products-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kGroupOutputs = PackedWeights::kGroupOutputs;
constexpr int kPanelOutputs = PackedWeights::kPanelOutputs;
constexpr int kStepInputs = PackedWeights::kStepInputs;
constexpr int kBlockInputs = 256;
constexpr int kBlockWeights = kBlockInputs * kPanelOutputs;  // of one panel
constexpr int kGroupPanels = kGroupOutputs / kPanelOutputs;
constexpr int kBandRows = 43 * kTileRows;
// Rows that are staged at a time, which bounds the workspace.
constexpr int kSlabRows = 4 * kBandRows;
// From here on, it pays to widen a block of 16-bit weights once instead of in every tile.
constexpr int kMinWidenedRows = 16 * kTileRows;
// Less than these are not worth handing to another thread.
constexpr std::int64_t kGrainProducts = 1 << 17;
constexpr int kGrainStagedRows = 16;

// A tile's share of the next block of packed weights, which it prefetches as it goes.
struct Lookahead {
  const std::byte* start;
  std::int64_t panel_bytes;
  int step_bytes;
};

// Some rows times one block of one group's weights.
template <class Product>
struct Tile {
  const typename Product::Input* inputs;  // [rows][kBlockInputs]
  const typename Product::Weight* weights;
  std::int64_t panel_stride;
  Lookahead ahead;
  int steps;
  float* sums;  // [rows][kGroupOutputs]
  bool first_block;
};

template <class Product, int kRows>
HWY_NOINLINE void multiply_tile(const Tile<Product>& tile) {
  // Few rows leave registers for more outputs, whose independent sums hide the latency.
  constexpr int kVectors =
      std::min(kGroupOutputs / kLanes, kRows == 1 ? 8 : (kRows == 2 ? 4 : kTileVectors));
  // One row only streams the weights. On x86 that is fastest if the hardware brings them into L2,
  // and the tile only asks for them in L1.
  constexpr bool kStreams = kRows == 1 && HWY_ARCH_X86;
  constexpr int kStreamLead = (HWY_TARGET == HWY_AVX3 ? 16 : 6) * kStepInputs * kPanelOutputs;
  const auto place = [stride = tile.panel_stride](int output) {
    return output / kPanelOutputs * stride + output % kPanelOutputs * Product::kLaneWeights;
  };
  for (int output = 0; output < kGroupOutputs; output += kVectors * kLanes) {
    Vec sums[kRows][kVectors];
    for (auto& row : sums) {
      for (Vec& sum : row) sum = zero();
    }
    const auto* inputs = tile.inputs;
    const auto* next_inputs = inputs + kRows * kBlockInputs;
    const auto* weights = tile.weights + place(output);
    const std::byte* ahead = tile.ahead.start + output / kPanelOutputs * tile.ahead.panel_bytes;
    for (int step = 0; step < tile.steps; ++step, ahead += tile.ahead.step_bytes) {
      for (int panel = 0; panel * kPanelOutputs < kVectors * kLanes; ++panel) {
        if constexpr (kStreams) {
          prefetch_into_l1(weights + panel * tile.panel_stride + kStreamLead);
        } else {
          prefetch(ahead + panel * tile.ahead.panel_bytes);
        }
      }
      if (kRows == kTileRows) prefetch(next_inputs + step * kRows * kStepInputs);
      for (int part = 0; part < Product::kParts; ++part) {
        Vec right[kVectors];
        for (int c = 0; c < kVectors; ++c) {
          right[c] = Product::weights(weights + place(c * kLanes), part);
        }
        for (int r = 0; r < kRows; ++r) {
          const Vec left = Product::input(inputs + r * kBlockInputs, part);
          for (int c = 0; c < kVectors; ++c) {
            sums[r][c] = Product::mul_add(left, right[c], sums[r][c]);
          }
        }
      }
      inputs += kStepInputs;
      weights += kStepInputs * kPanelOutputs;
    }
    float* const totals = tile.sums + output;
    const bool first_block = tile.first_block;
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kVectors; ++c) {
        float* to = totals + r * kGroupOutputs + c * kLanes;
        store(first_block ? sums[r][c] : hn::Add(load(to), sums[r][c]), to);
      }
    }
  }
}

template <class Product, int kRows = kTileRows>
void multiply_rows(const Tile<Product>& tile, int rows) {
  if (rows >= kRows) {
    multiply_tile<Product, kRows>(tile);
  } else if constexpr (kRows > 1) {
    multiply_rows<Product, kRows - 1>(tile, rows);
  }
}

// `tile` describes the first of the tiles that cover `rows`. `after(begin, end)` follows each.
template <class Product, class After>
void multiply_block(Tile<Product> tile, int rows, const After& after) {
  for (int row = 0; row < rows; row += kTileRows) {
    multiply_rows(tile, rows - row);
    after(row, std::min(row + kTileRows, rows));
    tile.inputs += kTileRows * kBlockInputs;
    tile.sums += kTileRows * kGroupOutputs;
    tile.ahead.start += tile.steps * tile.ahead.step_bytes;
  }
}

// The same tile, on an f32 copy of its weights in `copy`. The products keep their bits.
template <class Product>
Tile<PlainProduct<float>> widen(const Tile<Product>& tile, float* copy) {
  for (std::int64_t panel = 0; panel < kGroupPanels; ++panel) {
    const auto* from = tile.weights + panel * tile.panel_stride;
    float* to = copy + panel * kBlockWeights;
    for (int step = 0; step < tile.steps; ++step, from += kStepInputs * kPanelOutputs) {
      for (int part = 0; part < Product::kParts; ++part, to += kPanelOutputs) {
        for (int at = 0; at < kPanelOutputs; at += kLanes) {
          store(Product::weights(from + at * Product::kLaneWeights, part), to + at);
        }
      }
    }
  }
  return {tile.inputs, copy, kBlockWeights, tile.ahead, tile.steps, tile.sums, tile.first_block};
}

template <class Product>
class Projection {
 public:
  /// The call's outputs are those of the weights from `first_output` on, which starts a group.
  Projection(const Threads& threads, Arena& arena, const LinearCall& call,
             const PackedWeights& weights, std::int64_t first_output = 0)
      : threads_(threads),
        call_(call),
        weights_(weights),
        first_output_(first_output),
        outputs_(call.output.size(1)),
        blocks_(ceil_div<std::int64_t>(weights.inputs(), kBlockInputs)),
        slab_rows_(static_cast<int>(std::min<std::int64_t>(call.input.size(0), kSlabRows))),
        staged_(arena.take_array<Input>(blocks_ * slab_rows_ * kBlockInputs)),
        arenas_(arena, threads, [this](Arena& piece) { take_scratch(piece); }) {}

  void run() const {
    const std::int64_t all_rows = call_.input.size(0);
    const std::int64_t groups = ceil_div<std::int64_t>(outputs_, kGroupOutputs);
    for (std::int64_t slab = 0; slab < all_rows; slab += kSlabRows) {
      const auto rows = static_cast<int>(std::min<std::int64_t>(kSlabRows, all_rows - slab));
      threads_.parallel_for(rows, kGrainStagedRows, [&](std::int64_t row, int /*thread*/) {
        stage_row(slab, static_cast<int>(row));
      });
      const int bands = ceil_div(rows, kBandRows);
      const int band_rows = round_up(ceil_div(rows, bands), kTileRows);
      const std::int64_t grain = ceil_div(kGrainProducts, weights_.inputs() * kGroupOutputs * rows);
      threads_.parallel_for(bands * groups, grain, [&](std::int64_t task, int thread) {
        const int first = static_cast<int>(task / groups) * band_rows;
        Arena arena = arenas_.of(thread);
        multiply_band(slab, first, std::min(band_rows, rows - first), task % groups * kGroupOutputs,
                      take_scratch(arena));
      });
    }
  }

 private:
  using Input = typename Product::Input;
  using Weight = typename Product::Weight;

  static constexpr bool kCanWiden = sizeof(Weight) < sizeof(Input);

  struct Scratch {
    Matrix sums;
    Matrix widened;  // [panel][kBlockWeights]
  };

  Scratch take_scratch(Arena& arena) const {
    const bool widens = kCanWiden && slab_rows_ >= kMinWidenedRows;
    return {{arena, std::min(slab_rows_, kBandRows), kGroupOutputs},
            {arena, widens ? kGroupPanels : 0, kBlockWeights}};
  }

  static Elements tensor_row(const Tensor& tensor, std::int64_t row) {
    return Elements{tensor.data(), tensor.dtype()} + row * tensor.strides()[0];
  }

  Input* staged(std::int64_t block, int row) const {
    return staged_ + (block * slab_rows_ + row) * kBlockInputs;
  }

  int block_inputs(std::int64_t block) const {
    return static_cast<int>(
        std::min<std::int64_t>(kBlockInputs, weights_.inputs() - block * kBlockInputs));
  }

  void stage_row(std::int64_t slab, int row) const {
    for (std::int64_t block = 0; block < blocks_; ++block) {
      const Elements from = tensor_row(call_.input, slab + row) + block * kBlockInputs;
      const int count = block_inputs(block);
      Input* to = staged(block, row);
      if constexpr (std::is_same_v<Input, float>) {
        load_row(from, count, to, kBlockInputs);
      } else {
        std::memcpy(to, from.data, count * sizeof(Input));
        std::fill(to + count, to + kBlockInputs, Input{});
      }
    }
  }

  void multiply_band(std::int64_t slab, int first, int rows, std::int64_t output,
                     const Scratch& scratch) const {
    constexpr int kStepBytes = sizeof(Weight) * kStepInputs * kPanelOutputs;
    const Matrix& sums = scratch.sums;
    const auto* weights = reinterpret_cast<const Weight*>(weights_.panel(first_output_ + output));
    const auto panel_stride = static_cast<std::int64_t>(weights_.panel_bytes() / sizeof(Weight));
    const int ahead_step_bytes = ceil_div(kStepBytes, ceil_div(rows, kTileRows));
    const auto count = static_cast<int>(std::min<std::int64_t>(kGroupOutputs, outputs_ - output));
    const bool has_bias = call_.bias.defined();
    HWY_ALIGN float bias[kGroupOutputs];
    if (has_bias) load_row(tensor_row(call_.bias, output), count, bias, kGroupOutputs);
    for (std::int64_t block = 0; block < blocks_; ++block, weights += kBlockWeights) {
      // The output's lines are seldom in cache. A few at a time arrive during the next tile.
      const auto store_finished = [&](int begin, int end) HWY_ATTR {
        if (block + 1 < blocks_) return;
        for (int row = begin; row < end; ++row) {
          for (int i = 0; has_bias && i < kGroupOutputs; ++i) sums[row][i] += bias[i];
          store_row(sums[row], count, tensor_row(call_.output, slab + first + row) + output);
        }
      };
      const Lookahead ahead{reinterpret_cast<const std::byte*>(weights + kBlockWeights),
                            weights_.panel_bytes(), ahead_step_bytes};
      const Tile<Product> tile{.inputs = staged(block, first),
                               .weights = weights,
                               .panel_stride = panel_stride,
                               .ahead = ahead,
                               .steps = ceil_div(block_inputs(block), kStepInputs),
                               .sums = sums.data,
                               .first_block = block == 0};
      if constexpr (kCanWiden) {
        if (rows >= kMinWidenedRows) {
          multiply_block(widen(tile, scratch.widened.data), rows, store_finished);
          continue;
        }
      }
      multiply_block(tile, rows, store_finished);
    }
  }

  const Threads& threads_;
  const LinearCall& call_;
  const PackedWeights& weights_;
  std::int64_t first_output_;
  std::int64_t outputs_;
  std::int64_t blocks_;
  int slab_rows_;
  Input* staged_;
  ThreadArenas arenas_;
};

// Calls `body` with a null pointer of the projection's type.
template <class Body>
void visit_projection(const PackedWeights& weights, [[maybe_unused]] Unit unit, const Body& body) {
#if HWY_TARGET == HWY_AVX3
  if (unit == Unit::kTiles) {
    body(static_cast<AmxProjection*>(nullptr));
    return;
  }
  if (unit == Unit::kPairs) {
    body(static_cast<Projection<PairProduct>*>(nullptr));
    return;
  }
#endif
  if (weights.dtype() == DType::kBF16) {
    body(static_cast<Projection<WidenedProduct>*>(nullptr));
  } else if (weights.dtype() == DType::kF16) {
    body(static_cast<Projection<PlainProduct<F16>>*>(nullptr));
  } else {
    body(static_cast<Projection<PlainProduct<float>>*>(nullptr));
  }
}

void run_linear(const Threads& threads, Step& step, const LinearCall& call,
                const PackedWeights& weights, Unit unit) {
  const Arena::Scope scope(step.arena);
  visit_projection(weights, unit, [&]<class Kernel>(Kernel* /*type*/) {
    const Kernel projection(threads, step.arena, call, weights);
    if (!step.planning) projection.run();
  });
}

// A task is a whole projection on one thread: one head, for a band of rows.
void run_head_linear(const Threads& threads, Step& step, const HeadLinearCall& call,
                     const PackedHeads& weights, Unit unit) {
  const Arena::Scope scope(step.arena);
  const Threads alone(1);
  const std::int64_t rows = call.input.size(0);
  const auto bands = ceil_div<std::int64_t>(rows, kBandRows);
  const auto part = [&](std::int64_t task) {
    const std::int64_t first = task % bands * kBandRows;
    const auto band = [&](const Tensor& tensor) {
      return tensor.select(1, task / bands)
          .slice(0, first, std::min<std::int64_t>(kBandRows, rows - first));
    };
    return LinearCall{.input = band(call.input), .output = band(call.output)};
  };
  visit_projection(weights.stacked(), unit, [&]<class Kernel>(Kernel* /*type*/) {
    const ThreadArenas arenas(step.arena, threads, [&](Arena& piece) {
      Kernel(alone, piece, part(0), weights.stacked());
    });
    if (step.planning) return;
    const std::int64_t grain =
        ceil_div(kGrainProducts, weights.inputs() * weights.outputs() * rows);
    threads.parallel_for(weights.heads() * bands, grain, [&](std::int64_t task, int thread) {
      Arena arena = arenas.of(thread);
      Kernel(alone, arena, part(task), weights.stacked(), weights.first_output(task / bands)).run();
    });
  });
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {
namespace {

// In the order of the units.
constexpr std::array kLinearNames = {"cpu_linear", "cpu_linear_bf16", "cpu_linear_amx"};
constexpr std::array kHeadNames = {"cpu_head_linear", "cpu_head_linear_bf16",
                                   "cpu_head_linear_amx"};

// The number of rows has no say, so that it changes no bit.
Unit choose_unit(const Machine& machine, const Tensor& input, const PackedWeights& weights) {
  if (weights.dtype() != DType::kBF16) return Unit::kFloats;
  if (machine.target == Target::kAmx) return Unit::kTiles;
  const bool pairs = machine.target == Target::kAvx512Bf16 && input.dtype() == DType::kBF16;
  return pairs ? Unit::kPairs : Unit::kFloats;
}

}  // namespace

void linear(const Machine& machine, Step& step, const LinearCall& call) {
  const auto* weights = dynamic_cast<const PackedWeights*>(call.weight);
  require(weights != nullptr, "linear: the weights were packed for another device than the cpu");
  const Unit unit = choose_unit(machine, call.input, *weights);
  step.log.ran(kLinearNames[static_cast<int>(unit)]);
  ATTNKIT_FOR_TARGET(machine.target, run_linear)(machine.threads, step, call, *weights, unit);
}

void head_linear(const Machine& machine, Step& step, const HeadLinearCall& call) {
  const auto* weights = dynamic_cast<const PackedHeads*>(call.weight);
  require(weights != nullptr && weights->heads() == call.input.size(1),
          "head_linear: the weights were not packed for ", call.input.size(1), " heads on the cpu");
  const Unit unit = choose_unit(machine, call.input, weights->stacked());
  step.log.ran(kHeadNames[static_cast<int>(unit)]);
  ATTNKIT_FOR_TARGET(machine.target, run_head_linear)(machine.threads, step, call, *weights, unit);
}

}  // namespace attnkit::cpu
#endif
