#include "cli/bench/sparse_data.hpp"

#include <cstring>
#include <numeric>
#include <random>

#include "cli/bench/data.hpp"
#include "core/elements.hpp"
#include "core/sparse_calls.hpp"

namespace attnkit::cli {
namespace {

constexpr int kTableBits = 12;
constexpr std::int64_t kTableSize = 1 << kTableBits;
constexpr int kDrawsPerWord = 4;

}  // namespace

// Marsaglia's xorshift, several times as fast as the standard's engines.
std::uint64_t SparseData::next() {
  state_ ^= state_ << 13;
  state_ ^= state_ >> 7;
  state_ ^= state_ << 17;
  return state_;
}

std::vector<std::uint8_t> SparseData::normal_table(DType dtype, float deviation) {
  std::mt19937_64 engine(next());
  std::normal_distribution<float> normal(0, deviation);
  std::vector<std::uint8_t> table(kTableSize * size_of(dtype));
  for (std::int64_t i = 0; i < kTableSize; i += 2) {
    // In opposite pairs, so that the mean is exactly zero.
    const float value = normal(engine);
    store_element(table.data(), dtype, i, value);
    store_element(table.data(), dtype, i + 1, -value);
  }
  return table;
}

template <class Element>
void SparseData::draw(void* to, std::int64_t count, const std::vector<std::uint8_t>& table) {
  const std::uint8_t* entries = table.data();
  std::uint64_t word = 0;
  for (std::int64_t i = 0; i < count; ++i, word >>= kTableBits) {
    if (i % kDrawsPerWord == 0) word = next();
    std::memcpy(static_cast<Element*>(to) + i, entries + word % kTableSize * sizeof(Element),
                sizeof(Element));
  }
}

// Scales differ, so that a kernel which takes the wrong one shows an error.
void SparseData::draw_quantised(void* values, std::int64_t count, void* scale) {
  const bool fine = next() % 4 != 0;
  draw<std::uint8_t>(values, count, fine ? fine_ : coarse_);
  store_element(scale, DType::kF32, 0, fine ? 1.0 / 128 : 1.0 / 64);
}

Buffer SparseData::normal(DType dtype, const Dims& shape, float deviation) {
  Buffer buffer = allocate_on_host(dtype, shape);
  const Tensor& tensor = buffer.tensor();
  const std::vector<std::uint8_t> table = normal_table(dtype, deviation);
  if (size_of(dtype) == 1) {
    draw<std::uint8_t>(tensor.data(), tensor.numel(), table);
  } else if (size_of(dtype) == 2) {
    draw<std::uint16_t>(tensor.data(), tensor.numel(), table);
  } else {
    draw<std::uint32_t>(tensor.data(), tensor.numel(), table);
  }
  return buffer;
}

Buffer SparseData::index_cache(std::int64_t pages, std::int64_t dim) {
  Buffer cache = allocate_on_host(DType::kU8, {pages, kPageSize, dim + 4});
  const IndexPool pool{cache.tensor().data(), cache.tensor().stride(0), static_cast<int>(dim),
                       kPageSize};
  for (int page = 0; page < pages; ++page) {
    for (int token = 0; token < kPageSize; ++token) {
      draw_quantised(pool.key({page, token}), dim, pool.scale({page, token}));
    }
  }
  return cache;
}

Buffer SparseData::block_scaled_cache(std::int64_t pages) {
  using Row = BlockScaledRow;
  Buffer cache = allocate_on_host(DType::kU8, {pages, kPageSize, Row::kBytes});
  const std::vector<std::uint8_t> rotary = normal_table(DType::kBF16, 1);
  auto* row = static_cast<std::uint8_t*>(cache.tensor().data());
  for (std::int64_t token = 0; token < pages * kPageSize; ++token, row += Row::kBytes) {
    for (std::size_t block = 0; block < Row::kLatent / Row::kBlock; ++block) {
      draw_quantised(row + block * Row::kBlock, Row::kBlock,
                     row + Row::kScalesAt + block * sizeof(float));
    }
    draw<std::uint16_t>(row + Row::kRotaryAt, Row::kRotary, rotary);
  }
  return cache;
}

// A shuffle that goes on from one list to the next.
void SparseData::draw_list(std::span<std::int32_t> list, std::int64_t context) {
  if (std::ssize(positions_) != context) {
    positions_.resize(context);
    std::iota(positions_.begin(), positions_.end(), 0);
    drawn_ = 0;
  }
  for (std::int32_t& entry : list) {
    const std::size_t pick = (next() >> 32) * (positions_.size() - drawn_) >> 32;
    std::swap(positions_[drawn_], positions_[drawn_ + pick]);
    entry = positions_[drawn_];
    if (++drawn_ == positions_.size()) drawn_ = 0;
  }
}

}  // namespace attnkit::cli
