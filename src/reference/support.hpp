// What the reference operations share: access to rows, two activations, and threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <exception>
#include <vector>

#include "core/attention_calls.hpp"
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

inline double dot(const double* a, const double* b, std::int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline double dot(const Vector& a, const Vector& b) {
  return dot(a.data(), b.data(), std::ssize(a));
}

inline Vector joined(const Vector& first, const Vector& second) {
  Vector both(first.size() + second.size());
  std::ranges::copy(second, std::ranges::copy(first, both.begin()).out);
  return both;
}

/// Turns logits into probabilities, and returns their log-sum-exp.
inline double softmax(Vector& logits) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (double& logit : logits) {
    logit = std::exp(logit - largest);
    sum += logit;
  }
  for (double& weight : logits) weight /= sum;
  return largest + std::log(sum);
}

inline double rounded_to(DType dtype, double value) {
  double storage = 0;
  store_element(&storage, dtype, 0, value);
  return load_element(&storage, dtype, 0);
}

inline Vector scaled(Vector values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

inline Vector load_values(const void* data, DType dtype, std::int64_t first, int count) {
  Vector values(count);
  for (int i = 0; i < count; ++i) values[i] = load_element(data, dtype, first + i);
  return values;
}

inline void store_values(void* data, DType dtype, std::int64_t first, const Vector& values) {
  for (const double value : values) store_element(data, dtype, first++, value);
}

inline Vector load_head(const Rows& rows, std::int64_t token, int head, int dim) {
  return load_values(rows.data, rows.dtype, rows.offset(token, head), dim);
}

inline void store_head(const Rows& rows, std::int64_t token, int head, const Vector& values) {
  store_values(rows.data, rows.dtype, rows.offset(token, head), values);
}

inline Vector load_slot(const PagedPool& pool, PageSlot slot, int head, int dim) {
  return load_values(pool.data, pool.dtype, pool.offset(slot, head), dim);
}

/// Stores nothing if the slot is not valid.
inline void store_slot(const PagedPool& pool, PageSlot slot, int head, const Vector& values) {
  if (slot.valid()) store_values(pool.data, pool.dtype, pool.offset(slot, head), values);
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
