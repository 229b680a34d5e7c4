"""Runs a layer on torch tensors. Imported on the first call that passes one."""

import ctypes

import torch

from attnkit import _core, _host
from attnkit._cache import Cache, DeviceTable
from attnkit._devices import current_stream
from attnkit._request import Request
from attnkit._selection import Selection

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}


def forward(cache: Cache, request: Request, x: torch.Tensor, selection: Selection) -> torch.Tensor:
    if x.layout != torch.strided or x.is_meta:
        raise ValueError(f"x must be a dense tensor with data, got {x.layout} on {x.device}")
    if x.shape[0] == 0:
        return x.new_empty(x.shape)
    layer = cache._layer
    dtype = layer.dtype
    on_gpu = x.is_cuda and layer.device.startswith("cuda")
    device = layer.device if on_gpu else "cpu"

    rows = (x.detach() if x.requires_grad else x).to(device, _DTYPES[dtype])
    if rows.stride(1) != 1 or rows.stride(0) < rows.shape[1]:
        rows = rows.clone(memory_format=torch.contiguous_format)
    y = rows.new_empty(rows.shape)
    x_view = _core.Tensor(rows.data_ptr(), dtype, rows.shape, rows.stride(), device)
    y_view = _core.Tensor(y.data_ptr(), dtype, y.shape, device)
    given = selection.lists
    if given is not None:
        selection = selection._replace(lists=given.to(device))

    if on_gpu:
        context = cache._context()
        captured = torch.cuda.is_current_stream_capturing()
        if captured and not request.plain:
            raise ValueError("a call that verifies or saves cannot be captured in a CUDA graph")
        lengths = request.lengths
        plan = request.plan(cache._pool, captured)
        find_table = _slot_table if request.plain and not layer.paged else _own_table
        table = find_table(cache, lengths, plan, captured)
        # torch's allocator reuses memory in stream order, so it may go back right after the launch.
        size = cache._workspace_bytes(context, y.shape[0])
        workspace = y.new_empty(size, dtype=torch.uint8)
        context.use_workspace(workspace.data_ptr(), size)
        native = selection.native(selection.address, device)
        cache._pool.run(context, plan, table.address, x_view, y_view, native, not captured)
        if captured:
            cache._captured_lengths.add(lengths)
    else:
        _host.forward(cache, request, x_view, y_view, selection)
    if selection.written and selection.lists is not given:
        given.copy_(selection.lists)
    return y if rows is x else y.to(x.device, x.dtype)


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
    return _upload(plan, lengths, cache._layer.device)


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
    device = cache._layer.device
    if recent is None or not repeats or recent.stream != current_stream(device):
        recent = cache._recent_table = _upload(plan, lengths, device)
    return recent
