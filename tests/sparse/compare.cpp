#include "sparse/compare.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {
namespace {

constexpr int kDetailedRows = 4;

// Rising numbers as in "3-7 12".
std::string as_runs(const std::vector<int>& numbers) {
  std::string text;
  for (std::size_t first = 0; first < numbers.size();) {
    if (text.size() > 80) return text + " ...";
    std::size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += concat(" ", numbers[first]) + (last > first ? concat("-", numbers[last]) : "");
    first = last + 1;
  }
  return text;
}

// Which groups of 8 channels are off, and the worst channel.
std::string describe_channels(std::span<const double> actual, std::span<const double> expected,
                              double allowed) {
  std::vector<int> channels;
  const auto count = static_cast<int>(actual.size());
  int worst = 0;
  for (int i = 0; i < count; ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    if (!(error <= std::abs(actual[worst] - expected[worst]))) worst = i;
    if (error <= allowed || (!channels.empty() && channels.back() >= i)) continue;
    for (int j = i / 8 * 8; j < std::min(i / 8 * 8 + 8, count); ++j) channels.push_back(j);
  }
  return concat("channels", as_runs(channels), "; channel ", worst, " is ", actual[worst], ", not ",
                expected[worst]);
}

// FP8 codes as integers that rise with their values.
std::vector<int> code_ranks(const Tensor& codes) {
  std::vector<std::uint8_t> bytes(codes.numel());
  convert(Tensor(bytes.data(), codes.dtype(), codes.shape()), codes);
  std::vector<int> ranks(bytes.begin(), bytes.end());
  for (int& rank : ranks) {
    if ((rank & 0x7F) == 0x7F) rank = 0x1000;
    if ((rank & 0x80) != 0) rank = 0x80 - rank;
  }
  return ranks;
}

void expect_same_codes(Faults& faults, const Tensor& actual, const Tensor& expected) {
  const std::int64_t channels = actual.size(actual.rank() - 1);
  const std::vector<int> got = code_ranks(actual);
  const std::vector<int> wanted = code_ranks(expected);
  const std::int64_t row_size = std::ssize(got) / actual.size(0);
  std::int64_t neighbours = 0;
  std::int64_t written = 0;
  for (std::int64_t i = 0; i < std::ssize(got); ++i) {
    written += wanted[i] != 0x1000 ? 1 : 0;
    neighbours += got[i] != wanted[i] ? 1 : 0;
    if (std::abs(got[i] - wanted[i]) <= 1) continue;
    faults.add(static_cast<int>(i / row_size),
               concat("head or token ", i % row_size / channels, ", channel ", i % channels,
                      ": signed code ", got[i], ", not ", wanted[i]));
  }
  // Rounding to 16 bits on the way would change some percent.
  if (neighbours > 2 + written / 500) faults.add(0, concat(neighbours, " of ", written, " differ"));
}

}  // namespace

Faults::Faults(std::string name) : name_(std::move(name)) {}

Faults::~Faults() {
  if (rows_.empty()) return;
  ADD_FAILURE() << name_ << " is wrong in " << rows_.size() << " rows:" << as_runs(rows_)
                << details_;
}

void Faults::add(int row, const std::string& what) {
  if (!rows_.empty() && rows_.back() == row) return;
  rows_.push_back(row);
  if (rows_.size() <= kDetailedRows) details_ += concat("\n  row ", row, ": ", what);
}

void Faults::compare_heads(int row, const Tensor& actual, const Tensor& expected, double limit) {
  const Array got(actual);
  const Array wanted(expected);
  const std::int64_t channels = actual.size(actual.rank() - 1);
  const double row_size = root_mean_square(wanted.values());
  std::vector<int> heads;
  std::string first;
  for (int head = 0; head * channels < actual.numel(); ++head) {
    const std::span<const double> a = got.values().subspan(head * channels, channels);
    const std::span<const double> b = wanted.values().subspan(head * channels, channels);
    const double error = relative_error(a, b, std::isnan(row_size) ? 0 : row_size);
    if (error <= limit || same_values(a, b)) continue;
    heads.push_back(head);
    if (!first.empty()) continue;
    first = concat("; head ", head, " has error ", error, " in ",
                   describe_channels(a, b, 2 * limit * root_mean_square(b)));
  }
  if (!heads.empty()) add(row, "heads" + as_runs(heads) + first);
}

void Faults::compare_values(int row, const Tensor& actual, const Tensor& expected, double limit,
                            double knee) {
  const Array got(actual);
  const Array wanted(expected);
  const std::span<const double> a = got.values();
  const std::span<const double> b = wanted.values();
  std::vector<int> wrong;
  for (int i = 0; i < std::ssize(a); ++i) {
    const bool near =
        std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= limit * (1 + std::abs(b[i]) / knee);
    if (a[i] != b[i] && !near) wrong.push_back(i);
  }
  if (wrong.empty()) return;
  add(row,
      concat("entries", as_runs(wrong), "; the first is ", a[wrong[0]], ", not ", b[wrong[0]]));
}

void Faults::compare_lists(int row, std::span<const int> actual, std::span<const int> expected) {
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  if (got == actual.end()) return;
  std::vector<int> sorted(actual.begin(), actual.end());
  std::ranges::sort(sorted);
  std::vector<int> missing;
  for (const int entry : expected) {
    if (entry >= 0 && !std::ranges::binary_search(sorted, entry)) missing.push_back(entry);
  }
  add(row, concat("entry ", got - actual.begin(), " is ", *got, ", not ", *wanted, "; ",
                  missing.size(), " positions are missing:", as_runs(missing)));
}

void expect_close(const std::string& name, const Tensor& actual, const Tensor& expected,
                  double limit) {
  Faults faults(name);
  if (actual.dtype() == DType::kF8E4M3) {
    expect_same_codes(faults, actual, expected);
    return;
  }
  for (int row = 0; row < actual.size(0); ++row) {
    faults.compare_heads(row, actual.select(0, row), expected.select(0, row), limit);
  }
}

}  // namespace attnkit::test
