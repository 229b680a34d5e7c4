"""The lists of keys that a sparse MLA layer writes or reads."""

from typing import Any, NamedTuple

import numpy as np

from attnkit import _core
from attnkit._arguments import boolean


class Selection(NamedTuple):
    lists: Any = None  # the call's rows of the caller's array
    written: bool = False
    reuse: bool = False
    force_sparse: bool = False


_NONE = Selection()


def checked_selection(
    layer: _core.Layer, x: Any, indices: Any, reuse: object, force_sparse: object
) -> Selection:
    if indices is None and reuse is False and force_sparse is False:
        return _NONE
    if not layer.top_k:
        raise ValueError(
            f"indices, reuse and force_sparse are for sparse MLA, not a {layer.kind} layer"
        )
    reuse, force_sparse = boolean("reuse", reuse), boolean("force_sparse", force_sparse)
    if indices is None:
        return Selection(None, False, reuse, force_sparse)
    written = layer.owns_indexer and not reuse
    _check_memory(x, indices, written)
    if indices.ndim != 2 or indices.shape[0] < x.shape[0] or indices.shape[1] != layer.top_k:
        raise ValueError(
            f"indices must be [at least tokens={x.shape[0]}, top_k={layer.top_k}], "
            f"got {list(indices.shape)}"
        )
    return Selection(indices[: x.shape[0]], written, reuse, force_sparse)


def _check_memory(x: Any, indices: Any, written: bool) -> None:
    if isinstance(x, np.ndarray):
        if not isinstance(indices, np.ndarray):
            raise ValueError(f"indices must be a NumPy array like x, got {type(indices).__name__}")
        if written and not indices.flags.writeable:
            raise ValueError("indices is read-only, but the layer writes it")
        contiguous = indices.flags.c_contiguous and indices.flags.aligned
    else:
        import torch

        if not isinstance(indices, torch.Tensor):
            raise ValueError(f"indices must be a torch tensor like x, got {type(indices).__name__}")
        if indices.device != x.device:
            raise ValueError(f"indices must be on {x.device} like x, but is on {indices.device}")
        contiguous = indices.layout == torch.strided and indices.is_contiguous()
    if str(indices.dtype).removeprefix("torch.") != "int32":
        raise ValueError(f"indices must have type int32, got {indices.dtype}")
    if not contiguous:
        raise ValueError("indices must be contiguous")
