"""Loading a layer and calling it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attnkit import _core
from attnkit._arguments import (
    FLOAT_NAMES,
    INT32_MAX,
    boolean,
    check_type_of_x,
    float_name,
    integer,
    save_points,
)
from attnkit._arrays import kind_of
from attnkit._cache import Cache
from attnkit._devices import context_on, device_name
from attnkit._hub import find_folder
from attnkit._selection import checked_selection
from attnkit.parallel import _ALONE, Pieces, Ranks

if TYPE_CHECKING:
    import torch

_Rows = TypeVar("_Rows", NDArray[Any], "torch.Tensor")


def load_layer(
    path: str | os.PathLike[str],
    index: int,
    *,
    device: str | torch.device | None = None,
    dtype: DTypeLike | torch.dtype = "bfloat16",
    revision: str | None = None,
    batch_invariant: bool = False,
    ranks: Ranks | None = None,
) -> Layer:
    """Loads one attention layer from a Hugging Face checkpoint, reading only its tensors.

    Args:
        path: a folder with config.json and safetensors files, or a name on the hub, from which
            only the layer's shards are downloaded.
        index: the layer's number in the model, from 0.
        device: "cuda", "cuda:N", "cpu" or "reference"; by default the fastest present.
        dtype: what the layer computes in: "bfloat16", "float16" or "float32".
        revision: a branch, tag or commit on the hub.
        batch_invariant: gives a sequence the same bits alone and in any batch, on a GPU too.
        ranks: the groups that share the layer. Every rank then makes this call.
    """
    if not isinstance(ranks, Ranks | None):
        raise ValueError(f"ranks must be an attnkit.parallel.Ranks, got {type(ranks).__name__}")
    ranks = ranks or _ALONE
    with ranks._aborting():
        name = device_name(device)
    with ranks._agreeing(name):
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"path must be a string or a path, got {path!r}")
        index = integer("index", index, 0, INT32_MAX)
        dtype = float_name("dtype", dtype)
        batch_invariant = boolean("batch_invariant", batch_invariant)
        context = context_on(name, batch_invariant)
        folder = os.fsencode(find_folder(path, index, revision))
    groups = ranks._native(name)
    native = _core.Layer.load(context, folder, index, dtype, groups, ranks._partial_output)
    return Layer(native, batch_invariant, ranks)


class Layer:
    """An attention layer with its weights on a device. Made by `load_layer`.

    It never changes, so threads may share it, unless it has ranks.
    """

    def __init__(
        self, native: _core.Layer, batch_invariant: bool = False, ranks: Ranks = _ALONE
    ) -> None:
        self._native = native
        self._ranks = ranks
        self._batch_invariant = batch_invariant
        self._hidden_size = native.hidden_size

    @property
    def kind(self) -> str:
        """One of "kda", "gdn", "inkling", "sparse_mla" and "static"."""
        return self._native.kind

    @property
    def hidden_size(self) -> int:
        """The width of the input and the output."""
        return self._hidden_size

    @property
    def dtype(self) -> str:
        """The type that the layer computes in, such as "bfloat16"."""
        return FLOAT_NAMES[self._native.dtype]

    @property
    def device(self) -> str:
        """Where the layer runs: "cuda:N", "cpu" or "reference"."""
        return self._native.device

    @property
    def top_k(self) -> int | None:
        """The most keys that a token of a sparse MLA layer attends to; None for other layers."""
        return self._native.top_k or None

    @property
    def owns_indexer(self) -> bool:
        """Whether it selects keys itself. Other sparse MLA layers take an earlier one's lists."""
        return self._native.owns_indexer

    def new_cache(
        self,
        *,
        sequences: int = 1,
        tokens: int,
        draft_tokens: int = 0,
        deferred: bool = False,
        pages: int | None = None,
        page_size: int | None = None,
        kv_dtype: DTypeLike | torch.dtype | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        q_scale: float | None = None,
        quantise_index: bool = True,
    ) -> Cache:
        """Empty state for `sequences` sequences of at most `tokens` tokens each.

        The arguments from `pages` on are for layers that cache keys and values.

        Args:
            draft_tokens: `verify` takes one token more than this for each sequence.
            deferred: makes KDA and GDN write their state only every few steps. Drafts imply it.
            pages: what all sequences share; by default so many that no call lacks any.
            page_size: tokens in a page; by default 64.
            kv_dtype: the layer's type by default, or "float8_e4m3fn", or a 16-bit type under a
                float32 layer. Sparse MLA also takes "fp8_ds_mla".
            k_scale, v_scale: an FP8 cache holds value / scale, saturated to 448. Sparse MLA has
                only the first.
            q_scale: with such a cache, makes sparse MLA round its queries to FP8 too.
            quantise_index: if false, sparse MLA's indexer works in the layer's type, not in FP8.
        """
        return Cache(
            self._native,
            sequences,
            tokens,
            page_size,
            kv_dtype,
            (k_scale, v_scale),
            q_scale,
            quantise_index,
            pages=pages,
            draft_tokens=draft_tokens,
            deferred=deferred,
            batch_invariant=self._batch_invariant,
            ranks=self._ranks,
        )

    def cut(
        self,
        lengths: Iterable[SupportsIndex],
        cuts: Mapping[int, Iterable[SupportsIndex]] | None = None,
    ) -> Pieces:
        """Shares out a call among the prefill ranks. Each then passes the result for `lengths`,
        with only its `rows` of the input.

        Args:
            cuts: the lengths of some sequences' pieces: one for each rank, or for sparse MLA two.
                An empty list keeps a sequence whole. By default the pieces are even.
        """
        context = context_on(self.device, self._batch_invariant)
        return Pieces(context, self._native, lengths, cuts, self._ranks)

    @overload
    def __call__(
        self,
        x: NDArray[Any],
        cache: Cache,
        lengths: Iterable[SupportsIndex] | Pieces | None = None,
        *,
        save: Iterable[Iterable[SupportsIndex]] | None = None,
        indices: NDArray[np.int32] | None = None,
        reuse: bool = False,
        force_sparse: bool = False,
    ) -> NDArray[Any]: ...

    @overload
    def __call__(
        self,
        x: torch.Tensor,
        cache: Cache,
        lengths: Iterable[SupportsIndex] | Pieces | None = None,
        *,
        save: Iterable[Iterable[SupportsIndex]] | None = None,
        indices: torch.Tensor | None = None,
        reuse: bool = False,
        force_sparse: bool = False,
    ) -> torch.Tensor: ...

    def __call__(
        self,
        x: Any,
        cache: Cache,
        lengths: Iterable[SupportsIndex] | Pieces | None = None,
        *,
        save: Iterable[Iterable[SupportsIndex]] | None = None,
        indices: Any = None,
        reuse: bool = False,
        force_sparse: bool = False,
    ) -> Any:
        """Continues the cache's sequences, and returns an output row for each row of `x`.

        Args:
            x: [tokens, hidden_size] normalised hidden states, one sequence after another. The
                result has its kind (NumPy or torch), type and device, and no gradient.
            cache: from this layer's `new_cache`; updated in place.
            lengths: how many rows each sequence gets, 0 included. A cache of one sequence does
                not need it. With prefill ranks it may be what `cut` gave.
            save: entries (sequence, tokens, into). Each makes the empty sequence `into` a fork of
                `sequence` as it is after the first `tokens` of its new rows.
            indices: for sparse MLA, contiguous int32 [tokens or more, top_k] of the kind and device
                of `x`: the positions that each token attends to, and -1 in unused entries. A layer
                that owns an indexer writes them, and can do without. Any other reads them.
            reuse: makes a layer that owns an indexer read `indices`, and leave its indexer alone.
            force_sparse: a prefill within `top_k` may otherwise attend to all earlier tokens,
                without reading `indices`.

        Raises:
            ValueError: for bad input. The cache is then unchanged.
        """
        try:  # a context manager would add a microsecond to every call
            saves = () if save is None else save_points(save)
            shares = lengths._native if isinstance(lengths, Pieces) else lengths
            return self._run(x, cache, shares, saves, False, None, indices, reuse, force_sparse)
        except BaseException as error:
            self._ranks._abort(error)
            raise

    def verify(
        self,
        x: _Rows,
        cache: Cache,
        lengths: Iterable[SupportsIndex] | None = None,
        *,
        parents: Iterable[SupportsIndex] | None = None,
        indices: Any = None,
        reuse: bool = False,
        force_sparse: bool = False,
    ) -> _Rows:
        """As a call, but the rows are drafts. `cache.commit` must follow, and says which count.

        Args:
            parents: for each row, the earlier draft of its sequence that it follows, counted from
                0, or -1 to follow the sequence itself. By default the drafts are chains.
        """
        with self._ranks._aborting():
            y: _Rows = self._run(x, cache, lengths, (), True, parents, indices, reuse, force_sparse)
        return y

    def __repr__(self) -> str:
        return (
            f"<attnkit.Layer kind={self.kind} hidden_size={self.hidden_size} "
            f"dtype={self.dtype} device={self.device}>"
        )

    def _run(
        self,
        x: Any,
        cache: object,
        lengths: object,
        saves: Sequence[Sequence[int]],
        drafts: bool,
        parents: object,
        indices: Any,
        reuse: bool,
        force_sparse: bool,
    ) -> Any:
        arrays = kind_of(x.__class__)
        if not isinstance(cache, Cache):
            raise ValueError(f"cache must come from layer.new_cache, got {type(cache).__name__}")
        if cache._layer is not self._native:
            raise ValueError("cache belongs to another layer; each needs its own, from new_cache")
        source = x
        if not cache._runner.takes(x):
            self._check_rows(x)
            cache._context()  # finds torch's current stream, which the host's arrays do not tell
            source = arrays.converted(x, self._native)
        given, written, reuse, force_sparse = checked_selection(
            self._native, x, indices, reuse, force_sparse
        )
        lists = None if given is None else arrays.beside(given, source)
        y = arrays.empty_like(source)
        with cache._lock:
            cache._runner.run(
                source, y, lengths, saves, drafts, parents, lists, reuse, force_sparse
            )
        if written and lists is not given:
            given[...] = lists
        return y if source is x else arrays.restored(y, x)

    def _check_rows(self, x: Any) -> None:
        if len(x.shape) != 2 or x.shape[1] != self._hidden_size:
            raise ValueError(
                f"x must be [tokens, hidden_size={self._hidden_size}], got {list(x.shape)}"
            )
        check_type_of_x(x.dtype)
