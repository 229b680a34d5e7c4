#include "runtime/page_ledger.hpp"

#include <algorithm>

namespace attnkit {

void PageLedger::cover(std::int64_t sequence, std::int64_t first, std::int64_t end) {
  if (first >= end) return;
  std::vector<HeldPage>& row = rows_[sequence];
  std::int64_t column = std::max(first / page_size_, row.empty() ? 0 : row.back().column + 1);
  for (; column <= (end - 1) / page_size_; ++column) {
    if (freed_.empty()) freed_.push_back(never_used_++);
    row.push_back({column, freed_.back()});
    freed_.pop_back();
  }
}

void PageLedger::release_before(std::int64_t sequence, std::int64_t position) {
  std::vector<HeldPage>& row = rows_[sequence];
  const auto kept = std::ranges::lower_bound(row, position / page_size_, {}, &HeldPage::column);
  // Last page first, so that they are handed out again in order.
  for (auto held = kept; held != row.begin();) freed_.push_back((--held)->page);
  row.erase(row.begin(), kept);
}

void PageLedger::release_all(std::int64_t sequence) { release_before(sequence, INT64_MAX); }

std::int32_t PageLedger::page_of(std::int64_t sequence, std::int64_t position) const {
  return std::ranges::lower_bound(rows_[sequence], position / page_size_, {}, &HeldPage::column)
      ->page;
}

void PageLedger::write_row(std::int64_t sequence, std::int64_t first_column,
                           std::span<std::int32_t> table_row) const {
  for (const HeldPage& held : rows_[sequence]) table_row[held.column - first_column] = held.page;
}

}  // namespace attnkit
