#include "attention/paging.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <numeric>

#include "core/elements.hpp"
#include "core/sequences.hpp"

namespace attnkit::test {
namespace {

constexpr int kBankStarts = 1 << 15;
constexpr int kLongestRun = 2048;
constexpr std::array<std::int32_t, 4> kWildEntries = {-1, 0, INT_MAX, -77};

std::int32_t* integers(const Tensor& tensor) { return static_cast<std::int32_t*>(tensor.data()); }

std::vector<int> shuffled_pages(int count) {
  std::vector<int> pages(count);
  std::iota(pages.begin(), pages.end(), 1);
  Random random(count);
  for (int i = count - 1; i > 0; --i) {
    std::swap(pages[i], pages[static_cast<int>(random.uniform(0, i + 1))]);
  }
  return pages;
}

// [pages, heads, page_size, 2 * dim].
Tensor stage_joined_pool(Staging& staging, const std::string& name, const PoolShape& shape,
                         int pages) {
  const int both = 2 * shape.dim;
  const int heads = shape.heads;
  const int size = shape.page_size;
  switch (shape.layout) {
    case PoolLayout::kHeadMajor:
      return staging.allocate(name, shape.dtype, {pages, heads, size, both});
    case PoolLayout::kWideRows:
      return staging.allocate(name, shape.dtype, {pages, heads + 1, size, both + 64})
          .slice(1, 0, heads)
          .slice(3, 0, both);
    case PoolLayout::kUnaligned:
      return staging.allocate(name, shape.dtype, {pages, size, heads, both + 1}, 1)
          .slice(3, 0, both)
          .transpose(1, 2);
    default:
      return staging.allocate(name, shape.dtype, {pages, size, heads, both}).transpose(1, 2);
  }
}

}  // namespace

int BatchShape::rows() const {
  int rows = spare_rows;
  for (const Tokens& tokens : sequences) rows += tokens.length;
  return rows;
}

int BatchShape::longest_context() const {
  int longest = capacity;
  for (const Tokens& tokens : sequences) longest = std::max(longest, tokens.past + tokens.length);
  return longest;
}

std::vector<LiveRow> live_rows(const BatchShape& shape) {
  std::vector<LiveRow> rows;
  int row = 0;
  int index = 0;
  for (const Tokens& tokens : shape.sequences) {
    for (int i = 0; i < tokens.length; ++i, ++row) {
      if (tokens.live()) rows.push_back({row, index, tokens.past + i});
    }
    ++index;
  }
  rows.resize(rows.size() - shape.cut_rows);
  return rows;
}

Batch stage_batch(Staging& staging, const BatchShape& shape) {
  const auto count = static_cast<int>(shape.sequences.size());
  Batch batch{.offsets = staging.allocate("offsets", DType::kI32, {count + 1}),
              .context_lengths = staging.allocate("context_lengths", DType::kI32, {count})};
  std::int32_t* offsets = integers(batch.offsets);
  offsets[0] = 0;
  int longest = 0;
  for (int i = 0; i < count; ++i) {
    const Tokens& tokens = shape.sequences[i];
    offsets[i + 1] = offsets[i] + tokens.length;
    std::int32_t& context = integers(batch.context_lengths)[i];
    context = tokens.past + tokens.length;
    if (tokens.flaw == Flaw::kPadding) context = 0;
    if (tokens.flaw == Flaw::kTooLong) context = INT_MAX;
    longest = std::max(longest, tokens.length);
  }
  if (shape.cut_rows > 0) batch.live_tokens = offsets[count] - shape.cut_rows;
  if (shape.hints != Hints::kNone) {
    const bool exact = shape.hints == Hints::kExact;
    batch.max_length = exact ? longest : 1;
    batch.max_context = exact ? shape.longest_context() : 1;
  }
  return batch;
}

Pages::Pages(Staging& staging, const std::string& name, const BatchShape& batch,
             const PoolShape& shape, const std::function<int(const Tokens&)>& first_needed) {
  const auto count = static_cast<int>(batch.sequences.size());
  const int columns = ceil_div(batch.longest_context(), shape.page_size) + 1;
  table = staging.allocate(name + " table", DType::kI32, {count, columns + 2}).slice(1, 0, columns);
  std::vector<std::int32_t*> needed;
  for (int i = 0; i < count; ++i) {
    const Tokens& tokens = batch.sequences[i];
    const int first = std::max(first_needed(tokens), 0) / shape.page_size;
    const int end = tokens.live() ? ceil_div(tokens.past + tokens.length, shape.page_size) : 0;
    std::int32_t* row = integers(table.select(0, i));
    for (int column = 0; column < columns; ++column) {
      row[column] = kWildEntries[(i + column) % kWildEntries.size()];
      if (column < first || column >= end) continue;
      row[column] = INT_MAX - column;
      if (tokens.flaw != Flaw::kPageOutside) needed.push_back(row + column);
    }
  }
  const int usable = batch.capacity > 0 ? count * columns : static_cast<int>(needed.size()) + 1;
  const std::vector<int> order = shuffled_pages(usable);
  for (std::size_t i = 0; i < needed.size(); ++i) *needed[i] = order[i];

  if (shape.layout == PoolLayout::kSeparate) {
    const Dims sizes{usable + 1, shape.page_size, shape.heads, shape.dim};
    keys = staging.allocate(name + " keys", shape.dtype, sizes).transpose(1, 2);
    values = staging.allocate(name + " values", shape.dtype, sizes).transpose(1, 2);
  } else {
    const Tensor joined = stage_joined_pool(staging, name + " pool", shape, usable + 1);
    keys = joined.slice(3, 0, shape.dim);
    values = joined.slice(3, shape.dim, shape.dim);
  }
}

std::int32_t& Pages::entry(int sequence, int position) const {
  return integers(table)[sequence * table.stride(0) + position / keys.size(2)];
}

std::int64_t Pages::slot(int sequence, int position) const {
  return entry(sequence, position) * keys.size(2) + position % keys.size(2);
}

Tensor Pages::token(const Tensor& pool, int sequence, int position) const {
  return pool.select(0, entry(sequence, position)).select(1, position % keys.size(2));
}

Filler::Filler(Random& random, DType dtype, double deviation)
    : random_(random), bank_((kBankStarts + kLongestRun) * size_of(dtype)) {
  for (int i = 0; i < kBankStarts + kLongestRun; ++i) {
    store_element(bank_.data(), dtype, i, deviation * random.normal());
  }
}

void Filler::fill(const Tensor& view) {
  if (view.rank() > 2) {
    for (int i = 0; i < view.size(0); ++i) fill(view.select(0, i));
    return;
  }
  const std::size_t element = size_of(view.dtype());
  for (int i = 0; i < view.size(0); ++i) {
    for (std::int64_t first = 0; first < view.size(1); first += kLongestRun) {
      const auto start = static_cast<std::size_t>(random_.uniform(0, kBankStarts));
      const std::int64_t length = std::min<std::int64_t>(kLongestRun, view.size(1) - first);
      std::memcpy(static_cast<std::byte*>(view.data()) + (i * view.stride(0) + first) * element,
                  bank_.data() + start * element, length * element);
    }
  }
}

std::vector<Tensor> stage_activations(Staging& staging, const std::string& name, DType dtype,
                                      int rows, const std::vector<Dims>& parts, PoolLayout layout) {
  std::vector<Tensor> views;
  if (layout == PoolLayout::kSeparate) {
    for (const Dims& part : parts) {
      views.push_back(staging.allocate(name, dtype, {rows, part[0], part[1]}));
    }
    return views;
  }
  const int odd = layout == PoolLayout::kUnaligned ? 1 : 0;
  std::int64_t width = 0;
  for (const Dims& part : parts) width += part[0] * part[1];
  const Tensor joined = staging.allocate(name, dtype, {rows, width + odd}, odd);
  std::int64_t begin = 0;
  for (const Dims& part : parts) {
    views.push_back(joined.slice(1, begin, part[0] * part[1]).unflatten(1, part));
    begin += part[0] * part[1];
  }
  return views;
}

}  // namespace attnkit::test
