from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"
Written: TypeAlias = Array  # an output, or a pool that is updated in place


@dataclass(kw_only=True, eq=False)
class Batch:
    """Which rows of a call belong to which sequence, and where each sequence keeps its state.

    Its tensors are int32 unless stated, and lie on the device of the call's other tensors.

    Attributes:
        offsets: [sequences + 1]; sequence i owns rows offsets[i] to offsets[i + 1] - 1.
        slots: [sequences], each one's index into the pools of KDA and GDN; negative for padding.
            With speculation, [sequences, 1 + drafts].
        has_state: [sequences] bool; where false, the sequence starts from zero.
        accepted: [sequences]; the tokens kept from the previous call. It turns speculation on.
        speculative: [sequences] bool; by default all are, if `accepted` or `parents` is given.
        max_length: no sequence is longer. It only chooses kernels: give 1 for a decode step.
        live_tokens: rows from this one on are padding.
        slot_zero_is_padding: for engines that reserve slot 0.
        context_lengths: [sequences]; the cached and new tokens, for paged caches.
        kv_pages, conv_pages: [sequences, columns]; position p is in column p // page_size.
        kv_token_slots, conv_token_slots: [tokens] int32 or int64; where to store each new token
            instead, as page * page_size + index in the page.
        max_context: no context is longer.
        parents: [tokens], in place of `accepted`; it needs a ring. Speculative sequences then
            bring drafts, each with the index of its parent among them, or -1. `commit` keeps some.
        checkpoint_lengths, checkpoint_slots: [sequences, checkpoints]; a sequence also saves its
            state after that many of the call's tokens in that slot. A negative slot saves nothing.
    """

    offsets: Array
    slots: Array | None = None
    has_state: Array | None = None
    accepted: Array | None = None
    speculative: Array | None = None
    max_length: int | None = None
    live_tokens: int | None = None
    slot_zero_is_padding: bool = False
    context_lengths: Array | None = None
    kv_pages: Array | None = None
    kv_token_slots: Array | None = None
    conv_pages: Array | None = None
    conv_token_slots: Array | None = None
    max_context: int | None = None
    parents: Array | None = None
    checkpoint_lengths: Array | None = None
    checkpoint_slots: Array | None = None
