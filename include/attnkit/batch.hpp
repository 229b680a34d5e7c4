#pragma once

#include <cstdint>
#include <optional>

#include "attnkit/tensor.hpp"

namespace attnkit {

/// Where the tokens of each sequence lie in a paged pool. Pages outside the pool are never touched.
struct PageTable {
  /// [sequences, columns] int32, any row stride: position p lies in the page in column
  /// p / page_size, at p % page_size. A new token whose page is negative is not stored.
  Tensor pages;
  /// Optional [tokens] int32 or int64: where to store each new token instead, as
  /// page * page_size + index in the page. A negative slot stores nothing.
  Tensor token_slots;
};

/// Says which rows of a call belong to which sequence, and where each sequence keeps its state.
/// Prefills, decodes and speculative steps mix freely. The tensors live on the context's device.
///
/// Rows of a padding sequence, and rows that belong to no sequence, may hold anything: their
/// output is zero and they touch no state. An empty sequence keeps its state. Contents on the CPU
/// are checked; on a GPU, a sequence with an impossible slot, length or count is padding.
struct Batch {
  /// [sequences + 1] int32, rising from 0: sequence i owns rows [offsets[i], offsets[i + 1]).
  Tensor offsets;
  /// [sequences] int32, any stride: each sequence's index into the pools; negative for padding.
  /// With speculation, [sequences, 1 + drafts]; a plain sequence uses column 0.
  Tensor slots;
  /// Optional [sequences] bool. Where false the sequence starts from zero, whatever its slot
  /// holds. Without it every sequence continues.
  Tensor has_state;
  /// Optional [sequences] int32; turns speculation on. The number of tokens of the previous call
  /// that were kept (0 reads as 1). A speculative sequence resumes from column accepted - 1 and
  /// stores the state after its token j in column j.
  Tensor accepted;
  /// Optional [sequences] bool: which sequences are speculative. Without it, all are if `accepted`
  /// or `parents` is given.
  Tensor speculative;

  /// No sequence is longer than this. It only chooses kernels: set it to 1 for a decode step.
  std::optional<std::int64_t> max_length;
  /// Rows from this one on are padding, whatever `offsets` says.
  std::optional<std::int64_t> live_tokens;
  /// For engines that reserve slot 0 for padding.
  bool slot_zero_is_padding = false;

  // Paged layers read these in place of `slots`, `has_state`, `accepted` and `speculative`. To
  // drop rejected draft tokens, give a shorter context in the next call.

  /// [sequences] int32: cached plus new tokens. A sequence with 0 or less is padding.
  Tensor context_lengths;
  /// Optional [sequences] int32, for RoPE: the true position of each context's first token, where a
  /// windowed layer's table and lengths leave out the pages behind the window.
  Tensor first_positions;
  PageTable kv_pages;
  /// A negative token slot here marks a padding row, which is stored in neither pool.
  PageTable conv_pages;
  /// No context is longer than this. It only chooses kernels and launch sizes.
  std::optional<std::int64_t> max_context;

  // For KDA and GDN.

  /// Optional [tokens] int32, in place of `accepted`; it needs a ring. The tokens of speculative
  /// sequences are then drafts, which count only once they are committed. Each gives its parent's
  /// index within the sequence, below its own, or -1 to follow what the slot holds. A chain is
  /// -1, 0, 1, ...
  Tensor parents;
  /// Optional, both [sequences, checkpoints] int32 and contiguous: a plain sequence also saves its
  /// state after this many of the call's tokens in this slot. A count below 1 or a negative slot
  /// saves nothing.
  Tensor checkpoint_lengths;
  Tensor checkpoint_slots;
};

}  // namespace attnkit
