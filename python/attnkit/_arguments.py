"""Checks of what callers pass. Every refusal is a ValueError that names the argument."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any, SupportsIndex

import numpy as np

INT32_MAX = 2**31 - 1

# From the library's names to those that NumPy and torch share.
FLOAT_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}


def integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


def float_name(name: str, dtype: Any) -> str:
    """Spells a floating type, given by name or as a NumPy or torch type, like "bfloat16"."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    text = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    text = FLOAT_NAMES.get(text, text)
    if text not in FLOAT_NAMES.values():
        raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, got {text}")
    return text


def lengths_of(
    lengths: Iterable[SupportsIndex] | None, sequences: int, rows: int
) -> tuple[int, ...]:
    """The new tokens of each sequence, in a call with `rows` of them in all."""
    if lengths is None:
        if sequences > 1:
            raise ValueError(f"lengths is required for a cache of {sequences} sequences")
        return (rows,)
    if hasattr(lengths, "tolist"):
        lengths = lengths.tolist()
    try:
        if isinstance(lengths, Mapping | Set):
            raise TypeError("not in the order of the sequences")
        result = tuple(map(operator.index, lengths))
    except TypeError:
        raise ValueError(f"lengths must be a list of integers, got {lengths!r}") from None
    if len(result) != sequences:
        raise ValueError(
            f"lengths must have one entry for each of the cache's {sequences} sequences, "
            f"got {len(result)}"
        )
    if (least := min(result)) < 0:
        raise ValueError(f"lengths[{result.index(least)}] must not be negative, got {least}")
    if sum(result) != rows:
        raise ValueError(f"lengths must add up to the {rows} rows of x, got {sum(result)}")
    return result
