"""Registers each operation with torch, for its compiler. Imported when that first traces one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnkit import _core
from attnkit.ops._batch import Batch
from attnkit.ops._declare import DECLARATIONS

_BATCH_PARAMETERS = inspect.signature(Batch).parameters
_BATCH_FIELDS = tuple(_BATCH_PARAMETERS)
_SCHEMA_TYPES = {"Array": "Tensor", "int": "SymInt", "float": "float", "bool": "bool"}

_library = torch.library.Library("attnkit", "DEF")  # type: ignore[no-untyped-call]


def _schema_argument(parameter: inspect.Parameter) -> str:
    """All are optional here: the native code has the defaults, and names what is missing."""
    kind = parameter.annotation.removesuffix(" | None")
    if kind == "Written":
        return f"Tensor({parameter.name}!)? {parameter.name}"
    return f"{_SCHEMA_TYPES.get(kind, 'str')}? {parameter.name}"


def _register(name: str, declaration: Callable[..., None]) -> tuple[str, ...]:
    parameters = dict(inspect.signature(declaration).parameters)
    if parameters.pop("batch", None) is not None:
        parameters.update(_BATCH_PARAMETERS)
    names = tuple(parameters)
    native = _core.operations[name]

    def run(*values: object) -> None:
        native({}, dict(zip(names, values, strict=True)))

    schema = f"{name}({', '.join(map(_schema_argument, parameters.values()))}) -> ()"
    _library.define(schema, tags=[torch.Tag.needs_exact_strides])  # type: ignore[no-untyped-call]
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"attnkit::{name}", lambda *_: None, lib=_library)
    return names


_NAMES = {name: _register(name, declaration) for name, declaration in DECLARATIONS.items()}


def call(name: str, batch: Batch | None, arguments: dict[str, Any]) -> None:
    if batch is not None:
        arguments = {**arguments, **{field: getattr(batch, field) for field in _BATCH_FIELDS}}
    for given in arguments:
        if given not in _NAMES[name]:
            raise TypeError(f"{name}() got an unexpected argument '{given}'")
    getattr(torch.ops.attnkit, name).default(*[arguments.get(each) for each in _NAMES[name]])
