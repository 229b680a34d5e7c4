"""Runs a layer, on any device, on arrays in host memory."""

import sys
import threading
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._cache import Cache
from attnkit._request import Request
from attnkit._selection import Selection

_ALIGNMENT = 256
_ELEMENT_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "f64": 8}
# Small calls reuse their scratch memory; a long prompt gives its own back.
_MOST_BYTES_KEPT = 256 << 20


class _Memory(NamedTuple):
    buffer: _core.Buffer
    address: int
    size: int


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._kept: dict[str, _Memory] = {}

    def take(self, context: _core.Context, device: str, size: int) -> _Memory:
        memory = self._kept.get(device)
        if memory is None or memory.size < size:
            buffer = context.allocate_bytes(size)
            memory = _Memory(buffer, buffer.tensor.address, size)
            if size <= _MOST_BYTES_KEPT:
                self._kept[device] = memory
        return memory


_scratch = _Scratch()
_PLAIN = Request(())


def _context_for(cache: Cache, request: Request, rows: int) -> tuple[_core.Context, _Memory]:
    """With its workspace, which the caller holds until the call has ended."""
    context = cache._context()
    size = cache._workspace_bytes(context, request, rows)
    workspace = _scratch.take(context, cache._device, size)
    context.use_workspace(workspace.address, size)
    return context, workspace


def forward_plain(cache: Cache, x: Any, lengths: object) -> Any:
    """The short way for unchecked arguments. It gives None, and does nothing, unless the layer is
    on the CPU, `x` is contiguous rows of its type, and `lengths` is a valid list or None."""
    if cache._gpu is not None:
        return None
    library = np if type(x) is np.ndarray else sys.modules.get("torch")
    if library is None or (library is not np and type(x) is not getattr(library, "Tensor", None)):
        return None
    call = _core.plain_call(cache._layer, cache._sequences, x, lengths)
    if call is None:
        return None
    y = library.empty_like(x)
    with cache._lock:
        context, _workspace = _context_for(cache, _PLAIN, call.rows)
        call.run(cache._pool, context, y)
    return y


def forward(
    cache: Cache,
    request: Request,
    x: _core.Tensor,
    y: _core.Tensor,
    rows: int,
    selection: Selection,
) -> None:
    if cache._gpu is not None or x.dtype != cache._dtype:
        _forward_on_copies(cache, request, x, y, selection)
        return
    context, _workspace = _context_for(cache, request, rows)
    request.run(cache._pool, context, x, y, selection.native(selection.address, cache._device))


def _forward_on_copies(
    cache: Cache, request: Request, x: _core.Tensor, y: _core.Tensor, selection: Selection
) -> None:
    """For rows whose type or place is not the layer's."""
    context, device, dtype, shape = cache._context(), cache._device, cache._dtype, x.shape
    staged_bytes = shape[0] * shape[1] * _ELEMENT_BYTES[dtype]
    workspace_bytes = cache._workspace_bytes(context, request, shape[0])
    stages_lists = selection.lists is not None and cache._gpu is not None
    lists_bytes = selection.lists.nbytes if stages_lists else 0
    sizes = (workspace_bytes, staged_bytes, staged_bytes, lists_bytes)
    aligned = [size + -size % _ALIGNMENT for size in sizes]
    scratch = _scratch.take(context, device, sum(aligned))
    workspace_at, x_at, y_at, lists_at, _ = accumulate(aligned, initial=scratch.address)

    context.use_workspace(workspace_at, workspace_bytes)
    native = selection.native(lists_at if stages_lists else selection.address, device)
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
    cache: Cache, request: Request, x: NDArray[Any], rows: int, selection: Selection
) -> NDArray[Any]:
    dtype, flags = x.dtype, x.flags
    if not (dtype.isnative and flags.c_contiguous and flags.aligned):
        dtype = dtype if dtype.isnative else dtype.newbyteorder()
        x = np.array(x, dtype, order="C")
    y = np.empty(x.shape, dtype)
    if rows or request.pieces is not None:
        forward(cache, request, _core.host_view(x), _core.host_view(y), rows, selection)
    return y
