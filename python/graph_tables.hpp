#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "attnkit/sequence_pool.hpp"

namespace attnkit::python {

/// The batches that CUDA graphs of one pool read.
///
/// All graphs of a paged layer read one table, which `advance` writes. Without pages a table
/// depends only on the lengths: that of a decode step is there already, and the graph of any other
/// step writes its own first.
class GraphTables {
 public:
  using Lengths = std::vector<std::int64_t>;

  /// It allocates now, which a capture would forbid. The pool must outlive it.
  GraphTables(Context& context, SequencePool& pool, bool paged);

  /// As SequencePool::forward, but it counts no tokens.
  void capture(Context& context, const Lengths& lengths, const Tensor& input, const Tensor& output,
               const Selection& selection);
  /// Readies the pool for one replay.
  void advance(Context& context, const Lengths& lengths);

 private:
  SequencePool::Plan plan(const Lengths& lengths) const;

  SequencePool& pool_;
  bool paged_;
  Lengths decode_;
  Buffer shared_;
  Buffer own_;
  std::set<Lengths> captured_;
};

}  // namespace attnkit::python
