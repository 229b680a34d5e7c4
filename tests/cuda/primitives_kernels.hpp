// Small kernels that each use one group of PTX and tile primitives. Matrices are 64x64 and
// row-major, in device memory; values go in and out as fp32.
#pragma once

namespace attnkit::cuda::testing {

struct ProductArgs {
  const float* a;
  const float* b;
  float* product;     // 2 a b^T, formed by a fresh and an accumulating product
  float* transposed;  // the same, rounded and transposed through shared memory
  bool f16;           // else bf16
  bool transposed_a;  // use a^T for a
};

void multiply_with_warps(const ProductArgs& args);
void multiply_with_warpgroup(const ProductArgs& args);

/// Copies `rounds` x 1024 floats through shared memory, half by TMA and half by cp.async. Each
/// round's last four floats are zero-filled instead.
void copy_through_barrier(const float* from, float* to, int rounds);

/// Reverses 256 floats: two blocks each send their half to the other's shared memory.
void reverse_through_cluster(float* values);

}  // namespace attnkit::cuda::testing
