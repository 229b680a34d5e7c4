// One head's state as padded fp32 in a thread's workspace, and its moves to and from the pool.
#if defined(ATTNKIT_CPU_DELTA_STATE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_DELTA_STATE_INL
#undef ATTNKIT_CPU_DELTA_STATE_INL
#else
#define ATTNKIT_CPU_DELTA_STATE_INL
#endif

#include "cpu/delta_inputs-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

/// Transposes a square of kLanes rows.
HWY_INLINE void transpose_square(const float* from, std::int64_t from_stride, float* to,
                                 std::int64_t to_stride) {
  Vec rows[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  transpose(rows);
  for (int i = 0; i < kLanes; ++i) store(rows[i], to + i * to_stride);
}

/// One head of one slot, as rows along the pool's contiguous axis.
struct PoolState {
  Elements data;
  bool keys_last;
  std::int64_t stride;
  int rows;
  int columns;

  PoolState(const DeltaRuleCall& call, int slot, int head)
      : data(Elements{call.state.data, call.state.dtype} + call.state.offset(slot, head, 0, 0)),
        keys_last(call.state.key_stride == 1),
        stride(keys_last ? call.state.value_stride : call.state.key_stride),
        rows(keys_last ? call.value_dim : call.key_dim),
        columns(keys_last ? call.key_dim : call.value_dim) {}

  Elements row(int index) const { return data + index * stride; }

  void prefetch_rows(int count) const {
    for (int index = 0; index < std::min(count, rows); ++index) prefetch_row(row(index), columns);
  }
};

class WorkingState {
 public:
  WorkingState(Arena& arena, HeadShape shape)
      : shape_(shape),
        band_(arena, kLanes, shape.keys),
        memory_(arena.take_array<float>(static_cast<std::size_t>(shape.keys + kSkew) *
                                        (shape.values + kSkew))) {}

  const Matrix& matrix() const { return matrix_; }
  bool keys_last() const { return keys_last_; }

  void copy(const WorkingState& other) {
    keys_last_ = other.keys_last_;
    matrix_.data = memory_;
    matrix_.stride = other.matrix_.stride;
    std::copy(other.matrix_[0], other.matrix_[keys_last_ ? shape_.values : shape_.keys], memory_);
  }

  /// Starts from `pool`, or from zero if `fresh`. Keys may only be last here if they are there.
  void start(const PoolState& pool, bool fresh, bool keys_last) {
    keys_last_ = keys_last;
    const int rows = keys_last ? shape_.values : shape_.keys;
    const int columns = keys_last ? shape_.keys : shape_.values;
    matrix_.data = memory_;
    matrix_.stride = columns + kSkew;
    if (fresh) {
      std::fill(matrix_[0], matrix_[rows], 0.0F);
    } else if (pool.keys_last == keys_last) {
      for (int row = 0; row < rows; ++row) load_padded(pool, row, matrix_[row], columns);
    } else {
      load_transposed(pool);
    }
  }

  void save(const PoolState& pool) const {
    if (pool.keys_last != keys_last_) {
      save_transposed(pool);
      return;
    }
    for (int row = 0; row < pool.rows; ++row) store_row(matrix_[row], pool.columns, pool.row(row));
  }

 private:
  // A cache line between rows spreads a strip over all of L1's sets.
  static constexpr int kSkew = kCacheLineBytes / sizeof(float);

  static void load_padded(const PoolState& pool, int row, float* to, int padded) {
    if (row < pool.rows) {
      load_row(pool.row(row), pool.columns, to, padded);
    } else {
      std::fill_n(to, padded, 0.0F);
    }
  }

  void load_transposed(const PoolState& pool) const {
    for (int value = 0; value < shape_.values; value += kLanes) {
      for (int i = 0; i < kLanes; ++i) load_padded(pool, value + i, band_[i], shape_.keys);
      for (int key = 0; key < shape_.keys; key += kLanes) {
        transpose_square(band_[0] + key, band_.stride, matrix_[key] + value, matrix_.stride);
      }
    }
  }

  void save_transposed(const PoolState& pool) const {
    for (int value = 0; value < pool.rows; value += kLanes) {
      for (int key = 0; key < shape_.keys; key += kLanes) {
        transpose_square(matrix_[key] + value, matrix_.stride, band_[0] + key, band_.stride);
      }
      for (int i = 0; i < std::min(kLanes, pool.rows - value); ++i) {
        store_row(band_[i], pool.columns, pool.row(value + i));
      }
    }
  }

  HeadShape shape_;
  Matrix band_;  // rows of the pool on their way through a transpose
  float* memory_;
  Matrix matrix_;
  bool keys_last_ = false;
};

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
