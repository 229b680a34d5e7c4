import threading
from typing import Any, TypeVar

import numpy as np

from attnkit import _core
from attnkit._arguments import INT32_MAX, float_name, integer
from attnkit._devices import device_name
from attnkit.static._arrays import as_native
from attnkit.static._form import is_interleaved
from attnkit.static._source import checkpoint_of
from attnkit.static._step import LayerIo

Values = TypeVar("Values")


class _Contexts(threading.local):
    """Apart from the other layers' contexts, which borrow their workspaces."""

    def on(self, device: str) -> _core.Context:
        contexts: dict[str, _core.Context] = vars(self)
        if device not in contexts:
            contexts[device] = _core.Context(device)
        return contexts[device]


_contexts = _Contexts()


class StaticLayer:
    """The native step of one layer. Made by `load_layer`; threads may share it."""

    def __init__(self, native: _core.StaticLayer) -> None:
        self._native = native

    def __call__(self, x: Values, io: LayerIo) -> Values:
        """Returns the output for `x`, [batch, rows, hidden_size], and fills new keys and values.

        All arrays are on the CPU; a layer on a GPU copies them there. The result has the kind
        (NumPy or torch) and the type of `x`. A mask entry of 0 shows a column, any other hides it.
        """
        rows: Any = x
        if hasattr(rows, "resolve_neg"):
            rows = rows.resolve_neg()
        as_native("x", rows)
        if isinstance(rows, np.ndarray):
            rows = np.require(rows, requirements=["C_CONTIGUOUS", "ALIGNED"])
            y: Any = np.empty_like(rows)
        else:
            rows = rows.contiguous()
            y = rows.new_empty(rows.shape)
        for written in (io.new_keys, io.new_values):
            if isinstance(written, np.ndarray) and not written.flags.writeable:
                raise ValueError("new_keys and new_values must be writeable")
        views = [None if it is None else as_native(name, it) for name, it in io._asdict().items()]
        context = _contexts.on(self._native.device)
        self._native.step(context, as_native("x", rows), views, as_native("y", y))
        result: Values = y
        return result


def load_layer(
    source: Any,
    index: int,
    *,
    device: object = "cpu",
    dtype: Any = "float32",
    weight_layout: str = "half_split",
    rope_layout: str = "half_split",
    norm_after_rope: bool = False,
    masked_softmax: bool = False,
) -> StaticLayer:
    """Loads one attention layer of a Llama, Qwen2 or Qwen3 model.

    Args:
        source: a Hugging Face folder, or a transformers model on the CPU.
        index: the layer's number in the model, from 0.
        device: "cpu", "cuda", "cuda:N" or "reference".
        dtype: what the layer computes in.
        weight_layout: how the stored q and k weights pair channels: "half_split" or "interleaved".
        rope_layout: the same for the step's cos, sin and keys.
        norm_after_rope: where the q and k norm stands, if the layer has one.
        masked_softmax: as in `Form`.
    """
    index = integer("index", index, 0, INT32_MAX)
    weights = source.state_dict() if hasattr(source, "state_dict") else {}
    weights = {name: it for name, it in weights.items() if f"layers.{index}.self_attn." in name}
    native = _core.StaticLayer.load(
        _contexts.on(device_name(device)),
        checkpoint_of(source, weights),
        index,
        float_name("dtype", dtype),
        is_interleaved("weight_layout", weight_layout),
        is_interleaved("rope_layout", rope_layout),
        bool(norm_after_rope),
        bool(masked_softmax),
    )
    return StaticLayer(native)
