// The calls of a sweep. Thousands of them share a few pools of data, and none is checked.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "attnkit/context.hpp"
#include "cli/bench/cases.hpp"
#include "core/backend.hpp"

namespace attnkit::cli {

/// Valid until the next is made. The context's workspace suffices for it.
struct SweepCall {
  Work work;
  std::int64_t copies = 1;
  int period = 1;
  std::function<void(std::int64_t copy)> launch;
  std::optional<BenchCase> core;  // none for a projection
};

class SweepCalls {
 public:
  SweepCalls(Context& context, std::int64_t rotation_bytes);

  /// The case's scope must be the core.
  SweepCall core(const BenchCase& c);
  SweepCall projection(std::int64_t tokens, std::int64_t inputs, std::int64_t outputs);

 private:
  /// Repeats a pattern on the device, as far as any view has needed. Without one it holds zeros.
  class Pool {
   public:
    Pool(Context& context, DType dtype, std::function<Buffer()> pattern = nullptr);
    Tensor view(const Dims& shape);

   private:
    Context& context_;
    DType dtype_;
    std::function<Buffer()> make_pattern_;
    Buffer pattern_;
    Buffer memory_;
  };

  Pool noise(DType dtype, float deviation, unsigned seed) const;
  std::int64_t copies_for(std::int64_t bytes_read, std::int64_t bytes_held) const;
  SweepCall delta_rule(const BenchCase& c);
  SweepCall paged_attention(const BenchCase& c);
  SweepCall select(const BenchCase& c);
  SweepCall sparse_attention(const BenchCase& c);

  Context& context_;
  std::int64_t rotation_bytes_;
  Pool q_, k_, v_, small_, beta_, cache_, state_, dt_bias_, zeros_, output_;
  Pool index_q_, index_cache_, scaled_cache_, lists_;
  std::vector<std::unique_ptr<PackedMatrix>> weights_;  // copies of the latest projection's
};

}  // namespace attnkit::cli
