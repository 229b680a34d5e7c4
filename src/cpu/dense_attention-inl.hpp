// The dense path of sparse MLA on the attention loop. The rotary part of each logit, whose keys all
// heads share, enters as the loop's bias. A task takes a tile of rows through one head.
#if defined(ATTNKIT_CPU_DENSE_ATTENTION_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DENSE_ATTENTION_INL
#undef ATTNKIT_CPU_DENSE_ATTENTION_INL
#else
#define ATTNKIT_CPU_DENSE_ATTENTION_INL
#endif

#include "core/sparse_calls.hpp"
#include "core/sparse_rules.hpp"
#include "cpu/attention_loop-inl.hpp"
#include "cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// It is all three of the loop's policies.
class DenseTask {
 public:
  DenseTask(Arena& arena, const DenseAttentionCall& call, TileShape shape)
      : call_(call),
        in_pairs_(shape.target >= Target::kAvx512Bf16 && call.rotary % 2 == 0 &&
                  call.q_rotary.dtype == DType::kBF16 && dtype() == DType::kBF16),
        loop_(arena, shape),
        softmax_(arena, shape.rows(), shape.value_dim),
        q_rotary_(arena, shape.rows(), round_up(call.rotary, kLanes)),
        key_rotary_(skewed_matrix(arena, round_up(call.rotary, kLanes), kBlockKeys)) {}

  void run(int first, int end, int head) {
    for (int row = first; row < end; row += tile_.tokens) {
      place_ = place_of(call_.sequences, row);
      tile_ = {row, 1, head, /*group=*/1, /*whole=*/false};
      if (place_.live()) {
        tile_.tokens = std::min(end, call_.sequences.boundary(place_.sequence + 1)) - row;
        attend();
      } else {
        store_row(kZeroRow.data(), call_.value_dim, tile_.in(call_.output, 0));
      }
    }
  }

  DType dtype() const { return call_.keys.dtype; }

  template <class Body>
  void for_each(KeyRange positions, const Body& body) const {
    for (int position = positions.begin; position < positions.end; ++position) {
      body(position, address(call_.keys, position, tile_.kv_head),
           address(call_.values, position, tile_.kv_head));
    }
  }

  KeyRange visible(int token) const { return {0, place_.visible() + token}; }

  void add(const KeyBlock& block, const Matrix& logits) const {
    const int columns = round_up(block.columns.end, kLanes);
    std::array<const void*, kBlockKeys> rows;
    for (int i = 0; i < columns; ++i) {
      rows[i] =
          i < block.columns.end ? address(call_.key_rotary, block.origin + i, 0) : kZeroRow.data();
    }
    const int depth = in_pairs_ ? call_.rotary / 2 : call_.rotary;
    transpose_rows({rows.data(), columns, 0, depth, in_pairs_ ? DType::kF32 : dtype()},
                   key_rotary_);
    const int first = std::max(0, block.origin - place_.position);
    multiply_either(in_pairs_, {corner(logits, first, 0), corner(q_rotary_, first, 0), key_rotary_,
                                tile_.tokens - first, depth, columns, /*adds=*/true,
                                /*ahead=*/nullptr, call_.scale});
  }

 private:
  const void* address(const Rows& rows, int position, int head) const {
    return row_of(rows, place_.sequence * call_.sequences.capacity + position, head).data;
  }

  void stage_rotary_query(int row) {
    const Elements given = tile_.in(call_.q_rotary, row);
    if (in_pairs_) {
      std::memcpy(q_rotary_[row], given.data, call_.rotary * sizeof(Bf16));
      return;
    }
    load_row(given, call_.rotary, q_rotary_[row], 0);
    for (int i = 0; i < call_.rotary; ++i) q_rotary_[row][i] *= call_.scale;
  }

  void attend() {
    loop_.set_queries(tile_, call_.q, call_.scale);
    for (int row = 0; row < tile_.tokens; ++row) stage_rotary_query(row);
    softmax_.clear(tile_.tokens);
    loop_.attend(visible(tile_.tokens - 1), *this, *this, *this, softmax_);
    for (int row = 0; row < tile_.tokens; ++row) {
      softmax_.finish(row, 1);
      store_row(softmax_.value_sums()[row], call_.value_dim, tile_.in(call_.output, row));
    }
  }

  const DenseAttentionCall& call_;
  bool in_pairs_;  // an entry of the rotary operands is two bf16 values, moved bit for bit
  AttentionLoop loop_;
  RunningSoftmax softmax_;
  Matrix q_rotary_;
  Matrix key_rotary_;  // [channel][key]
  QueryTile tile_{};
  RowPlace place_;  // of the tile's first row
};

inline void run_dense_attention(const Machine& machine, Step& step,
                                const DenseAttentionCall& call) {
  const Arena::Scope scope(step.arena);
  const Threads& threads = machine.threads;
  const int rows = call.sequences.rows;
  const TileShape shape{machine.target, std::min(kMaxTileRows, rows), 1, call.dim, call.value_dim};
  const ThreadArenas arenas(step.arena, threads,
                            [&](Arena& piece) { DenseTask(piece, call, shape); });
  if (step.planning) return;
  const int tiles = ceil_div(rows, shape.tokens);
  threads.parallel_for(std::int64_t{tiles} * call.heads, 1, [&](std::int64_t task, int thread) {
    const int first = (tiles - 1 - static_cast<int>(task % tiles)) * shape.tokens;  // longest first
    Arena arena = arenas.of(thread);
    DenseTask(arena, call, shape)
        .run(first, std::min(first + shape.tokens, rows), static_cast<int>(task / tiles));
  });
}

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
