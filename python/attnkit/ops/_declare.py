"""Joins an operation's declaration, a typed signature without a body, to its native code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from attnkit import _core
from attnkit.ops._batch import Batch

Declaration = TypeVar("Declaration", bound=Callable[..., None])

DECLARATIONS: dict[str, Callable[..., None]] = {}


def operation(declaration: Declaration) -> Declaration:
    name = declaration.__name__
    DECLARATIONS[name] = declaration
    native = _core.operations[name]

    @functools.wraps(declaration)
    def call(batch: Batch | None = None, **arguments: Any) -> None:
        if not (batch is None or isinstance(batch, Batch)):
            raise ValueError(f"{name}: batch must be a Batch, got {type(batch).__name__}")
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            from attnkit.ops import _torch

            _torch.call(name, batch, arguments)
        else:
            # torch's dispatcher would take longer than all the rest of the call.
            native({} if batch is None else batch.__dict__, arguments)

    return cast(Declaration, call)
