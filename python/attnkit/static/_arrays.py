"""Views between the library's tensors, NumPy arrays and torch tensors. None of them copies."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._arguments import FLOAT_NAMES

if TYPE_CHECKING:
    import torch

_NAMES = FLOAT_NAMES | {
    "bool": "bool",
    "f8": "float8_e4m3fn",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
}


def type_name(name: str, dtype: Any) -> str:
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    text = str(dtype).removeprefix("torch.")
    text = _NAMES.get(text, text)
    if text not in _NAMES.values():
        raise ValueError(f"{name} must be one of {', '.join(_NAMES.values())}, got {text}")
    return text


# NumPy takes microseconds to name a type, and a layer's step asks ten times.
_known_type_name = functools.cache(type_name)


def numpy_type(name: str) -> np.dtype[Any]:
    if name not in ("bfloat16", "float8_e4m3fn"):
        return np.dtype(name)
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
        return np.dtype(scalar)
    except ModuleNotFoundError:
        raise ValueError(f"NumPy has no {name} of its own: pip install ml_dtypes") from None


class _Memory:
    def __init__(self, tensor: _core.Tensor, itemsize: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * itemsize for stride in tensor.strides),
            "typestr": f"<u{itemsize}",
        }


def as_array(tensor: _core.Tensor, owner: object) -> NDArray[Any]:
    """The array keeps `owner` alive."""
    dtype = numpy_type(_NAMES[tensor.dtype])
    if not tensor.address:
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Memory(tensor, dtype.itemsize, owner)).view(dtype)


def as_native(name: str, values: Any) -> _core.Tensor:
    """Of an array or a torch tensor on the CPU, which the caller keeps alive."""
    if isinstance(values, np.ndarray):
        if not values.dtype.isnative or any(stride % values.itemsize for stride in values.strides):
            raise ValueError(f"{name} must have native byte order and whole elements as strides")
        address, strides = values.ctypes.data, [s // values.itemsize for s in values.strides]
    elif getattr(values, "is_cpu", False):
        if values.is_neg():
            raise ValueError(f"{name} is a negated view; pass its resolve_neg()")
        address, strides = values.data_ptr(), values.stride()
    else:
        raise ValueError(f"{name} must be a NumPy array or a torch tensor on the CPU")
    dtype = _known_type_name(f"the dtype of {name}", values.dtype)
    return _core.Tensor(address, dtype, values.shape, strides, "cpu")


def as_torch(array: NDArray[Any]) -> torch.Tensor:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
