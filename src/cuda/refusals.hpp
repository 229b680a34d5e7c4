// The tests that kernel choices share. A refusal is a reason, or null if there is none.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/calls.hpp"
#include "core/step.hpp"

namespace attnkit::cuda {

/// Logs the verdict on one kernel of a list, and says whether it takes the call.
inline bool accepts(KernelLog& log, const char* kernel, const char* refusal) {
  log.declined(kernel, refusal);
  return refusal == nullptr;
}

/// The elements in 16 bytes.
inline int vector_length(DType dtype) { return 16 / static_cast<int>(size_of(dtype)); }

/// Whether the data, and every step from it, is aligned to vectors of `length` elements.
inline bool aligned(const void* data, DType dtype, std::initializer_list<std::int64_t> steps,
                    int length) {
  return std::ranges::all_of(steps, [&](std::int64_t step) { return step % length == 0; }) &&
         reinterpret_cast<std::uintptr_t>(data) % (length * size_of(dtype)) == 0;
}

inline const char* vectors_decline(std::initializer_list<Rows> tensors, int dim) {
  for (const Rows& rows : tensors) {
    if (!aligned(rows.data, rows.dtype,
                 {rows.token_stride, rows.group_stride, rows.head_stride, dim},
                 vector_length(rows.dtype))) {
      return "rows are not made of aligned 16-byte vectors";
    }
  }
  return nullptr;
}

}  // namespace attnkit::cuda
