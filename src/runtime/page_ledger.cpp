#include "runtime/page_ledger.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace attnkit {

std::int64_t PageLedger::rank_of(std::int64_t row, std::int64_t column) const {
  return std::ranges::lower_bound(rows_[row], column, {}, &HeldPage::column) - rows_[row].begin();
}

std::int32_t PageLedger::take() {
  require(free_pages() > 0, "the pool is full: the call needs more than its ", pages_, " pages of ",
          page_size_, " tokens; release a sequence, or make a larger pool");
  if (freed_.empty()) {
    freed_.push_back(static_cast<std::int32_t>(holders_.size()));
    holders_.push_back(0);
  }
  const std::int32_t page = freed_.back();
  freed_.pop_back();
  holders_[page] = 1;
  return page;
}

void PageLedger::drop(std::int64_t row, std::int64_t first, std::int64_t end) {
  std::vector<HeldPage>& held = rows_[row];
  // Last page first, so that they are handed out again in order.
  for (std::int64_t rank = end - 1; rank >= first; --rank) {
    if (--holders_[held[rank].page] == 0) freed_.push_back(held[rank].page);
  }
  held.erase(held.begin() + first, held.begin() + end);
}

void PageLedger::resize(std::int64_t rows) {
  for (std::int64_t row = rows; row < std::ssize(rows_); ++row) keep(row, 0, 0);
  rows_.resize(rows);
}

void PageLedger::share(std::int64_t row, std::int64_t other) {
  if (row == other) return;
  keep(row, 0, 0);
  rows_[row] = rows_[other];
  for (const HeldPage& held : rows_[row]) ++holders_[held.page];
}

PageLedger::Copy PageLedger::unshare(std::int64_t row, std::int64_t position) {
  if (!holds(row, position, position + 1)) return {};
  std::int32_t& page = rows_[row][rank_of(row, position / page_size_)].page;
  if (holders_[page] == 1) return {};
  const Copy copy{page, take()};
  --holders_[page];
  page = copy.to;
  return copy;
}

void PageLedger::cover(std::int64_t row, std::int64_t first, std::int64_t end) {
  if (first >= end) return;
  std::vector<HeldPage>& held = rows_[row];
  std::int64_t column = std::max(first / page_size_, held.empty() ? 0 : held.back().column + 1);
  for (; column <= (end - 1) / page_size_; ++column) held.push_back({column, take()});
}

void PageLedger::keep(std::int64_t row, std::int64_t first, std::int64_t end) {
  drop(row, end <= 0 ? 0 : rank_of(row, (end - 1) / page_size_ + 1), std::ssize(rows_[row]));
  drop(row, 0, rank_of(row, first / page_size_));
}

bool PageLedger::holds(std::int64_t row, std::int64_t first, std::int64_t end) const {
  if (first >= end) return true;
  const std::int64_t first_column = first / page_size_;
  const std::int64_t end_column = (end - 1) / page_size_ + 1;
  return rank_of(row, end_column) - rank_of(row, first_column) == end_column - first_column;
}

std::int32_t PageLedger::page_of(std::int64_t row, std::int64_t position) const {
  return rows_[row][rank_of(row, position / page_size_)].page;
}

void PageLedger::write_row(std::int64_t row, std::int64_t first_column,
                           std::span<std::int32_t> table_row) const {
  for (const HeldPage& held : rows_[row]) table_row[held.column - first_column] = held.page;
}

}  // namespace attnkit
