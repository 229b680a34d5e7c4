// A projection with bf16 weights on AMX. The packed panels are already right-hand tiles.
//
// An input row is staged as one line for each of its bf16 parts, so wider activations lose nothing.
// Every line is summed in the order of its inputs, in fp32, and the parts are added last. So the
// bits of an output depend on neither the number of rows nor the way that the work is cut.
#if defined(ATTNKIT_CPU_LINEAR_AMX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_LINEAR_AMX_INL
#undef ATTNKIT_CPU_LINEAR_AMX_INL
#else
#define ATTNKIT_CPU_LINEAR_AMX_INL
#endif

#include "cpu/amx_square-inl.hpp"
#include "cpu/packed_weights.hpp"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

class AmxProjection {
 public:
  /// The call's outputs are those of the weights from `first_output` on, which starts a group.
  AmxProjection(const Threads& threads, Arena& arena, const LinearCall& call,
                const PackedWeights& weights, std::int64_t first_output = 0)
      : threads_(threads),
        call_(call),
        weights_(weights),
        first_output_(first_output),
        outputs_(call.output.size(1)),
        steps_(ceil_div<std::int64_t>(weights.inputs(), amx::kStepInputs)),
        parts_(parts_of(call.input.dtype())),
        strip_rows_(kSide / parts_),
        strips_(static_cast<int>(std::min<std::int64_t>(
            ceil_div<std::int64_t>(call.input.size(0), strip_rows_), kSlabStrips))),
        lines_(call.input.size(0) * parts_ <= amx::kLines
                   ? static_cast<int>(call.input.size(0)) * parts_
                   : kSide),
        staged_(arena.take_array<std::byte>(steps_ * strips_ * step_bytes())),
        arenas_(arena, threads, [this](Arena& piece) { take_sums(piece); }) {}

  void run() const {
    const std::int64_t all_rows = call_.input.size(0);
    for (std::int64_t first = 0; first < all_rows; first += strips_ * strip_rows_) {
      const Slab slab{
          first, static_cast<int>(std::min<std::int64_t>(strips_ * strip_rows_, all_rows - first))};
      stage(slab);
      lines_ < kSide ? multiply_few_lines(slab) : multiply_squares(slab);
    }
  }

 private:
  static constexpr int kSide = Square::kSide;
  static constexpr int kSquareFloats = kSide * kSide;
  static constexpr int kGroupOutputs = PackedWeights::kGroupOutputs;
  // A strip is 32 lines. A slab of them is staged at a time, which bounds the workspace.
  static constexpr int kSlabStrips = 32;
  // A task takes a band of strips and a span of outputs, through one block of steps after another.
  static constexpr int kBlockSteps = 16;
  static constexpr int kBandStrips = 16;
  static constexpr int kSpanOutputs = 256;
  // How far ahead weights that only stream are prefetched.
  static constexpr int kStreamLeadBytes = 4 * amx::kTileBytes;
  // Less than these are not worth handing to another thread.
  static constexpr std::int64_t kGrainSteps = 64;
  static constexpr int kGrainStagedRows = 64;

  struct Slab {
    std::int64_t first_row;
    int rows;
  };

  // A task's share of a slab.
  struct Patch {
    int first_strip;
    int strips;
    std::int64_t first_output;
    int columns;  // of squares
  };

  // Lines of cache that a product asks for, so many with each step.
  struct Ahead {
    const std::byte* next;
    int lines;

    HWY_INLINE void fetch() {
      for (int line = 0; line < lines; ++line, next += kCacheLineBytes) prefetch(next);
    }
  };

  static int parts_of(DType dtype) {
    if (dtype == DType::kBF16) return 1;
    return dtype == DType::kF16 ? 2 : 3;
  }

  static Elements tensor_row(const Tensor& tensor, std::int64_t row) {
    return Elements{tensor.data(), tensor.dtype()} + row * tensor.strides()[0];
  }

  std::int64_t step_bytes() const { return std::int64_t{lines_} * amx::kLineBytes; }
  int block_steps(std::int64_t step) const {
    return static_cast<int>(std::clamp<std::int64_t>(steps_ - step, 0, kBlockSteps));
  }

  // Staged as [block][strip][step][line]. `step` starts a block.
  std::byte* staged(std::int64_t step, int strip) const {
    return staged_ + (step * strips_ + std::int64_t{strip} * block_steps(step)) * step_bytes();
  }

