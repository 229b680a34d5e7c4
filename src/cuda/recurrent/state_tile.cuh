// A thread's part of a state that is updated in place. It lies in shared memory and passes through
// registers a square at a time, which leaves registers for a small batch's many early loads.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <type_traits>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/recurrent/tile_layout.cuh"

namespace attnkit::cuda {

/// kWide says that the pool is fp32.
template <int kSquares, bool kKeysLast, bool kWide>
class StateTile : public TileLayout<kSquares, kKeysLast> {
 public:
  using Line = std::conditional_t<kWide, float4, uint2>;  // one side of a square, as stored
  /// The dynamic shared memory that a block needs.
  static constexpr int kSharedBytes = kRecurrentThreads * kSquares * kSide * sizeof(float4);

  __device__ StateTile(const PoolBytes& pool, unsigned head, int first_value)
      : TileLayout<kSquares, kKeysLast>(pool, head, first_value, sizeof(Line) / kSide) {}

  /// Starts to bring the tile into L2.
  __device__ void prefetch(int slot) const {
    visit(slot, [](int /*square*/, int /*line*/, const Line* from) { ptx::prefetch_l2(from); });
  }

  /// Starts to copy the tile to shared memory.
  __device__ void fetch(int slot) const {
    visit(slot, [&](int square, int line, const Line* from) {
      __pipeline_memcpy_async(held(square, line), from, sizeof(Line));
    });
    __pipeline_commit();
  }

  /// Takes up what was fetched, or zeros if `fresh`.
  __device__ void resume(bool fresh) const {
    __pipeline_wait_prior(0);
    if (kWide && !fresh) return;
#pragma unroll 4
    for (int i = 0; i < kSquares * kSide; ++i) {
      float4* line = held(i / kSide, i % kSide);
      *line = widen_line(fresh ? uint2{} : *reinterpret_cast<const uint2*>(line), this->dtype());
    }
  }

  /// S <- S diag(decay), then S += beta (v - S k) k^T. It stores S in `slot` unless that is
  /// negative, goes on holding it if `keeps`, and returns an entry of o = S q.
  __device__ float step(const Token& token, int slot, bool keeps) const {
    Quad recalled;
#pragma unroll 2
    for (int square = 0; square < kSquares; ++square) {
      decayed(token, square).multiply_add(quad(token.k, this->first_key(square)), recalled);
    }
    const Quad write = this->write_of(token, recalled);

    Quad terms;
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
      Square s = decayed(token, square);
      s.add_product(write, quad(token.k, this->first_key(square)));
      if (slot >= 0) this->lines(slot).template store<kWide>(s, square);
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        if (keeps) *held(square, line) = s.line(line);
      }
      s.multiply_add(quad(token.q, this->first_key(square)), terms);
    }
    return this->output(token, terms);
  }

  /// Stores what is held.
  __device__ void save(int slot) const {
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
      this->lines(slot).template store<kWide>(take(square), square);
    }
  }

 private:
  using Square = StateSquare<kKeysLast>;

  // Each thread touches only its own lines.
  static __device__ float4* held(int square, int line) {
    extern __shared__ float4 held_lines[];
    return held_lines + (square * kSide + line) * kRecurrentThreads + threadIdx.x;
  }

  static __device__ Square take(int square) {
    Square s;
#pragma unroll
    for (int line = 0; line < kSide; ++line) s.set_line(line, *held(square, line));
    return s;
  }

  __device__ Square decayed(const Token& token, int square) const {
    Square s = take(square);
    s.decay(quad(token.decay, this->first_key(square)));
    return s;
  }

  // Calls `body(square, line, address)` for each of the thread's lines in the pool.
  template <class Body>
  __device__ void visit(int slot, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kSquares * kSide; ++i) {
      body(i % kSquares, i / kSquares,
           this->lines(slot).template at<Line>(i % kSquares, i / kSquares));
    }
  }
};

}  // namespace attnkit::cuda
