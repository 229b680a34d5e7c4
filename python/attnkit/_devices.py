"""Devices, and each thread's context on them. torch is only consulted if the caller imported it."""

import functools
import sys
from typing import Any

from attnkit import _core


def devices() -> list[str]:
    """The devices that can be used here, fastest first: ["cuda:0", "cpu", "reference"]."""
    return _core.usable_devices()


def _torch_using_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def device_name(device: object) -> str:
    """As in torch, a bare "cuda" is the current GPU, and so is the fastest device if any is."""
    name = _core.best_device().removesuffix(":0") if device is None else str(device)
    if name == "cpu:0":
        return "cpu"
    if name != "cuda":
        return name
    torch = _torch_using_cuda()
    return f"cuda:{torch.cuda.current_device() if torch else 0}"


@functools.cache
def gpu_index(device: str) -> int | None:
    return int(device.removeprefix("cuda:")) if device.startswith("cuda:") else None


def current_stream(device: str) -> int:
    """The handle of torch's current stream on `device`, or else of the default stream."""
    if (index := gpu_index(device)) is not None and (torch := _torch_using_cuda()):
        # What Triton calls too: the public way builds a Stream, which takes as long as a launch.
        return int(torch._C._cuda_getCurrentRawStream(index))
    return 0


def context_on(device: str, batch_invariant: bool = False) -> _core.Context:
    """This thread's context, set to the current stream."""
    context = _core.context_on(device, batch_invariant)
    context.set_stream(current_stream(device))
    return context
