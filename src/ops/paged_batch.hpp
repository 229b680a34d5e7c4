// Checks the part of a Batch that paged layers read.
#pragma once

#include <cstdint>

#include "attnkit/batch.hpp"
#include "core/attention_calls.hpp"
#include "ops/checker.hpp"

namespace attnkit::ops {

constexpr std::int64_t kMaxContext = 1 << 30;

/// What errors call the tensors of a PageTable.
struct TableNames {
  const char* pages;
  const char* token_slots;
};

constexpr TableNames kKvTable{"batch.kv_pages.pages", "batch.kv_pages.token_slots"};
constexpr TableNames kConvTable{"batch.conv_pages.pages", "batch.conv_pages.token_slots"};

/// All but the bounds on the context, which need the KV page table.
PagedSequences check_paged_sequences(const Checker& check, const Batch& batch, std::int64_t rows);
/// `pool` is one of the checked pools that the table addresses.
PageMap check_page_table(const Checker& check, const TableNames& names, const PageTable& table,
                         const PagedSequences& sequences, const Tensor& pool);
void set_context_bounds(const Checker& check, const Batch& batch, const PageMap& kv_pages,
                        PagedSequences& sequences);

/// For a batch on the CPU: the lengths, and every table entry that the call will use.
void check_batch_contents(const Checker& check, const InklingPrepareCall& call);
void check_batch_contents(const Checker& check, const PagedAttentionCall& call);
/// Only where the new tokens go in the KV pools.
void check_stores(const Checker& check, const PageMap& kv_pages, const PagedSequences& sequences);
/// The pages of every live sequence's whole context.
void check_reads(const Checker& check, const PageMap& kv_pages, const PagedSequences& sequences);
/// Only the lengths, which must also keep to a bound that errors call `limit`.
void check_contexts(const Checker& check, const PagedSequences& sequences, const char* limit,
                    std::int64_t most);

}  // namespace attnkit::ops
