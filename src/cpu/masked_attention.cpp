// Attention of a fixed-shape step. The mask is packed into bits once. A task then takes a tile of
// tokens through the blocks of one KV head that any of them sees, in the cache and in the step, so
// the time follows the tokens held and not the cache's size.
//
// A short step would give too few tasks, so its blocks are dealt into parts, which a second pass
// merges. The mask alone decides the parts.
#include "cpu/dispatch.hpp"
#include "cpu/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/masked_attention.cpp"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "cpu/mask_policies-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {
namespace {

// Steps of at most this many rows are cut, into parts of at least this many blocks, until a
// sequence has this many tasks.
constexpr int kMaxCutRows = 8;
constexpr int kMinPartBlocks = 8;
constexpr int kMaxCutTasks = 64;
// Tiles shrink until each thread has this many tasks. Each stages the whole cache, and they are
// nearly equal, so few suffice.
constexpr int kTasksPerThread = 2;

// A row has the blocks of the cache and then those of the step.
class PackedMask {
 public:
  PackedMask(Arena& arena, const MaskedAttentionCall& call)
      : call_(call),
        blocks_(first_block(call.fresh) + ceil_div(call.fresh.size, kBlockKeys)),
        words_(arena.take_array<KeyBits>(static_cast<std::size_t>(call.length) * blocks_)) {}

  int blocks() const { return blocks_; }
  static int first_block(const Segment& segment) {
    return ceil_div(segment.first_column, kBlockKeys);
  }
  KeyBits* row(std::int64_t index) const { return words_ + index * blocks_; }

  void pack(std::int64_t index) const {
    KeyBits* word = row(index);
    for (const Segment* segment : {&call_.cached, &call_.fresh}) {
      const Elements entries = row_of(call_.mask, index, 0) + segment->first_column;
      for (int first = 0; first < segment->size; first += kBlockKeys) {
        *word++ = visible_bits(entries + first, std::min(kBlockKeys, segment->size - first));
      }
    }
  }

  /// The keys of a block that any of these rows sees.
  KeyBits any(int first_row, int rows, int block) const {
    KeyBits bits = 0;
    for (int index = first_row; index < first_row + rows; ++index) bits |= row(index)[block];
    return bits;
  }

 private:
  const MaskedAttentionCall& call_;
  int blocks_;
  KeyBits* words_;
};

class TileTask {
 public:
  TileTask(Arena& arena, const MaskedAttentionCall& call, const PackedMask& mask, TileShape shape)
      : call_(call),
        mask_(mask),
        loop_(arena, shape),
        softmax_(arena, shape.rows(), shape.dim),
        wanted_(arena.take_array<KeyBits>(mask.blocks())),
        lowest_(arena.take_array<float>(shape.rows())),
        staging_(arena.take_array<float>(2 * kBlockKeys * shape.dim)) {}

  const RunningSoftmax& own_softmax() const { return softmax_; }

  /// `share` counts among the blocks that the tile sees.
  void attend(const QueryTile& tile, KeyRange share, const RunningSoftmax& softmax) {
    loop_.set_queries(tile, call_.q, call_.scale);
    if (call_.masked_softmax) {
      std::fill_n(wanted_, mask_.blocks(), ~KeyBits{0});
      std::fill_n(lowest_, tile.rows(), std::numeric_limits<float>::infinity());
      pass(tile, TileMask::Hidden::kMeasured, softmax);
      pass(tile, TileMask::Hidden::kLowered, softmax);
      return;
    }
    for (int block = 0, seen = 0; block < mask_.blocks(); ++block) {
      const KeyBits bits = mask_.any(tile.first_token % call_.length, tile.tokens, block);
      wanted_[block] = seen >= share.begin && seen < share.end ? bits : 0;
      seen += bits != 0 ? 1 : 0;
    }
    pass(tile, TileMask::Hidden::kSkipped, softmax);
  }

 private:
  void pass(const QueryTile& tile, TileMask::Hidden hidden, const RunningSoftmax& softmax) {
    softmax.clear(tile.rows());
    for (const Segment* segment : {&call_.cached, &call_.fresh}) {
      const int first_block = PackedMask::first_block(*segment);
      const KeyBits* wanted = wanted_ + first_block;
      const SegmentKeys keys{
          *segment, tile.first_token / call_.length, tile.kv_head, call_.dim, wanted, staging_};
      const int blocks = ceil_div(segment->size, kBlockKeys);
      for (int begin = 0, end = 0; begin < blocks; begin = ++end) {
        while (end < blocks && wanted[end] != 0) ++end;
        if (end == begin) continue;
        const KeyRange range = span_of(wanted, {begin, end}).within({0, segment->size});
        const TileMask visible(mask_.row(tile.first_token % call_.length) + first_block,
                               mask_.blocks(), tile, range, hidden, lowest_);
        loop_.attend(range, keys, visible, visible, softmax);
      }
    }
  }

