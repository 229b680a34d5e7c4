#include "ops/paged_batch.hpp"

#include <algorithm>
#include <climits>
#include <vector>

namespace attnkit::ops {
namespace {

// Calls visit(index, sequence) for each live sequence, once its lengths are known to be sound.
template <class Visit>
void for_live_sequences(const Checker& check, const PagedSequences& sequences, const Visit& visit) {
  check.offsets(sequences.offsets, sequences.count, sequences.rows);
  for (int index = 0; index < sequences.count; ++index) {
    const PagedSequence sequence = sequences.at(index);
    const int context = sequences.context_lengths[index];
    if (sequence.length == 0 || context <= 0) continue;
    check.that(!sequence.padding, "batch.context_lengths[", index, "] must be from the ",
               sequences.offsets[index + 1] - sequence.begin, " new tokens to the ",
               sequences.capacity, " positions of ", kKvTable.pages, ", got ", context);
    visit(index, sequence);
  }
}

// The pages of positions [first, end) lie in the pool, or are negative if that is allowed.
void check_pages(const Checker& check, const TableNames& names, const PageMap& map, int index,
                 int first, int end, bool may_be_negative) {
  if (first >= end) return;
  const int last_column = (end - 1) / map.page_size;
  check.that(last_column < map.columns, names.pages, " needs ", last_column + 1,
             " columns for sequence ", index, ", got ", map.columns);
  for (int column = first / map.page_size; column <= last_column; ++column) {
    const int page = map.table[index * map.row_stride + column];
    check.that(page < map.pool_pages && (page >= 0 || may_be_negative), names.pages, "[", index,
               ", ", column, "] is ", page, ", but the pool has ", map.pool_pages, " pages");
  }
}

int slot_number(const PageMap& map, PageSlot slot) {
  return slot.page * map.page_size + slot.token;
}

// Every new token is stored inside the pool and in a slot of its own, or nowhere. Returns those
// slots in order, valid until the next call.
template <class Destination>
const std::vector<int>& check_writes(const Checker& check, const TableNames& names,
                                     const PageMap& map, const PagedSequences& sequences,
                                     const Destination& destination) {
  // Kept between calls, so that a step does not allocate.
  thread_local std::vector<int> written;
  written.clear();
  written.reserve(sequences.rows);
  const int pool_slots = map.pool_pages * map.page_size;
  for_live_sequences(check, sequences, [&](int index, const PagedSequence& sequence) {
    if (!map.has_token_slots) {
      check_pages(check, names, map, index, sequence.past, sequence.context(), true);
    }
    for (int i = 0; i < sequence.length; ++i) {
      const int row = sequence.begin + i;
      if (map.has_token_slots) {
        check.that(map.token_slot(row) < pool_slots, names.token_slots, "[", row, "] is ",
                   map.token_slot(row), ", but the pool has ", pool_slots, " slots");
      }
      const PageSlot slot = destination(index, row, sequence.past + i);
      if (slot.valid()) written.push_back(slot_number(map, slot));
    }
  });
  std::sort(written.begin(), written.end());
  const auto repeated = std::adjacent_find(written.begin(), written.end());
  if (repeated != written.end()) {
    check.that(false, map.has_token_slots ? names.token_slots : names.pages,
               " stores two tokens in page ", *repeated / map.page_size, " at ",
               *repeated % map.page_size);
  }
  return written;
}

}  // namespace

PagedSequences check_paged_sequences(const Checker& check, const Batch& batch, std::int64_t rows) {
  const Sequences ragged = check.ragged_rows(batch, rows);
  const void* lengths = check.list("batch.context_lengths", batch.context_lengths,
                                   {"sequences", ragged.count}, DType::kI32);
  return {.offsets = ragged.offsets,
          .context_lengths = static_cast<const std::int32_t*>(lengths),
          .count = ragged.count,
          .rows = ragged.rows,
          .live_rows = ragged.live_rows,
          .max_length = ragged.max_length};
}

PageMap check_page_table(const Checker& check, const TableNames& names, const PageTable& table,
                         const PagedSequences& sequences, const Tensor& pool) {
  PageMap map;
  map.page_size = check.count("page_size", pool.size(2), 1, kMaxContext);
  map.pool_pages = check.count("the number of pages", pool.size(0), 0, INT_MAX / map.page_size);
  check.shape(names.pages, table.pages, {{"sequences", sequences.count}, {"columns"}});
  check.dtype(names.pages, table.pages, DType::kI32);
  check.last_axis_contiguous(names.pages, table.pages);
  map.table = static_cast<const std::int32_t*>(check.contents(table.pages));
  map.row_stride = table.pages.stride(0);
  map.columns = check.count("the width of a page table", table.pages.size(1), 0, kMaxContext);
  map.has_token_slots = table.token_slots.defined();
  if (map.has_token_slots) {
    map.wide_token_slots = table.token_slots.dtype() != DType::kI32;
    map.token_slots = check.list(names.token_slots, table.token_slots, {"tokens", sequences.rows},
                                 map.wide_token_slots ? DType::kI64 : DType::kI32);
  }
  return map;
}

void set_context_bounds(const Checker& check, const Batch& batch, const PageMap& kv_pages,
                        PagedSequences& sequences) {
  const std::int64_t capacity =
      std::min(std::int64_t{kv_pages.columns} * kv_pages.page_size, kMaxContext);
  const std::int64_t max_context = batch.max_context.value_or(capacity);
  check.that(max_context >= 0, "batch.max_context must not be negative, got ", max_context);
  sequences.capacity = static_cast<int>(capacity);
  sequences.max_context = static_cast<int>(std::min(max_context, capacity));
}

void check_batch_contents(const Checker& check, const InklingPrepareCall& call) {
  check_writes(check, kKvTable, call.cache.pages, call.sequences,
               [&](int index, int row, int at) { return call.cache_slot(index, row, at); });
  const PageMap& map = call.conv_pages;
  const std::vector<int>& written =
      check_writes(check, kConvTable, map, call.sequences,
                   [&](int index, int row, int at) { return call.history_slot(index, row, at); });
  for_live_sequences(check, call.sequences, [&](int index, const PagedSequence& sequence) {
    if (map.has_token_slots && map.token_slot(sequence.begin) < 0) return;
    const int first = std::max(sequence.past - (call.width - 1), 0);
    check_pages(check, kConvTable, map, index, first, sequence.past, false);
    for (int position = first; position < sequence.past; ++position) {
      const int slot = slot_number(map, map.locate(index, position));
      check.that(!std::binary_search(written.begin(), written.end(), slot),
                 "batch.conv_pages stores a new token over position ", position, " of sequence ",
                 index, ", which the convolution still needs");
    }
  });
}

void check_batch_contents(const Checker& check, const PagedAttentionCall& call) {
  for_live_sequences(check, call.sequences, [&](int index, const PagedSequence& sequence) {
    check_pages(check, kKvTable, call.cache.pages, index, call.first_key(sequence.past),
                sequence.context(), false);
  });
}

void check_stores(const Checker& check, const PageMap& kv_pages, const PagedSequences& sequences) {
  check_writes(check, kKvTable, kv_pages, sequences,
               [&](int index, int row, int at) { return kv_pages.destination(index, row, at); });
}

void check_reads(const Checker& check, const PageMap& kv_pages, const PagedSequences& sequences) {
  for_live_sequences(check, sequences, [&](int index, const PagedSequence& sequence) {
    check_pages(check, kKvTable, kv_pages, index, 0, sequence.context(), false);
  });
}

void check_contexts(const Checker& check, const PagedSequences& sequences, const char* limit,
                    std::int64_t most) {
  for_live_sequences(check, sequences, [&](int index, const PagedSequence& sequence) {
    check.that(sequence.context() <= most, "batch.context_lengths[", index, "] is ",
               sequences.context_lengths[index], ", but ", limit, " is ", most);
  });
}

}  // namespace attnkit::ops
