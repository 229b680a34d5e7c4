"""Checks of what callers pass. Every refusal is a ValueError that names the argument."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, SupportsIndex

import numpy as np

from attnkit._core import integer_list

INT32_MAX = 2**31 - 1
_FLOAT32_LEAST = float(np.finfo(np.float32).tiny)
_FLOAT32_MOST = float(np.finfo(np.float32).max)
_FP8 = "float8_e4m3fn"
BLOCK_SCALED = "uint8"

# From the library's names to those that NumPy and torch share.
FLOAT_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}


def integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise ValueError(f"{name} must be a number, got {value!r}")
    if not _FLOAT32_LEAST <= value <= _FLOAT32_MOST:
        raise ValueError(f"{name} must be positive and in the range of float32, got {value}")
    return float(value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _type_name(dtype: Any) -> str:
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    text = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return FLOAT_NAMES.get(text, text)


def cache_type_name(name: str, dtype: Any) -> str:
    """As `float_name`, and FP8 too. The library calls the format fp8_ds_mla by its type."""
    text = _type_name(dtype)
    if text == "fp8_ds_mla":
        return BLOCK_SCALED
    if text in ("f8", "fp8", _FP8):
        return _FP8
    if text not in FLOAT_NAMES.values():
        raise ValueError(
            f"{name} must be {_FP8}, bfloat16, float16 or float32, or fp8_ds_mla, got {text}"
        )
    return text


def float_name(name: str, dtype: Any) -> str:
    """Spells a floating type, given by name or as a NumPy or torch type, like "bfloat16"."""
    text = _type_name(dtype)
    if text not in FLOAT_NAMES.values():
        raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, got {text}")
    return text


@functools.cache  # NumPy takes microseconds to name a type
def check_type_of_x(dtype: Hashable) -> None:
    float_name("the dtype of x", dtype)


def save_points(save: Iterable[Iterable[SupportsIndex]]) -> list[list[int]]:
    if not isinstance(save, Iterable):
        raise ValueError(f"save must be a list of (sequence, tokens, into), got {save!r}")
    points = []
    for entry in save:
        points.append(integer_list("an entry of save", entry))
        if len(points[-1]) != len(("sequence", "tokens", "into")):
            raise ValueError(f"an entry of save must be (sequence, tokens, into), got {entry!r}")
    return points
