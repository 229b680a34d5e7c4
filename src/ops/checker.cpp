#include "ops/checker.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <string>
#include <utility>
#include <vector>

#include "core/backend.hpp"
#include "core/drafts.hpp"
#include "core/elements.hpp"
#include "ops/draft_checks.hpp"

namespace attnkit::ops {
namespace {

// Leaves kernels room to round a row count up to a tile without overflowing.
constexpr std::int64_t kMaxRows = 1 << 30;
constexpr std::int64_t kMaxSequences = 1 << 20;
constexpr std::int64_t kMaxSlotColumns = 1024;

std::string describe(std::initializer_list<Axis> axes) {
  std::string text = "[";
  for (const Axis& axis : axes) {
    text += concat(text.size() > 1 ? ", " : "", axis.name);
    if (axis.size != Axis::kAny) text += concat("=", axis.size);
  }
  return text + "]";
}

bool matches(const Dims& shape, std::initializer_list<Axis> axes) {
  return std::equal(shape.begin(), shape.end(), axes.begin(), axes.end(),
                    [](std::int64_t size, const Axis& axis) {
                      return axis.size == Axis::kAny || axis.size == size;
                    });
}

void check_checkpoints(const Checker& check, const Batch& batch, Sequences& sequences) {
  if (!batch.checkpoint_lengths.defined() && !batch.checkpoint_slots.defined()) return;
  const auto table = [&](const char* name, const Tensor& tensor, Axis columns) {
    check.shape(name, tensor, {{"sequences", sequences.count}, columns});
    check.dtype(name, tensor, DType::kI32);
    check.that(tensor.is_contiguous(), name, " must be contiguous, got strides ", tensor.strides());
    return static_cast<const std::int32_t*>(check.contents(tensor));
  };
  sequences.checkpoint_lengths =
      table("batch.checkpoint_lengths", batch.checkpoint_lengths, {"checkpoints"});
  sequences.checkpoint_columns = check.count("the width of batch.checkpoint_lengths",
                                             batch.checkpoint_lengths.size(1), 0, kMaxSlotColumns);
  sequences.checkpoint_slots = table("batch.checkpoint_slots", batch.checkpoint_slots,
                                     {"checkpoints", sequences.checkpoint_columns});
}

}  // namespace

Checker::Checker(const Step& step, const char* operation)
    : operation_(operation),
      device_(step.backend.device()),
      has_data_(step.has_data),
      planning_(step.planning),
      backend_(step.backend),
      stream_(step.stream),
      copies_(step.host_copies) {}

const void* Checker::contents(const Tensor& tensor) const {
  if (copies_ == nullptr || tensor.numel() == 0) return tensor.data();
  std::int64_t extent = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    extent += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  std::vector<std::byte>& copy = copies_->emplace_back(extent * size_of(tensor.dtype()));
  backend_.copy_bytes(copy.data(), tensor.data(), copy.size(), stream_);
  return copy.data();
}

void Checker::shape(const char* name, const Tensor& tensor,
                    std::initializer_list<Axis> axes) const {
  if (!tensor.defined()) that(false, name, " is missing; expected ", describe(axes));
  if (!matches(tensor.shape(), axes)) {
    that(false, name, " must be ", describe(axes), ", got ", tensor.shape());
  }
  that(tensor.device() == memory_of(device_), name, " must be on ", memory_of(device_),
       ", but is on ", tensor.device());
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  const std::size_t bytes = size_of(tensor.dtype());
  that((address & (bytes - 1)) == 0, name, " must be aligned to its ", bytes,
       "-byte elements, got address ", tensor.data());
  that(address != 0 || !has_data_ || tensor.numel() == 0, name, " has a null data pointer");
}

void Checker::dtype(const char* name, const Tensor& tensor, DType expected) const {
  that(tensor.dtype() == expected, name, " must have type ", expected, ", got ", tensor.dtype());
}

void Checker::floating(const char* name, const Tensor& tensor) const {
  const bool usable = tensor.dtype() == DType::kF64 ? device_.kind == DeviceKind::kReference
                                                    : is_floating(tensor.dtype());
  that(usable, name, " must have type bf16, f16 or f32, got ", tensor.dtype());
}

void Checker::last_axis_contiguous(const char* name, const Tensor& tensor) const {
  const int last = tensor.rank() - 1;
  that(tensor.stride(last) == 1 || tensor.size(last) == 1 || tensor.numel() == 0, name,
       " must have stride 1 on its last axis, got strides ", tensor.strides());
}

void Checker::writable(const char* name, const Tensor& tensor) const {
  if (tensor.is_contiguous() || tensor.numel() == 0) return;
  std::array<std::pair<std::int64_t, std::int64_t>, Dims::kMaxRank> axes{};  // stride, size
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    axes[axis] = {tensor.stride(axis), tensor.size(axis)};
  }
  std::sort(axes.begin(), axes.end());
  std::int64_t extent = 1;
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    that(stride >= extent, name, " is written, so its elements must not overlap; got shape ",
         tensor.shape(), " with strides ", tensor.strides());
    extent += stride * (size - 1);
  }
}

int Checker::count(const char* name, std::int64_t size, std::int64_t least,
                   std::int64_t most) const {
  that(size >= least && size <= most, name, " must be from ", least, " to ", most, ", got ", size);
  return static_cast<int>(size);
}

const float* Checker::weights(const char* name, const Tensor& tensor,
                              std::initializer_list<Axis> axes) const {
  shape(name, tensor, axes);
  dtype(name, tensor, DType::kF32);
  that(tensor.is_contiguous(), name, " must be contiguous, got shape ", tensor.shape(),
       " with strides ", tensor.strides());
  return static_cast<const float*>(tensor.data());
}

