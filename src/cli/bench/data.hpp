// Inputs for the cases, and the means to compare their outputs.
#pragma once

#include <cstdint>

#include "attnkit/batch.hpp"
#include "attnkit/context.hpp"
#include "cli/bench/cases.hpp"
#include "cli/feed.hpp"

namespace attnkit::cli {

constexpr double kFastDecay = 2.5;
constexpr double kSlowDecay = 0.001;
/// The bias that softplus turns into `decay`.
double bias_for_decay(double decay);

/// Repeats a tensor on the CPU through one on the context's device. Both are contiguous.
void fill_with_copies(Context& context, const Tensor& to, const Tensor& pattern);

/// A seeded run of values with mean zero, repeated to fill gigabytes at the speed of a copy. The
/// host can tell any entry without asking the device.
class Noise {
 public:
  Noise(DType dtype, const Dims& shape, float deviation, unsigned seed);

  const Buffer& period() const { return period_; }
  void fill(Context& context, const Tensor& tensor) const;
  Buffer upload(Context& context) const;
  /// For the shape [tokens, heads, ...]: some tokens of one head, in fp64 on the CPU.
  Buffer head(std::int64_t first_token, std::int64_t tokens, std::int64_t index) const;

 private:
  Tensor whole_;  // has no data
  Buffer period_;
};

/// A copy on the CPU.
Buffer fetch(Context& context, const Tensor& tensor, DType dtype = DType::kF64);

/// The relative L2 error between two contiguous tensors on the CPU.
double relative_error(const Tensor& actual, const Tensor& expected);
/// The larger of two errors, or NaN if either is.
double worse_error(double a, double b);

/// A case's batch on a device, once for each of `copies` sets of slots that share nothing. Slots
/// are numbered by copy, then sequence, then column. So are pages, but in no order within a
/// sequence.
class Batches {
 public:
  Batches(Context& context, const BenchCase& bench_case, std::int64_t copies);

  std::int64_t copies() const { return slots_.tensor().size(0); }
  std::int64_t slots() const { return slots_.tensor().numel(); }
  std::int64_t pages() const { return pages_.tensor().defined() ? pages_.tensor().numel() : 0; }
  CacheOptions cache_options() const;
  Batch at(std::int64_t copy) const;
  /// For a commit of every draft.
  const Tensor& kept() const { return kept_.tensor(); }

 private:
  Buffer offsets_;
  Buffer slots_;
  Buffer accepted_;
  Buffer parents_;
  Buffer kept_;
  Buffer context_lengths_;
  Buffer pages_;
  int max_length_;
  std::int64_t max_context_;
};

}  // namespace attnkit::cli
