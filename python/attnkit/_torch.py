"""Runs a layer on torch tensors. Imported on the first call that passes one."""

import torch

from attnkit import _core, _host
from attnkit._batch import BatchTable
from attnkit._cache import Cache, DeviceBatch
from attnkit._devices import context_on, current_stream

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}


def forward(cache: Cache, lengths: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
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

    if on_gpu:
        context = context_on(device)
        placed = _batch_on_gpu(cache, lengths, device)
        # torch's allocator reuses memory in stream order, so it may go back right after the launch.
        size = cache._workspace_bytes(context, y.shape[0], placed.sequences)
        workspace = y.new_empty(size, dtype=torch.uint8)
        context.use_workspace(workspace.data_ptr(), size)
        layer.forward(context, placed.batch, x_view, cache._native, y_view)
    else:
        _host.forward(cache, lengths, x_view, y_view)
    return y if rows is x else y.to(x.device, x.dtype)


def is_captured(x: torch.Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph instead of run."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _batch_on_gpu(cache: Cache, lengths: tuple[int, ...], device: str) -> DeviceBatch:
    """Finds or uploads the table for `lengths`, without waiting for the GPU."""
    if (lasting := cache._lasting_batches.get(lengths)) is not None:
        return lasting
    recent = cache._recent_batch
    repeats = recent is not None and recent.lengths == lengths
    if torch.cuda.is_current_stream_capturing():
        if recent is None or not repeats:
            raise ValueError(
                f"lengths={list(lengths)} can only be captured in a CUDA graph right after an "
                "ordinary call with the same lengths and cache"
            )
        cache._lasting_batches[lengths] = recent  # the graph reads it on every replay
        return recent
    # A table is freed in the order of its own stream, so another stream needs another table.
    stream = current_stream(device)
    if recent is None or not repeats or recent.stream != stream:
        table = BatchTable(lengths)
        memory = torch.from_numpy(table.values).pin_memory().to(device, non_blocking=True)
        batch = table.batch_at(memory.data_ptr(), device)
        recent = cache._recent_batch = DeviceBatch(lengths, table.sequences, batch, memory, stream)
    return recent