  const std::byte* weights(std::int64_t output, std::int64_t step) const {
    return weights_.panel(first_output_ + output) + step * amx::kTileBytes;
  }

  float* take_sums(Arena& arena) const {
    const int squares = lines_ < kSide ? 1 : std::min(strips_, kBandStrips) * kSpanOutputs / kSide;
    return arena.take_array<float>(static_cast<std::size_t>(squares) * kSquareFloats);
  }

  void stage(const Slab& slab) const {
    const auto blocks = ceil_div<std::int64_t>(steps_, kBlockSteps);
    const int grain = ceil_div(kGrainStagedRows, std::min(slab.rows, strip_rows_));
    const auto stage_block = [&](std::int64_t task, int /*thread*/) {
      const auto strip = static_cast<int>(task / blocks);
      const std::int64_t step = task % blocks * kBlockSteps;
      const int first = strip * strip_rows_;
      for (int row = 0; row < std::min(strip_rows_, slab.rows - first); ++row) {
        stage_row(slab.first_row + first + row, step,
                  staged(step, strip) + std::int64_t{row} * parts_ * amx::kLineBytes);
      }
    };
    threads_.parallel_for(ceil_div(slab.rows, strip_rows_) * blocks, grain, stage_block);
  }

  void stage_row(std::int64_t row, std::int64_t step, std::byte* to) const {
    const Elements from = tensor_row(call_.input, row);
    const std::int64_t end =
        std::min(weights_.inputs(), (step + block_steps(step)) * amx::kStepInputs);
    for (std::int64_t at = step * amx::kStepInputs; at < end; at += amx::kStepInputs) {
      const auto count = static_cast<int>(std::min<std::int64_t>(amx::kStepInputs, end - at));
      if (parts_ == 1 && count == amx::kStepInputs) {
        std::memcpy(to, (from + at).data, amx::kLineBytes);
      } else {
        stage_parts(from + at, count, to);
      }
      to += step_bytes();
    }
  }

  void stage_parts(Elements from, int count, std::byte* to) const {
    HWY_ALIGN float values[amx::kStepInputs];
    load_row(from, count, values, amx::kStepInputs);
    Vec rest[2] = {load(values), load(values + kLanes)};
    for (int part = 0; part < parts_; ++part, to += amx::kLineBytes) {
      store_line(leading_part(rest[0]), leading_part(rest[1]), to);
      for (Vec& value : rest) {
        value = hn::IfThenZeroElse(hn::IsInf(value), hn::Sub(value, leading_part(value)));
      }
    }
  }

  // One tile holds all the lines, so the weights only stream: a group's four panels side by side.
  void multiply_few_lines(const Slab& slab) const {
    const auto groups = ceil_div<std::int64_t>(outputs_, kGroupOutputs);
    const auto multiply_group = [&](std::int64_t group, int thread) HWY_ATTR {
      const amx::Session session(lines_);
      const std::int64_t output = group * kGroupOutputs;
      const std::int64_t panel = weights_.panel_bytes();
      const std::byte* left = staged_;
      const std::byte* right = weights(output, 0);
      Square::clear();
      for (std::int64_t step = 0; step < steps_; ++step) {
        for (int at = 0; at < amx::kTileBytes; at += kCacheLineBytes) {
          for (int i = 0; i < 4; ++i) prefetch(right + i * panel + kStreamLeadBytes + at);
        }
        amx::load<4>(left);
        amx::stream<5>(right);
        amx::multiply<0, 4, 5>();
        amx::stream<6>(right + panel);
        amx::multiply<1, 4, 6>();
        amx::stream<7>(right + 2 * panel);
        amx::multiply<2, 4, 7>();
        amx::stream<5>(right + 3 * panel);
        amx::multiply<3, 4, 5>();
        left += step_bytes();
        right += amx::kTileBytes;
      }
      // The square's lower half holds the group's second 32 outputs.
      Arena arena = arenas_.of(thread);
      float* const sums = take_sums(arena);
      Square::store(sums);
      write(sums, slab.first_row, slab.rows, output);
      write(sums + kSquareFloats / 2, slab.first_row, slab.rows, output + kSide);
    };
    threads_.parallel_for(groups, ceil_div(kGrainSteps, steps_), multiply_group);
  }

