"""A torch.distributed process group as a communicator."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
import torch.distributed as dist

from attnkit import _core
from attnkit._devices import gpu_index

_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# A group can have many communicators, and all must stop once its ranks are out of step.
_FAILURES: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


def abort(group: dist.ProcessGroup, error: BaseException) -> None:
    _FAILURES.setdefault(group, ascii(error))


@contextlib.contextmanager
def _attempt(group: dist.ProcessGroup) -> Iterator[None]:
    if group in _FAILURES:
        raise RuntimeError(f"the group of ranks has failed: {_FAILURES[group]}")
    try:
        yield
    except BaseException as error:
        abort(group, error)
        raise


def communicator(group: dist.ProcessGroup, device: str) -> _core.Communicator:
    """NCCL works on the GPU's memory in place. With any other back end, data goes by the CPU."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    on_nccl = gpu_index(device) is not None and backends.get("cuda") == "nccl"
    if not on_nccl and "cpu" not in backends:
        raise ValueError(
            f"the process group has only {dist.get_backend_config(group)}, "
            f"which cannot serve a layer on {device}"
        )

    def view(tensor: _core.Tensor) -> torch.Tensor:
        return _gpu_bytes(tensor, device) if on_nccl else _cpu_bytes(tensor)

    def mover(collective: Callable[..., object]) -> Callable[[_core.Tensor, _core.Tensor], None]:
        def move(sent: _core.Tensor, received: _core.Tensor) -> None:
            with _attempt(group):
                collective(view(received), view(sent), group=group)

        return move

    def add(values: _core.Tensor) -> None:
        with _attempt(group):
            dist.all_reduce(view(values).view(_FLOATS[values.dtype]), group=group)

    moves = mover(dist.all_gather_into_tensor), mover(dist.all_to_all_single)
    if on_nccl:
        return _core.device_callbacks(group.rank(), group.size(), add, *moves)
    return _core.host_callbacks(group.rank(), group.size(), *moves)


def _byte_count(tensor: _core.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_bytes


def _cpu_bytes(tensor: _core.Tensor) -> torch.Tensor:
    memory = (ctypes.c_byte * _byte_count(tensor)).from_address(tensor.address)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _gpu_bytes(tensor: _core.Tensor, device: str) -> torch.Tensor:
    interface = {
        "shape": (_byte_count(tensor),),
        "typestr": "|u1",
        "data": (tensor.address, False),
        "version": 2,
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
