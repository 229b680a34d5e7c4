"""Runs a layer, on any device, on arrays in host memory."""

import threading
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._cache import Cache
from attnkit._devices import host_view
from attnkit._request import Request
from attnkit._selection import Selection

_ALIGNMENT = 256
_ELEMENT_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "f64": 8}
# Small calls reuse their scratch memory; a long prompt gives its own back.
_MOST_BYTES_KEPT = 256 << 20


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._kept: dict[str, _core.Buffer] = {}

    def take(self, context: _core.Context, device: str, size: int) -> _core.Buffer:
        buffer = self._kept.get(device)
        if buffer is None or buffer.tensor.shape[0] < size:
            buffer = context.allocate_bytes(size)
            if size <= _MOST_BYTES_KEPT:
                self._kept[device] = buffer
        return buffer


_scratch = _Scratch()


def forward(
    cache: Cache, request: Request, x: _core.Tensor, y: _core.Tensor, selection: Selection
) -> None:
    """Goes through copies of `x` and `y` if their type or place is not the layer's."""
    layer = cache._layer
    device, dtype, shape = layer.device, layer.dtype, x.shape
    context = cache._context()
    staged = x.dtype != dtype or device.startswith("cuda")
    staged_bytes = shape[0] * shape[1] * _ELEMENT_BYTES[dtype] if staged else 0
    workspace_bytes = cache._workspace_bytes(context, shape[0])

    stages_lists = selection.lists is not None and device.startswith("cuda")
    sizes = (
        workspace_bytes,
        staged_bytes,
        staged_bytes,
        selection.lists.nbytes if stages_lists else 0,
    )
    aligned = [size + -size % _ALIGNMENT for size in sizes]
    scratch = _scratch.take(context, device, sum(aligned))
    workspace_at, x_at, y_at, lists_at, _ = accumulate(aligned, initial=scratch.tensor.address)

    context.use_workspace(workspace_at, workspace_bytes)
    native = selection.native(lists_at if stages_lists else selection.address, device)
    if not staged:
        request.run(cache._pool, context, x, y, native)
        return
    staged_x, staged_y = (_core.Tensor(at, dtype, shape, device) for at in (x_at, y_at))
    context.copy(staged_x, x)
    if stages_lists:
        lists = _core.Tensor(selection.address, "int32", selection.lists.shape, "cpu")
        staged_lists = _core.Tensor(lists_at, "int32", selection.lists.shape, device)
        if not selection.written:
            context.copy(staged_lists, lists)
    request.run(cache._pool, context, staged_x, staged_y, native)
    context.copy(y, staged_y)
    if stages_lists and selection.written:
        context.copy(lists, staged_lists)


def forward_numpy(
    cache: Cache, request: Request, x: NDArray[Any], selection: Selection
) -> NDArray[Any]:
    native = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()
    x = np.require(x, native, ["C_CONTIGUOUS", "ALIGNED"])
    y = np.empty(x.shape, native)
    if len(x):
        forward(cache, request, host_view(x), host_view(y), selection)
    return y
