#pragma once

#include <cstdint>

#include "attnkit/static_manager.hpp"

namespace attnkit {

/// Where the rows of a step stand and which of them each sees.
class StepRows {
 public:
  /// A run of tokens. Padding continues the run.
  explicit StepRows(std::int64_t count) : count_(count) {}
  /// Padding stands at offset 0 and sees itself.
  explicit StepRows(const RowLinks& links) : count_(std::ssize(links.offsets)), links_(&links) {}

  /// Without the padding.
  std::int64_t count() const { return count_; }

  std::int64_t offset(std::int64_t row) const {
    if (links_ == nullptr) return row;
    return row < count_ ? links_->offsets[row] : 0;
  }

  bool sees(std::int64_t row, std::int64_t other) const {
    if (links_ == nullptr) return other <= row;
    return row < count_ && other < count_ ? links_->sees[row * count_ + other] != 0 : row == other;
  }

 private:
  std::int64_t count_;
  const RowLinks* links_ = nullptr;
};

/// Layers that agree in these share a mask.
struct MaskKind {
  std::int64_t slots = 0;
  std::int64_t window = INT64_MAX;

  friend bool operator==(const MaskKind&, const MaskKind&) = default;
};

class MaskWriter {
 public:
  /// It checks that the mask's type holds both values.
  explicit MaskWriter(const StaticOptions& options);

  /// Fills a contiguous [length, slots + length] for a step after `position` tokens.
  void write(const Tensor& mask, MaskKind kind, std::int64_t position, const StepRows& rows) const;

 private:
  template <class Element>
  void write_as(const Tensor& mask, MaskKind kind, std::int64_t position,
                const StepRows& rows) const;

  CacheStyle style_;
  std::uint64_t visible_;  // the element's bits
  std::uint64_t hidden_;
};

}  // namespace attnkit
