// What a StaticManager holds: its memory, laid out once, and the position.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "attnkit/static_manager.hpp"
#include "runtime/static_cache.hpp"
#include "runtime/static_mask.hpp"

namespace attnkit {

struct detail::ManagerState {
  ManagerState(const StaticModel& model, const StaticOptions& options);

  /// The shortest step that has this many rows.
  StaticStep& step_for(std::int64_t rows);
  /// Points a step at the caches, wherever they have moved.
  void refresh(StaticStep& step) const;
  /// Refuses `tokens` more tokens, whose last step would start after `before_last_step` of them.
  void check_fit(std::int64_t tokens, std::int64_t before_last_step) const;
  /// Refuses what would change the state under a prefill or decode that is running.
  void check_idle() const;

  /// Sets every step for position 0.
  void rewind();
  const StaticStep& prepare(const StepRows& rows);
  void commit(std::int64_t first_row, std::int64_t rows);

  StaticModel model;
  StaticOptions options;
  std::vector<double> frequencies;
  MaskWriter mask_writer;
  std::vector<MaskKind> mask_kinds;
  std::vector<std::size_t> first_layers;  // of each kind of mask
  /// A step is exact if it starts after at most this many tokens.
  std::int64_t exact_until = INT64_MAX - 1;

  std::vector<std::shared_ptr<void>> memory;
  std::vector<StaticCache> caches;  // the keys and then the values of each layer
  std::vector<StaticStep> steps;    // shortest first

  std::int64_t position = 0;
  const StaticStep* prepared = nullptr;
  std::int64_t prepared_rows = 0;
  bool running = false;

 private:
  void* allocate(std::int64_t bytes);
  Tensor allocate(DType dtype, const Dims& shape);
  void add_layer(std::size_t number);
  void add_step(std::int64_t length);
  void write_rope_rows(const StaticLayerIo& io, const StepRows& rows) const;
};

}  // namespace attnkit
