// What the reference operations share: access to rows, two activations, and threads.
#pragma once

#include <cmath>
#include <cstdint>
#include <exception>
#include <vector>

#include "core/calls.hpp"
#include "core/elements.hpp"

namespace attnkit::reference {

using Vector = std::vector<double>;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

inline double sum_of_squares(const Vector& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

inline Vector load_head(const Rows& rows, std::int64_t token, int head, int dim) {
  const std::int64_t first = rows.offset(token, head);
  Vector values(dim);
  for (int i = 0; i < dim; ++i) values[i] = load_element(rows.data, rows.dtype, first + i);
  return values;
}

inline void store_head(const Rows& rows, std::int64_t token, int head, const Vector& values) {
  std::int64_t index = rows.offset(token, head);
  for (const double value : values) store_element(rows.data, rows.dtype, index++, value);
}

/// Live sequences then overwrite their own rows, which leaves all padding zero.
inline void clear_rows(const Rows& rows, int tokens, int heads, int dim) {
  const Vector zeros(dim);
  for (int token = 0; token < tokens; ++token) {
    for (int head = 0; head < heads; ++head) store_head(rows, token, head, zeros);
  }
}

/// Runs `task(index)` for every index below `count`, on any thread.
template <class Task>
void for_each_task(std::int64_t count, const Task& task) {
  std::exception_ptr failure;  // one that left the parallel region would end the process
#pragma omp parallel for schedule(guided) if (count > 1)
  for (std::int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical(attnkit_reference_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace attnkit::reference
