"""Models for a `Manager` to drive. Each is called with a `Step`, and fills its outputs.

A runner may serve many managers. It holds their steps weakly, so that their caches can be freed.
"""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from attnkit.static._arrays import as_torch
from attnkit.static._layer import load_layer
from attnkit.static._optional import need
from attnkit.static._step import Arrays, Step

__all__ = ["ExecuTorchRunner", "NativeRunner", "OnnxRunner", "TorchRunner"]

Shapes = list[tuple[Any, ...]]


class NativeRunner:
    """A transformers model whose attention runs on attnkit's layers, and all else on torch."""

    def __init__(self, model: Any, **options: Any) -> None:
        """`options` go to `load_layer`. The model is neither transformed nor changed."""
        from attnkit.static._graph import check_language_model

        check_language_model(model)
        self._model = model
        options = {"dtype": model.dtype} | options
        self._layers = [load_layer(model, i, **options) for i in range(len(model.model.layers))]

    def __call__(self, step: Step) -> None:
        import torch

        from attnkit.static._graph import run_decoder

        step._check_mask(added=False)
        inputs = step.inputs
        with torch.no_grad():
            logits = run_decoder(
                self._model,
                as_torch(inputs["tokens"]),
                as_torch(inputs["last_row"]) if "last_row" in inputs else None,
                lambda index, x: self._layers[index](x, step.layer(index)),
            )
            as_torch(step.outputs["logits"]).copy_(logits)


class TorchRunner:
    """A transformed model or one `StaticAttention`, running the code that an export captures."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._graphs: WeakKeyDictionary[Step, Any] = WeakKeyDictionary()

    def __call__(self, step: Step) -> None:
        import torch

        from attnkit.static._graph import StepGraph

        if step not in self._graphs:
            self._graphs[step] = StepGraph(self._model, step)
        with torch.no_grad():
            _fill(step.outputs, self._graphs[step](*map(as_torch, step.inputs.values())))


class OnnxRunner:
    """The graphs that `to_onnx` wrote, under ONNX Runtime, bound to the manager's own memory."""

    def __init__(self, folder: str | os.PathLike[str], **session_arguments: Any) -> None:
        """`session_arguments` go to each InferenceSession."""
        runtime = need("onnxruntime", "onnx")
        session_arguments.setdefault("providers", ["CPUExecutionProvider"])
        self._sessions = {
            path.stem: runtime.InferenceSession(path, **session_arguments)
            for path in Path(folder).glob("step_*.onnx")
        }
        if not self._sessions:
            raise ValueError(f"there is no step_<length>.onnx in {os.fspath(folder)!r}")
        self._bindings: WeakKeyDictionary[Step, tuple[Any, dict[str, int]]] = WeakKeyDictionary()

    def __call__(self, step: Step) -> None:
        session = _for_step(self._sessions, step)
        inputs = step.inputs
        if step not in self._bindings:
            binding = session.io_binding()
            for declared, arrays in (
                (session.get_inputs(), inputs),
                (session.get_outputs(), step.outputs),
            ):
                if (names := [it.name for it in declared]) != list(arrays):
                    odd = sorted(set(names) ^ set(arrays))
                    raise ValueError(f"the graph and the manager differ in having {odd[:4]}")
                _check_shapes([tuple(it.shape) for it in declared], arrays)
            for name, array in step.outputs.items():
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            self._bindings[step] = binding, {}
        binding, addresses = self._bindings[step]
        for name, array in inputs.items():
            if addresses.get(name) != (address := array.ctypes.data):
                binding.bind_input(name, "cpu", 0, array.dtype, array.shape, address)
                addresses[name] = address
        session.run_with_iobinding(binding)


class ExecuTorchRunner:
    """The program that `to_executorch` wrote, under ExecuTorch's runtime."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        runtime = need("executorch.runtime", "executorch")
        if not Path(path).is_file():
            raise ValueError(f"there is no program {os.fspath(path)!r}")
        self._program = runtime.Runtime.get().load_program(Path(path))
        self._methods = {it: self._program.load_method(it) for it in self._program.method_names}
        self._checked: WeakSet[Step] = WeakSet()

    def __call__(self, step: Step) -> None:
        method = _for_step(self._methods, step)
        inputs = step.inputs
        if step not in self._checked:
            meta = method.metadata
            for count, tensor_meta, arrays in (
                (meta.num_inputs(), meta.input_tensor_meta, inputs),
                (meta.num_outputs(), meta.output_tensor_meta, step.outputs),
            ):
                _check_shapes([tuple(tensor_meta(i).sizes()) for i in range(count)], arrays)
            self._checked.add(step)
        _fill(step.outputs, method.execute([as_torch(array) for array in inputs.values()]))


def _for_step(graphs: dict[str, Any], step: Step) -> Any:
    if (name := f"step_{step.length}") not in graphs:
        raise ValueError(f"the manager needs {name}, but the export has {sorted(graphs)}")
    return graphs[name]


def _check_shapes(declared: Shapes, arrays: Arrays) -> None:
    if len(declared) != len(arrays):
        raise ValueError(
            f"the graph has {len(declared)} tensors where the manager has {len(arrays)}"
        )
    for shape, (name, array) in zip(declared, arrays.items(), strict=True):
        if shape != array.shape:
            raise ValueError(
                f"'{name}' is {list(shape)} in the graph, but {list(array.shape)} in the manager"
            )


def _fill(outputs: Arrays, results: Any) -> None:
    for array, result in zip(outputs.values(), results, strict=True):
        as_torch(array).copy_(result)
