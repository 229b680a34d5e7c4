"""The state that a layer keeps for each sequence."""

import threading
from collections.abc import Iterable
from typing import NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._arguments import (
    BLOCK_SCALED,
    INT32_MAX,
    boolean,
    cache_type_name,
    integer,
    positive,
)
from attnkit._core import integer_list
from attnkit._devices import context_on
from attnkit.parallel import _ALONE, Ranks

_MOST_DRAFT_TOKENS = 63


def _page_format(
    layer: _core.Layer,
    page_size: int | None,
    kv_dtype: object,
    scales: tuple[float, float],
    q_scale: float | None,
    quantise_index: bool,
) -> tuple[int | None, str | None, float, float, float | None, bool]:
    """Those arguments, checked, as the pool takes them."""
    if not layer.paged and (page_size, kv_dtype, scales) != (None, None, (1, 1)):
        raise ValueError(
            f"page_size, kv_dtype, k_scale and v_scale do not apply to a {layer.kind} layer, "
            "which caches no keys and values"
        )
    type_name = None if kv_dtype is None else cache_type_name("kv_dtype", kv_dtype)
    quantise_index = boolean("quantise_index", quantise_index)
    if not layer.top_k and (q_scale is not None or not quantise_index or type_name == BLOCK_SCALED):
        raise ValueError(
            f"q_scale, quantise_index and fp8_ds_mla are for sparse MLA, not a {layer.kind} layer"
        )
    return (
        None if page_size is None else integer("page_size", page_size, 1, INT32_MAX),
        type_name,
        *scales,
        None if q_scale is None else positive("q_scale", q_scale),
        quantise_index,
    )


