"""A paged pool that grows with its sequences, and drops the pages that no later token reads."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

PAGE_SIZE = 64
_SPARE_SHARE = 8  # growing copies the pool, so it leaves an eighth to spare


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values, np.int32)).to(device, non_blocking=True)


def _pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


class Pool:
    """Each sequence owns a run of equally many pages, which holds its pages from `_first` on."""

    def __init__(
        self, like: torch.Tensor, page_shape: tuple[int, ...], sequences: int, reach: int | None
    ) -> None:
        """A token reads the `reach` positions before its own, or all of them."""
        self.pages = like.new_empty(0, *page_shape)
        self.table = upload(np.zeros((sequences, 0)), like.device)
        self._reach = reach
        self._first = [0] * sequences
        self._run = 0

    def make_room(self, past: Sequence[int], lengths: Sequence[int], keep_past: bool) -> None:
        if self._longest_run(self._first, lengths) > self._run:
            first = self._first if keep_past else self._first_read(past)
            run = self._longest_run(first, lengths)
            self._move(range(len(first)), first, run + max(1, run // _SPARE_SHARE))

    def shrink(self, lengths: Sequence[int]) -> None:
        """Gives back the memory that a long call took."""
        if self._reach is not None:
            first = self._first_read(lengths)
            run = self._longest_run(first, lengths) + 1
            if self._run > 2 * run:
                self._move(range(len(first)), first, run)

    def can_continue_from(self, lengths: Sequence[int]) -> bool:
        return all(map(int.__le__, self._first, self._first_read(lengths)))

    def select(self, sequences: Sequence[int]) -> None:
        self._move(sequences, [self._first[i] for i in sequences], self._run)

    def _first_read(self, lengths: Sequence[int]) -> list[int]:
        if self._reach is None:
            return self._first
        return [max(0, length - self._reach) // PAGE_SIZE for length in lengths]

    @staticmethod
    def _longest_run(first: Sequence[int], lengths: Sequence[int]) -> int:
        return max(_pages_for(length) - page for page, length in zip(first, lengths, strict=True))

    def _move(self, sequences: Sequence[int], first: list[int], run: int) -> None:
        device = self.pages.device
        source, starts = np.array(sequences)[:, None], np.array(first)[:, None]
        if self._run == 0:
            pages = self.pages.new_empty(len(first) * run, *self.pages.shape[1:])
        else:
            # A page that is not yet written may hold anything, such as a copy of another.
            within = starts - np.array(self._first)[source] + np.arange(run)
            chosen = source * self._run + within.clip(max=self._run - 1)
            pages = self.pages.index_select(0, upload(chosen.ravel(), device))
        within = np.arange(max(first) + run) - starts
        table = np.arange(len(first))[:, None] * run + within
        self.table = upload(np.where((within >= 0) & (within < run), table, -1), device)
        self.pages, self._first, self._run = pages, first, run
