#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attnkit {

/// Which pages of one pool each row holds. Column c of a row is the page of its positions from
/// c * page_size on. Rows may share pages. Taking a page from a full pool throws.
class PageLedger {
 public:
  /// A page to copy before it is written; both are -1 if there is none.
  struct Copy {
    std::int32_t from = -1;
    std::int32_t to = -1;
  };

  PageLedger() = default;
  PageLedger(std::int64_t rows, std::int64_t page_size, std::int64_t pages)
      : page_size_(page_size), pages_(pages), rows_(rows) {}

  /// Adds empty rows, or frees the last ones.
  void resize(std::int64_t rows);
  /// Makes `row` hold the pages of `other` in place of its own.
  void share(std::int64_t row, std::int64_t other);
  /// If the row shares the page of `position`, gives it one of its own there.
  Copy unshare(std::int64_t row, std::int64_t position);
  /// Gives pages to positions [first, end) that have none. They come after all that it holds.
  void cover(std::int64_t row, std::int64_t first, std::int64_t end);
  /// Lets go of the pages that lie wholly before `first`, or wholly from `end` on.
  void keep(std::int64_t row, std::int64_t first, std::int64_t end);

  std::int64_t free_pages() const { return pages_ - std::ssize(holders_) + std::ssize(freed_); }
  bool holds(std::int64_t row, std::int64_t first, std::int64_t end) const;
  /// The row must hold the position.
  std::int32_t page_of(std::int64_t row, std::int64_t position) const;
  /// Writes each page that it holds to table_row[column - first_column], and leaves the rest.
  void write_row(std::int64_t row, std::int64_t first_column,
                 std::span<std::int32_t> table_row) const;

 private:
  struct HeldPage {
    std::int64_t column;
    std::int32_t page;
  };

  /// How many of the row's pages lie before `column`.
  std::int64_t rank_of(std::int64_t row, std::int64_t column) const;
  std::int32_t take();
  /// Lets go of the row's pages of these ranks.
  void drop(std::int64_t row, std::int64_t first, std::int64_t end);

  std::int64_t page_size_ = 1;
  std::int64_t pages_ = 0;
  std::vector<std::vector<HeldPage>> rows_;  // each in order of columns
  std::vector<std::int32_t> holders_;        // of each page that has ever been used
  std::vector<std::int32_t> freed_;
};

}  // namespace attnkit