  void multiply_squares(const Slab& slab) const {
    const int strips = ceil_div(slab.rows, strip_rows_);
    const auto columns = ceil_div<std::int64_t>(outputs_, kSide);
    const int bands = ceil_div(strips, kBandStrips);
    const std::int64_t fewest = ceil_div<std::int64_t>(columns, kSpanOutputs / kSide) * bands;
    const std::int64_t spans = std::min(
        columns, ceil_div<std::int64_t>(round_up<std::int64_t>(fewest, threads_.count()), bands));
    const std::int64_t grain = ceil_div(kGrainSteps, steps_ * strips);
    threads_.parallel_for(bands * spans, grain, [&](std::int64_t task, int thread) {
      const auto band = static_cast<int>(task / spans);
      const std::int64_t span = task % spans;
      const int strip = strips * band / bands;
      const std::int64_t column = columns * span / spans;
      Arena arena = arenas_.of(thread);
      multiply_patch(slab,
                     {strip, strips * (band + 1) / bands - strip, column * kSide,
                      static_cast<int>(columns * (span + 1) / spans - column)},
                     take_sums(arena));
    });
  }

  // A block of one column's weights stays in L1 while the strips pass by, and their block in L2.
  void multiply_patch(const Slab& slab, const Patch& patch, float* all_sums) const {
    const amx::Session session;
    const std::int64_t panel = weights_.panel_bytes();
    const int weight_lines = ceil_div(amx::kLines, patch.strips);
    for (std::int64_t step = 0; step < steps_; step += kBlockSteps) {
      const int steps = block_steps(step);
      const bool last = step + steps == steps_;
      float* sums = all_sums;
      for (int column = 0; column < patch.columns; ++column) {
        const std::int64_t output = patch.first_output + std::int64_t{column} * kSide;
        const std::byte* next = column + 1 < patch.columns
                                    ? weights(output + kSide, step)
                                    : weights(patch.first_output, step + steps);
        Ahead near{next, weight_lines};
        Ahead far{next + panel, weight_lines};
        for (int strip = patch.first_strip; strip < patch.first_strip + patch.strips; ++strip) {
          const std::int64_t row = slab.first_row + std::int64_t{strip} * strip_rows_;
          const int rows = std::min(strip_rows_, slab.rows - strip * strip_rows_);
          step == 0 ? Square::clear() : Square::load(sums);
          const std::byte* left = staged(step, strip);
          const std::byte* right = weights(output, step);
          for (int i = 0; i < steps; ++i, left += 2 * amx::kTileBytes, right += amx::kTileBytes) {
            Square::add<true>(left, right, right + panel);
            near.fetch();
            far.fetch();
          }
          Square::store(sums);
          if (last) write(sums, row, rows, output);
          if (steps < steps_) sums += kSquareFloats;
        }
      }
    }
  }

  // Finishes the 32 outputs from `output` on, as far as they exist.
  void write(float* sums, std::int64_t first_row, int rows, std::int64_t output) const {
    const auto count = static_cast<int>(std::min<std::int64_t>(kSide, outputs_ - output));
    if (count <= 0) return;
    HWY_ALIGN float bias[kSide] = {};
    if (call_.bias.defined()) load_row(tensor_row(call_.bias, output), count, bias, kSide);
    const int parts = parts_;
    const std::int64_t stride = call_.output.strides()[0];
    Elements to = tensor_row(call_.output, first_row) + output;
    for (int row = 0; row < rows; ++row, sums += parts * kSide, to = to + stride) {
      Vec halves[2] = {zero(), zero()};
      for (int half = 0; half < 2; ++half) {
        for (int part = parts - 1; part >= 0; --part) {
          halves[half] = hn::Add(halves[half], load(sums + part * kSide + half * kLanes));
        }
        halves[half] = hn::Add(halves[half], load(bias + half * kLanes));
      }
      if (to.dtype == DType::kBF16 && count == kSide) {
        store_line(halves[0], halves[1], to.data);
        continue;
      }
      store(halves[0], sums);
      store(halves[1], sums + kLanes);
      store_row(sums, count, to);
    }
  }

  const Threads& threads_;
  const LinearCall& call_;
  const PackedWeights& weights_;
  std::int64_t first_output_;
  std::int64_t outputs_;
  std::int64_t steps_;  // of 32 inputs
  int parts_;
  int strip_rows_;
  int strips_;  // in a slab
  int lines_;   // in a strip
  std::byte* staged_;
  ThreadArenas arenas_;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