class Cache:
    """One layer's state for up to a fixed number of sequences. Made by `Layer.new_cache`."""

    def __init__(
        self,
        layer: _core.Layer,
        sequences: int,
        tokens: int,
        page_size: int | None,
        kv_dtype: object,
        scales: tuple[float, float],
        q_scale: float | None = None,
        quantise_index: bool = True,
        *,
        pages: int | None = None,
        draft_tokens: int = 0,
        deferred: bool = False,
        batch_invariant: bool = False,
        ranks: Ranks = _ALONE,
    ) -> None:
        with ranks._agreeing(layer.device):
            self._sequences = integer("sequences", sequences, 1, INT32_MAX)
            self._tokens = integer("tokens", tokens, 1, 2**63 - 1)
            self._scales = (positive("k_scale", scales[0]), positive("v_scale", scales[1]))
            form = _page_format(layer, page_size, kv_dtype, self._scales, q_scale, quantise_index)
            pages = None if pages is None else integer("pages", pages, 1, INT32_MAX)
            draft_tokens = integer("draft_tokens", draft_tokens, 0, _MOST_DRAFT_TOKENS)
            deferred = boolean("deferred", deferred) or draft_tokens > 0
        self._layer = layer
        self._batch_invariant = batch_invariant
        context = self._context()
        settings = (self._sequences, self._tokens, *form, pages, draft_tokens, deferred)
        self._pool = _core.Pool(context, layer, *settings)
        self._runner = _core.Runner(context, self._pool, layer, self._tokens)
        self._lock = threading.Lock()

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence has had. CUDA graph replays count through `advance`."""
        with self._lock:
            return self._pool.lengths

    @property
    def nbytes(self) -> int:
        """The device memory that the state takes. It never grows."""
        return self._pool.bytes

    @property
    def free_pages(self) -> int:
        """Pages of keys that no sequence holds; 0 for KDA and GDN, which have none."""
        with self._lock:
            return self._pool.free_pages

    def add(self) -> int:
        """Takes an empty sequence, the first that was released or never used, and returns it."""
        with self._lock:
            return self._pool.add(self._context())

    def fork(self, sequence: int) -> int:
        """Takes a sequence that continues from where `sequence` is, and returns it.

        They share each page until one of them writes to it.
        """
        with self._lock:
            return self._pool.fork(self._context(), self._index(sequence))

    def release(self, sequence: int) -> None:
        """Frees a sequence and its pages, until `add` or `fork` returns it again."""
        with self._lock:
            self._pool.release(self._context(), self._index(sequence))

    def rollback(self, sequence: int, length: int) -> None:
        """Keeps only the first `length` tokens, if the cache still holds what follows from them."""
        length = integer("length", length, 0, self._tokens)
        with self._lock:
            self._pool.rollback(self._context(), self._index(sequence), length)

    def commit(self, kept: Iterable[SupportsIndex]) -> None:
        """After `Layer.verify`, keeps the path that ends in draft `kept[i] - 1` of sequence i.

        Of a chain, that is its first `kept[i]` tokens. 0 keeps none.
        """
        counts = integer_list("kept", kept)
        with self._lock:
            self._pool.keep(self._context(), counts)

    def reset(self, sequence: int | None = None) -> None:
        """Starts `sequence` afresh, or every sequence if it is left out."""
        chosen = range(self._sequences) if sequence is None else [self._index(sequence)]
        context = self._context()
        with self._lock:
            for index in chosen:
                self._pool.reset(context, index)

    def advance(self, lengths: Iterable[SupportsIndex]) -> None:
        """Readies the cache for one replay of a CUDA graph that captured a call with `lengths`.

        It counts the tokens and gives them pages, so each replay of a paged layer needs it. It
        queues on the current stream, which must be the replay's or ordered before it.
        """
        new = integer_list("lengths", lengths)
        with self._lock:
            self._runner.advance(self._context(), new)

    def state(self, sequence: int) -> dict[str, NDArray[np.float32]]:
        """A float32 copy of one sequence's state.

        "conv" is [width - 1, channels]: the latest inputs of the convolution, oldest first, with
        the channels of q (not in Inkling), then k, then v. KDA and GDN have "recurrent",
        [value_heads, value_dim, key_dim]. Inkling has "keys" and "values", [tokens, kv_heads, dim]:
        those that later tokens will see. A static layer has only these two. Sparse MLA has
        "latent", [tokens, kv_lora_rank + qk_rope_head_dim], and if it owns an indexer "index",
        [tokens, index_head_dim]. A rank gives only its own heads and positions.
        """
        index = self._index(sequence)
        context = self._context()
        state = {}
        with self._lock:
            for name in self._pool.names:
                if name == "ring":  # reading folds it into the state
                    continue
                held = self._pool.read(context, name, index)
                state[name] = np.empty(held.tensor.shape, np.float32)
                context.copy(_core.host_view(state[name]), held.tensor)
        if "conv_q" in state:
            state["conv"] = np.concatenate([state.pop(f"conv_{part}") for part in "qkv"], axis=1)
        if "kv" in state:
            keys, values = np.split(state.pop("kv"), 2, axis=2)
            state |= {"keys": keys * self._scales[0], "values": values * self._scales[1]}
        if "latent" in state:
            state = {name: rows[:, 0] for name, rows in state.items()}
            state["latent"] *= self._scales[0]
        if self._layer.paged and "conv" in state:
            state["conv"] = self._joined_history(state["conv"])
        return state

    def __repr__(self) -> str:
        return f"<attnkit.Cache sequences={self._sequences} tokens={self._tokens}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cache cannot be copied or pickled")

    def _context(self) -> _core.Context:
        return context_on(self._layer.device, self._batch_invariant)

    def _index(self, sequence: int) -> int:
        return integer("sequence", sequence, 0, self._sequences - 1)

    def _joined_history(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """From [positions, kv_heads, k and v], with zeros for positions before the first."""
        positions, heads, width = rows.shape
        joined = np.concatenate(np.split(rows, 2, axis=2), axis=1).reshape(positions, heads * width)
        return np.pad(joined, ((self._layer.conv_width - 1 - positions, 0), (0, 0)))