const void* Checker::list(const char* name, const Tensor& tensor, Axis axis, DType type) const {
  shape(name, tensor, {axis});
  dtype(name, tensor, type);
  last_axis_contiguous(name, tensor);
  return contents(tensor);
}

void Checker::offsets(const std::int32_t* values, int sequences, int rows) const {
  that(values[0] == 0, "batch.offsets must start at 0, got ", values[0]);
  for (int i = 1; i <= sequences; ++i) {
    that(values[i] >= values[i - 1] && values[i] <= rows, "batch.offsets[", i, "] must be from ",
         values[i - 1], " to tokens=", rows, ", got ", values[i]);
  }
}

Sequences Checker::ragged_rows(const Batch& batch, std::int64_t rows) const {
  Sequences result;
  result.rows = count("the number of tokens", rows, 0, kMaxRows);
  result.live_rows = count("batch.live_tokens", batch.live_tokens.value_or(rows), 0, rows);
  const std::int64_t max_length = batch.max_length.value_or(rows);
  that(max_length >= 0, "batch.max_length must not be negative, got ", max_length);
  result.max_length = static_cast<int>(std::min<std::int64_t>(max_length, result.live_rows));

  result.offsets = static_cast<const std::int32_t*>(
      list("batch.offsets", batch.offsets, {"sequences + 1"}, DType::kI32));
  result.count = count("the length of batch.offsets", batch.offsets.size(0), 1, kMaxSequences) - 1;
  return result;
}

Sequences Checker::sequences(const Batch& batch, std::int64_t rows, std::int64_t pool_slots) const {
  Sequences result = ragged_rows(batch, rows);
  result.pool_slots = count("the number of slots", pool_slots, 0, INT_MAX);
  result.first_slot = batch.slot_zero_is_padding ? 1 : 0;
  const Axis per_sequence{"sequences", result.count};

  result.speculation = batch.accepted.defined();
  if (result.speculation || batch.slots.rank() == 2) {
    shape("batch.slots", batch.slots, {per_sequence, {"1 + drafts"}});
    result.slot_columns =
        count("the width of batch.slots", batch.slots.size(1), 1, kMaxSlotColumns);
    result.slot_column_stride = batch.slots.stride(1);
  } else {
    shape("batch.slots", batch.slots, {per_sequence});
  }
  dtype("batch.slots", batch.slots, DType::kI32);
  result.slots = static_cast<const std::int32_t*>(contents(batch.slots));
  result.slot_row_stride = batch.slots.stride(0);

  if (batch.has_state.defined()) {
    result.has_state = static_cast<const std::uint8_t*>(
        list("batch.has_state", batch.has_state, per_sequence, DType::kBool));
  }
  if (result.speculation) {
    result.accepted = static_cast<const std::int32_t*>(
        list("batch.accepted", batch.accepted, per_sequence, DType::kI32));
  }
  if (batch.parents.defined()) {
    that(!result.speculation, "give batch.accepted or batch.parents, not both");
    result.parents = static_cast<const std::int32_t*>(
        list("batch.parents", batch.parents, {"tokens", rows}, DType::kI32));
    result.speculation = result.drafts = true;
    result.max_drafts = kMaxDrafts;
  }
  check_checkpoints(*this, batch, result);
  if (batch.speculative.defined()) {
    that(result.speculation, "batch.speculative needs batch.accepted or batch.parents");
    result.speculative = static_cast<const std::uint8_t*>(
        list("batch.speculative", batch.speculative, per_sequence, DType::kBool));
  }
  if (reads_contents()) batch_contents(result);
  return result;
}

void Checker::batch_contents(const Sequences& sequences) const {
  offsets(sequences.offsets, sequences.count, sequences.rows);
  // Kept between calls, so that a step does not allocate.
  thread_local std::vector<int> used_slots;
  used_slots.clear();
  for (int i = 0; i < sequences.count; ++i) {
    const Sequence sequence = sequences.at(i);
    const std::int32_t* row = sequences.slots + i * sequences.slot_row_stride;
    if (row[0] < sequences.first_slot) continue;
    check_draft_contents(*this, sequences, i);
    if (sequence.length == 0) continue;
    for_each_save_point(sequences, i, sequence,
                        [](const SavePoint& point) { used_slots.push_back(point.slot); });
    const bool slot_per_token = sequence.speculative && !sequences.drafts;
    if (slot_per_token) {
      that(sequence.length <= sequences.slot_columns, "speculative sequence ", i, " has ",
           sequence.length, " tokens, but batch.slots has ", sequences.slot_columns, " columns");
      that(sequences.accepted[i] >= 0 && sequences.accepted[i] <= sequences.slot_columns,
           "batch.accepted[", i, "] must be from 0 to ", sequences.slot_columns, ", got ",
           sequences.accepted[i]);
    }
    const int written = slot_per_token ? sequence.length : 1;
    for (int column = 0; column < std::max(written, sequence.resume_row + 1); ++column) {
      if (column >= written && column != sequence.resume_row) continue;
      const int slot = row[column * sequences.slot_column_stride];
      that(slot < sequences.pool_slots, "batch.slots gives sequence ", i, " slot ", slot,
           ", but the pool has ", sequences.pool_slots, " slots");
      if (slot >= sequences.first_slot) used_slots.push_back(slot);
    }
    that(sequence.resume_slot >= 0, "sequence ", i, " resumes from column ", sequence.resume_row,
         " of batch.slots, which is padding");
  }
  std::sort(used_slots.begin(), used_slots.end());
  const auto repeated = std::adjacent_find(used_slots.begin(), used_slots.end());
  if (repeated == used_slots.end()) return;
  that(false, sequences.checkpoint_columns > 0 ? "with its checkpoints, " : "",
       "batch.slots uses slot ", *repeated, " twice");
}

}  // namespace attnkit::ops
