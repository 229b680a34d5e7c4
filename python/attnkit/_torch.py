"""Runs a layer on torch tensors. Imported on the first call that passes one."""

import ctypes

import torch

from attnkit import _core, _host
from attnkit._cache import Cache, DeviceTable
from attnkit._devices import current_stream
from attnkit._request import Request
from attnkit._selection import Selection

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
_DENSE = torch.contiguous_format


def forward(
    cache: Cache, request: Request, x: torch.Tensor, rows: int, selection: Selection
) -> torch.Tensor:
    if x.layout is not torch.strided or x.is_meta:
        raise ValueError(f"x must be a dense tensor with data, got {x.layout} on {x.device}")
    if rows == 0 and request.pieces is None:
        return x.new_empty(x.shape)
    on_gpu = cache._gpu is not None and x.is_cuda
    device = cache._device if on_gpu else "cpu"
    dtype = cache._dtype

    # Each of torch's conversions takes a microsecond, even if it has nothing to do.
    in_place = x.get_device() == cache._gpu if on_gpu else x.is_cpu
    converted = not in_place or x.dtype is not _DTYPES[dtype]
    source = x.detach().to(device, _DTYPES[dtype]) if converted else x
    shape, strides = (rows, cache._hidden_size), source.stride()
    if strides[1] != 1 or strides[0] < shape[1]:
        source, strides = source.detach().clone(memory_format=_DENSE), (shape[1], 1)
    y = torch.empty_like(source)  # contiguous, since the rows of `source` are
    x_view = _core.Tensor(source.data_ptr(), dtype, shape, strides, device)
    y_view = _core.Tensor(y.data_ptr(), dtype, shape, device)
    given = selection.lists
    if given is not None:
        selection = selection._replace(lists=given.to(device))

    if on_gpu:
        context = cache._context()
        captured = torch.cuda.is_current_stream_capturing()
        plain, lengths = request.plain, request.lengths
        if captured and not plain:
            raise ValueError(
                "a call that verifies, saves or takes pieces cannot be captured in a CUDA graph"
            )
        plan = request.plan(cache._pool, captured)
        find_table = _slot_table if plain and not cache._paged else _own_table
        table = find_table(cache, lengths, plan, captured)
        # torch's allocator reuses memory in stream order, so it may go back right after the launch.
        size = cache._workspace_bytes(context, request, rows)
        workspace = y.new_empty(size, dtype=torch.uint8)
        context.use_workspace(workspace.data_ptr(), size)
        native = selection.native(selection.address, device)
        cache._pool.run(context, plan, table.address, x_view, y_view, native, not captured)
        if captured:
            cache._captured_lengths.add(lengths)
    else:
        _host.forward(cache, request, x_view, y_view, rows, selection)
    if given is not None and selection.written and selection.lists is not given:
        given.copy_(selection.lists)
    return y.to(x.device, x.dtype) if converted else y


def _upload(plan: _core.Plan, lengths: tuple[int, ...], device: str) -> DeviceTable:
    """Copies the plan's table in the order of the current stream, without waiting for the GPU."""
    pinned = torch.empty(plan.table.shape, dtype=torch.int32, device="cpu", pin_memory=True)
    ctypes.memmove(pinned.data_ptr(), plan.table.address, pinned.nbytes)
    memory = pinned.to(device, non_blocking=True)
    return DeviceTable(lengths, memory.data_ptr(), memory, current_stream(device))


def _own_table(
    cache: Cache, lengths: tuple[int, ...], plan: _core.Plan, captured: bool
) -> DeviceTable:
    """Each call has another table. A graph reads the one that `Cache.advance` writes."""
    if captured:
        return cache._graph_table(plan)
    return _upload(plan, lengths, cache._device)


def _slot_table(
    cache: Cache, lengths: tuple[int, ...], plan: _core.Plan, captured: bool
) -> DeviceTable:
    """The table depends only on the lengths, so it can be used again."""
    if (lasting := cache._lasting_tables.get(lengths)) is not None:
        return lasting
    recent = cache._recent_table
    repeats = recent is not None and recent.lengths == lengths
    if captured:
        if recent is None or not repeats:
            raise ValueError(
                f"lengths={list(lengths)} can only be captured in a CUDA graph right after an "
                "ordinary call with the same lengths and cache"
            )
        cache._lasting_tables[lengths] = recent  # the graph reads it on every replay
        return recent
    # A table is freed in the order of its own stream, so another stream needs another table.
    device = cache._device
    if recent is None or not repeats or recent.stream != current_stream(device):
        recent = cache._recent_table = _upload(plan, lengths, device)
    return recent
