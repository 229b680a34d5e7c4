// A thread's part of a state, in registers. A ring's replay and a run of tokens pass over the state
// many times, and shared memory would not keep up.
#pragma once

#include "cuda/recurrent/tile_layout.cuh"

namespace attnkit::cuda {

/// kWide says that the pool is fp32.
template <int kSquares, bool kKeysLast, bool kWide>
class RegisterTile : public TileLayout<kSquares, kKeysLast> {
 public:
  __device__ RegisterTile(const PoolBytes& pool, unsigned head, int first_value = 0)
      : TileLayout<kSquares, kKeysLast>(pool, head, first_value, kWide ? 4 : 2) {}

  /// Starts to load the tile, or zeros if `fresh`.
  __device__ void fetch(int slot, bool fresh) {
    const auto pool = lines_now(slot);
    if (fresh) {
      for_lines([&](int square, int line) { squares_[square].set_line(line, {}); });
    } else if (kWide) {
      for_lines([&](int square, int line) {
        squares_[square].set_line(line, __ldcs(pool.template at<float4>(square, line)));
      });
    } else {
      for_lines([&](int square, int line) {
        const float2 pairs = __ldcs(pool.template at<float2>(square, line));
        squares_[square].set_line(line, {pairs.x, pairs.y, 0, 0});
      });
    }
  }

  /// Takes up what was fetched.
  __device__ void resume() {
    if (kWide) return;
    for_lines([&](int square, int line) {
      const float4 x = squares_[square].line(line);
      squares_[square].set_line(
          line, widen_line({__float_as_uint(x.x), __float_as_uint(x.y)}, this->dtype()));
    });
  }

  __device__ void save(int slot) const {
    const auto pool = lines_now(slot);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      pool.template store<kWide, /*kEvictsFirst=*/true>(squares_[square], square);
    }
  }

  /// Applies a row of the ring. `decay_stride` is as in RingEntry.
  __device__ void replay(const float* entry, int decay_stride) {
    const Quad u = quad(entry, this->first_value());
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const int key = this->first_key(square);
      squares_[square].decay(quad(entry + 2 * kTunedHeadDim, key * decay_stride));
      squares_[square].add_product(u, quad(entry + kTunedHeadDim, key));
    }
  }

  /// As StateTile::step, but it returns the terms that `output` takes. `u` receives this thread's
  /// part of the update.
  __device__ Quad update(const Token& token, Quad& u) {
    Quad recalled;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      squares_[square].decay(quad(token.decay, this->first_key(square)));
      squares_[square].multiply_add(quad(token.k, this->first_key(square)), recalled);
    }
    u = this->write_of(token, recalled);
    Quad terms;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      squares_[square].add_product(u, quad(token.k, this->first_key(square)));
      squares_[square].multiply_add(quad(token.q, this->first_key(square)), terms);
    }
    return terms;
  }

 private:
  // The compiler would work out every line's address ahead of the token loop, and spill them.
  __device__ auto lines_now(int slot) const {
    auto pool = this->lines(slot);
    asm volatile("" : "+l"(pool.first), "+r"(pool.stride));
    return pool;
  }

  template <class Body>
  static __device__ void for_lines(const Body& body) {
#pragma unroll
    for (int i = 0; i < kSquares * kSide; ++i) {
      body(i % kSquares, i / kSquares);
    }
  }

  StateSquare<kKeysLast> squares_[kSquares];
};

}  // namespace attnkit::cuda
