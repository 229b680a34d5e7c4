#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attnkit {

/// Which pages of one pool each sequence holds. Column c of a sequence is the page of its
/// positions from c * page_size on. The caller has made the pool large enough.
class PageLedger {
 public:
  PageLedger() = default;
  PageLedger(std::int64_t sequences, std::int64_t page_size)
      : page_size_(page_size), rows_(sequences) {}

  /// Gives pages to positions [first, end) that have none. They come after all that it holds.
  void cover(std::int64_t sequence, std::int64_t first, std::int64_t end);
  /// Frees the pages that lie wholly before `position`.
  void release_before(std::int64_t sequence, std::int64_t position);
  void release_all(std::int64_t sequence);

  /// The sequence must hold the position.
  std::int32_t page_of(std::int64_t sequence, std::int64_t position) const;
  /// Writes each page that it holds to table_row[column - first_column], and leaves the rest.
  void write_row(std::int64_t sequence, std::int64_t first_column,
                 std::span<std::int32_t> table_row) const;

 private:
  struct HeldPage {
    std::int64_t column;
    std::int32_t page;
  };

  std::int64_t page_size_ = 1;
  std::vector<std::vector<HeldPage>> rows_;  // each in order of columns
  std::vector<std::int32_t> freed_;
  std::int32_t never_used_ = 0;  // the first such page
};

}  // namespace attnkit
