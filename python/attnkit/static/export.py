"""Exports a transformed model, or one layer, with the fixed shapes of a manager's steps."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attnkit.static._arrays import as_torch
from attnkit.static._attention import StaticAttention
from attnkit.static._graph import StepGraph
from attnkit.static._manager import Manager
from attnkit.static._optional import need
from attnkit.static._step import Step

__all__ = ["to_executorch", "to_onnx", "to_program"]

_PLAIN_OPSET = 18
_OPSET_WITH_ATTENTION = 23


def to_program(model: nn.Module, step: Step) -> torch.export.ExportedProgram:
    """Its inputs and outputs are in the order of `step.inputs` and `step.outputs`."""
    examples = tuple(as_torch(array).clone() for array in step.inputs.values())
    with torch.no_grad():
        return torch.export.export(StepGraph(model, step), examples, strict=False)


def to_onnx(
    model: nn.Module, manager: Manager, folder: str | os.PathLike[str], *, opset: int | None = None
) -> None:
    """Writes `step_<length>.onnx`, with its weights beside it, for each of the manager's steps.

    The opset is 18, or for the multi-head form 23, the first with an Attention operator.
    """
    need("onnxscript", "onnx")
    if opset is None:
        layers = (it for it in model.modules() if isinstance(it, StaticAttention))
        fused = any(layer.form.name == "multi_head" for layer in layers)
        opset = _OPSET_WITH_ATTENTION if fused else _PLAIN_OPSET
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as partial:
        for step in manager.steps:
            torch.onnx.export(
                to_program(model, step),
                f=Path(partial, f"step_{step.length}.onnx"),
                input_names=list(step.inputs),
                output_names=list(step.outputs),
                opset_version=opset,
                verbose=False,
            )
        for file in Path(partial).iterdir():
            file.replace(Path(folder, file.name))


def to_executorch(
    model: nn.Module,
    manager: Manager,
    path: str | os.PathLike[str],
    *,
    partitioners: Sequence[Any] | None = None,
) -> None:
    """Writes one program, with a method `step_<length>` for each of the manager's steps.

    `partitioners` hand parts of it to back ends. The default is XNNPACK's; [] keeps it portable.
    """
    exir = need("executorch.exir", "executorch")
    if partitioners is None:
        xnnpack = need("executorch.backends.xnnpack.partition.xnnpack_partitioner", "executorch")
        partitioners = [xnnpack.XnnpackPartitioner()]
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        methods = {f"step_{step.length}": to_program(model, step) for step in manager.steps}
        lowered = exir.to_edge_transform_and_lower(methods, partitioner=list(partitioners))
        partial = Path(folder, "program.pte")
        with partial.open("wb") as file:
            lowered.to_executorch().write_to_file(file)
        partial.replace(path)
