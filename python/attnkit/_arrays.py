"""What a layer's call does differently for NumPy's arrays and for torch's tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._arguments import FLOAT_NAMES

_LAYER_TYPES = {f"torch.{name}": own for own, name in FLOAT_NAMES.items()} | {"torch.int32": "i32"}


class Kind(NamedTuple):
    empty_like: Callable[[Any], Any]
    # To rows that `Runner.run` accepts for a layer, and from its output back to the caller's form.
    converted: Callable[[Any, _core.Layer], Any]
    restored: Callable[[Any, Any], Any]
    # The first array, on the device of the second.
    beside: Callable[[Any, Any], Any]


def _converted_array(x: NDArray[Any], _layer: _core.Layer) -> NDArray[Any]:
    """The library converts the type, since NumPy may lack the layer's."""
    dtype, flags = x.dtype, x.flags
    if dtype.isnative and flags.c_contiguous and flags.aligned:
        return x
    return np.array(x, dtype if dtype.isnative else dtype.newbyteorder(), order="C")


def _converted_tensor(x: Any, layer: _core.Layer) -> Any:
    torch = sys.modules["torch"]
    if x.layout is not torch.strided or x.is_meta:
        raise ValueError(f"x must be a dense tensor with data, got {x.layout} on {x.device}")
    device = layer.device if x.is_cuda and layer.device.startswith("cuda") else "cpu"
    return x.detach().to(device, getattr(torch, FLOAT_NAMES[layer.dtype])).contiguous()


@functools.cache
def kind_of(array_type: type) -> Kind:
    if issubclass(array_type, np.ndarray):
        return Kind(
            lambda x: np.empty(x.shape, x.dtype),
            _converted_array,
            restored=lambda y, _x: y,
            beside=lambda lists, _x: lists,
        )
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(array_type, torch.Tensor):
        raise ValueError(f"x must be a NumPy array or a torch tensor, got {array_type.__name__}")
    return Kind(
        torch.empty_like,
        _converted_tensor,
        restored=lambda y, x: y.to(x.device, x.dtype),
        beside=lambda lists, x: lists.to(x.device),
    )


# The binding calls these three.


def view_of(x: Any) -> _core.Tensor | None:
    """For torch before 2.11, whose tensors lack DLPack's exchange table. None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return None
    dtype = _LAYER_TYPES.get(str(x.dtype))
    if dtype is None or x.device.type not in ("cpu", "cuda"):
        return None
    return _core.Tensor(x.data_ptr(), dtype, x.shape, x.stride(), str(x.device))


def device_bytes(index: int, size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.uint8, device=f"cuda:{index}")


def allocation_error() -> type[RuntimeError]:
    """Programs catch torch's own, to try again with fewer tokens."""
    torch = sys.modules.get("torch")
    return RuntimeError if torch is None else torch.cuda.OutOfMemoryError
