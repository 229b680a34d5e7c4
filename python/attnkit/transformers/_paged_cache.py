"""Layers for a cache of transformers that keep only the real tokens, in pages."""

from bisect import bisect_left
from typing import Any, NamedTuple, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from attnkit.transformers._pool import Pool


class Columns(NamedTuple):
    """transformers counts a batch's columns, with their padding."""

    width: int
    padding: tuple[tuple[int, ...], ...]  # for each sequence, the columns that hold no token

    @property
    def lengths(self) -> list[int]:
        return [self.width - len(columns) for columns in self.padding]

    def cut(self, width: int) -> "Columns":
        return Columns(width, tuple(each[: bisect_left(each, width)] for each in self.padding))


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    is_croppable = True
    supports_early_init = False

    def __init__(self, window: int | None = None) -> None:
        CacheLayerMixin.__init__(self)
        self.sliding_window = window
        self.is_sliding = window is not None
        self.record_past = False
        self.columns = Columns(0, ())
        self.pools: dict[str, Pool] = {}

    def pool(
        self,
        name: str,
        after: Columns,
        like: torch.Tensor,
        page_shape: tuple[int, ...],
        reach: int | None = None,
    ) -> Pool:
        """The named pool, with room for the tokens up to `after`."""
        lengths = after.lengths
        if self.columns.width == 0:
            self.pools[name] = Pool(like, page_shape, len(lengths), reach)
        past = self.columns.lengths if self.columns.width else [0] * len(lengths)
        self.pools[name].make_room(past, lengths, self.record_past)
        return self.pools[name]

    def commit(self, after: Columns) -> None:
        self.columns = after
        self.is_initialized = True
        if not self.record_past:
            self._shrink()

    def _shrink(self) -> None:
        lengths = self.columns.lengths
        for pool in self.pools.values():
            pool.shrink(lengths)

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "this cache holds attnkit's pages, which only an accelerated model can continue; "
            "start a new cache"
        )

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        self.update()

    def get_seq_length(self) -> int:
        return self.columns.width

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        width = self.columns.width
        hidden = 0 if self.sliding_window is None else max(0, width - self.sliding_window + 1)
        return width - hidden + query_length, hidden

    def reset(self) -> None:
        self.columns, self.pools = Columns(0, ()), {}

    def crop(self, tokens_to_remove: int) -> None:
        self.columns = self._cropped(int(tokens_to_remove))
        self._shrink()

    def _cropped(self, count: int) -> Columns:
        """As in transformers, a positive count is the width to keep."""
        width = self.columns.width
        kept = self.columns.cut(min(count, width) if count > 0 else max(width + count, 0))
        if not all(pool.can_continue_from(kept.lengths) for pool in self.pools.values()):
            raise RuntimeError("cannot crop so far back without activate_past_recording()")
        return kept

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.columns.width:
            chosen = beam_idx.tolist()
            padding = tuple(self.columns.padding[i] for i in chosen)
            for pool in self.pools.values():
                pool.select(chosen)
            self.columns = Columns(self.columns.width, padding)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.columns.padding)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.columns.width:
            rows = torch.arange(len(self.columns.padding))
            self.reorder_cache(rows[torch.as_tensor(indices).cpu()])


class InklingLayer(LinearAttentionLayer, PagedLayer):  # type: ignore[misc]
    """Also holds, as transformers does, the states of the two convolutions outside attention."""

    is_compileable = False
    _OWN_STATES = (0, 1)  # of k and v, whose history is in a pool instead
    _STATES = 4

    def __init__(self, window: int | None = None) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=self._STATES)
        PagedLayer.__init__(self, window)

    def commit(self, after: Columns) -> None:
        if self.columns.width == 0:
            # Empty states, because transformers crops all four.
            like = self.pools["kv"].pages.new_empty(len(after.padding), 0, 1)
            for index in self._OWN_STATES:
                self.lazy_initialization(conv_states=like, state_idx=index)
        PagedLayer.commit(self, after)

    def update_conv_state(self, states: torch.Tensor, state_idx: int = 0, **kwargs: Any) -> Any:
        if state_idx in self._OWN_STATES:
            self.update()
        return LinearAttentionLayer.update_conv_state(self, states, state_idx, **kwargs)

    def get_max_length(self) -> int:
        return PagedLayer.get_max_length(self)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        self._cropped(int(tokens_to_remove))  # so that a refusal changes neither half
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)