  const MaskedAttentionCall& call_;
  const PackedMask& mask_;
  AttentionLoop loop_;
  RunningSoftmax softmax_;
  KeyBits* wanted_;
  float* lowest_;
  void* staging_;
};

class MaskedAttention {
 public:
  MaskedAttention(const Machine& machine, Arena& arena, const MaskedAttentionCall& call)
      : threads_(machine.threads),
        call_(call),
        group_(call.heads / call.kv_heads),
        shape_{machine.target, std::min(TileShape::max_tokens(group_), call.length), group_,
               call.dim},
        cut_rows_(std::min(kMaxCutRows, shape_.tokens)),
        max_parts_(std::max(1, kMaxCutTasks / call.kv_heads)),
        mask_(arena, call),
        partials_(arena, max_parts_ * cut_rows_ * call.heads, call.dim),
        arenas_(arena, threads_, [this](Arena& piece) { TileTask(piece, call_, mask_, shape_); }) {}

  void run() const {
    threads_.parallel_for(call_.length, kMaxCutRows,
                          [&](std::int64_t row, int /*thread*/) { mask_.pack(row); });
    int seen = 0;
    if (is_short() && !call_.masked_softmax) {
      for (int block = 0; block < mask_.blocks(); ++block) {
        seen += mask_.any(0, call_.length, block) != 0 ? 1 : 0;
      }
    }
    const int parts = std::min(seen / kMinPartBlocks, max_parts_);
    if (parts <= 1) {
      run_tiles();
      return;
    }
    for (int sequence = 0; sequence < call_.batch; ++sequence) run_parts(sequence, parts, seen);
  }

 private:
  bool is_short() const { return call_.length <= cut_rows_; }

  QueryTile tile_of(int sequence, int first_row, int rows, int kv_head) const {
    return {sequence * call_.length + first_row, std::min(rows, call_.length - first_row), kv_head,
            group_, /*whole=*/is_short()};
  }

  void run_tiles() const {
    const std::int64_t heads = std::int64_t{call_.batch} * call_.kv_heads;
    const std::int64_t even = heads * call_.length / (kTasksPerThread * threads_.count());
    const auto rows = static_cast<int>(std::clamp<std::int64_t>(even, cut_rows_, shape_.tokens));
    const int tiles = ceil_div(call_.length, rows);
    threads_.parallel_for(heads * tiles, 1, [&](std::int64_t task, int thread) {
      const auto head = static_cast<int>(task % heads);
      const auto index = static_cast<int>(tiles - 1 - task / heads);  // the longest first
      const QueryTile tile =
          tile_of(head / call_.kv_heads, index * rows, rows, head % call_.kv_heads);
      Arena arena = arenas_.of(thread);
      TileTask worker(arena, call_, mask_, shape_);
      worker.attend(tile, {0, mask_.blocks()}, worker.own_softmax());
      write_output(tile, worker.own_softmax());
    });
  }

  void run_parts(int sequence, int parts, std::int64_t seen) const {
    const auto partial = [&](int part, int kv_head) {
      return partials_.from_row((part * call_.kv_heads + kv_head) * call_.length * group_);
    };
    threads_.parallel_for(parts * call_.kv_heads, 1, [&](std::int64_t task, int thread) {
      const auto part = static_cast<int>(task % parts);
      const auto kv_head = static_cast<int>(task / parts);
      const KeyRange share{static_cast<int>(seen * part / parts),
                           static_cast<int>(seen * (part + 1) / parts)};
      Arena arena = arenas_.of(thread);
      TileTask(arena, call_, mask_, shape_)
          .attend(tile_of(sequence, 0, call_.length, kv_head), share, partial(part, kv_head));
    });
    threads_.parallel_for(call_.kv_heads, 1, [&](std::int64_t task, int /*thread*/) {
      const QueryTile tile = tile_of(sequence, 0, call_.length, static_cast<int>(task));
      const RunningSoftmax whole = partial(0, tile.kv_head);
      for (int part = 1; part < parts; ++part) {
        for (int row = 0; row < tile.rows(); ++row) whole.merge(row, partial(part, tile.kv_head));
      }
      write_output(tile, whole);
    });
  }

  void write_output(const QueryTile& tile, const RunningSoftmax& softmax) const {
    for (int row = 0; row < tile.rows(); ++row) {
      softmax.finish(row, 1);
      store_row(softmax.value_sums()[row], call_.dim, tile.in(call_.output, row));
    }
  }

  const Threads& threads_;
  const MaskedAttentionCall& call_;
  int group_;
  TileShape shape_;
  int cut_rows_;
  int max_parts_;
  PackedMask mask_;
  RunningSoftmax partials_;
  ThreadArenas arenas_;
};

void run_masked_attention(const Machine& machine, Step& step, const MaskedAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  const MaskedAttention attention(machine, step.arena, call);
  if (!step.planning) attention.run();
}

}  // namespace
}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnkit::cpu {

void masked_attention(const Machine& machine, Step& step, const MaskedAttentionCall& call) {
  step.log.ran("cpu_masked_attention");
  ATTNKIT_FOR_TARGET(machine.target, run_masked_attention)(machine, step, call);
}

}  // namespace attnkit::cpu
#endif
