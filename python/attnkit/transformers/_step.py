"""Reads a forward pass's padding from its attention mask, once for all the layers that share it."""

import threading
import weakref
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnkit import ops
from attnkit.transformers._module import Declined
from attnkit.transformers._paged_cache import Columns
from attnkit.transformers._pool import upload
from attnkit.transformers._rows import Rows

_CUSTOM_MASK = Declined("the attention mask does more than hide padding and later tokens")


class Step(NamedTuple):
    rows: Rows
    after: Columns
    context_lengths: torch.Tensor
    max_length: int
    max_context: int

    def batch(self, kv_pages: torch.Tensor, conv_pages: torch.Tensor | None = None) -> ops.Batch:
        return ops.Batch(
            offsets=self.rows.offsets,
            max_length=self.max_length,
            context_lengths=self.context_lengths,
            kv_pages=kv_pages,
            conv_pages=conv_pages,
            max_context=self.max_context,
        )


class _Latest(NamedTuple):
    question: tuple[object, ...]
    layer_index: int
    answer: Step | Declined


class _Memory(threading.local):
    def __init__(self) -> None:
        self.by_window: dict[int | None, _Latest] = {}


_memory = _Memory()


def _identity(tensor: torch.Tensor | None) -> object:
    """Neither keeps the tensor alive nor compares its elements."""
    return None if tensor is None else (id(tensor), weakref.ref(tensor.untyped_storage()))


def read_step(
    block: torch.Tensor,
    mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    before: Columns,
    window: int | None,
    layer_index: int,
) -> Step | Declined:
    if mask is not None and (type(mask) is not torch.Tensor or mask.ndim != 4 or mask.shape[1] > 1):
        return _CUSTOM_MASK
    question = (_identity(mask), _identity(position_ids), block.shape[:2], block.device, before)
    latest = _memory.by_window.get(window)
    # A layer that is not further on belongs to another pass, in which the mask may have changed.
    if latest is not None and latest.layer_index < layer_index and latest.question == question:
        answer = latest.answer
    else:
        answer = _read(block, mask, position_ids, before, window)
    _memory.by_window[window] = _Latest(question, layer_index, answer)
    return answer


def _read(
    block: torch.Tensor,
    mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    before: Columns,
    window: int | None,
) -> Step | Declined:
    sequences, length = block.shape[:2]
    padding = before.padding if before.width else ((),) * sequences
    if len(padding) != sequences:
        raise ValueError(f"the cache holds {len(padding)} sequences, but the input {sequences}")
    width = before.width + length
    real = np.ones((sequences, length), bool)
    if mask is not None:
        real, plain, seen = _inspect(mask.expand(sequences, -1, length, -1)[:, 0])
        padding = tuple(
            earlier + tuple((before.width + np.flatnonzero(~row)).tolist())
            for earlier, row in zip(padding, real, strict=True)
        )
        first = 0 if window is None else max(0, width - window)
        expected = [width - first - len(each) + bisect_left(each, first) for each in padding]
        if not plain or seen != expected:
            return _CUSTOM_MASK
    if position_ids is not None and length > 1 and not _counts_up(position_ids, real):
        return Declined("position_ids do not count up by one")
    after = Columns(width, padding)
    rows = Rows.of(block, None if real.all() else torch.from_numpy(real))
    return Step(rows, after, upload(after.lengths, block.device), length, max(after.lengths))


def _inspect(mask: torch.Tensor) -> tuple[NDArray[np.bool_], bool, list[int]]:
    """Which new tokens are real, whether their neighbours agree, and the keys of the last row.

    A mask is [batch, new tokens, keys]. Reading all of it would take as long as attention.
    """
    length = mask.shape[1]
    new = mask[:, :, -length:]
    parts = [new.diagonal(offset, 1, 2) for offset in (0, -1, 1)]
    joined = torch.cat([*parts, mask[:, -1]], 1)
    visible = (joined if joined.dtype == torch.bool else joined == 0).cpu().numpy()
    real, behind, ahead, last = np.split(visible, np.cumsum([length, length - 1, length - 1]), 1)
    plain = not ahead.any() and np.array_equal(behind, real[:, :-1])
    return real, plain, np.count_nonzero(last, axis=1).tolist()


def _counts_up(position_ids: torch.Tensor, real: NDArray[np.bool_]) -> bool:
    """Over each sequence's tokens or over its columns. RoPE does not mind where they start."""
    positions = np.broadcast_to(position_ids.cpu().numpy(), real.shape)
    for row, keep in zip(positions, real, strict=True):
        steps = np.diff(row[keep])
        if (steps != 1).any() and (steps != np.diff(np.flatnonzero(keep))).any():
            return False
    return True
