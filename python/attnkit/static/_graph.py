"""A whole model or one layer as a function of a step's flat inputs."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from attnkit.static._attention import StaticAttention
from attnkit.static._step import Step

_MODEL_TYPES = ("llama", "qwen2", "qwen3")


def check_language_model(model: Any) -> None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _MODEL_TYPES or not hasattr(model, "lm_head"):
        raise ValueError(f"expected a Llama, Qwen2 or Qwen3 causal LM, got {type(model).__name__}")


def run_decoder(
    model: Any, tokens: Tensor, last_row: Tensor | None, attend: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """The model's logits, with `attend(index, x)` in place of each attention layer."""
    x = model.model.embed_tokens(tokens)
    for index, block in enumerate(model.model.layers):
        x = x + attend(index, block.input_layernorm(x))
        x = x + block.mlp(block.post_attention_layernorm(x))
    if last_row is not None:
        x = x.index_select(1, last_row)
    logits: Tensor = model.lm_head(model.model.norm(x))
    return logits


class StepGraph(nn.Module):
    """Takes and returns tensors in the order of `step.inputs` and `step.outputs`."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        super().__init__()
        self.model = model
        self.input_names, self.output_names = list(step.inputs), list(step.outputs)
        if isinstance(model, StaticAttention):
            self._layers = [model]
        else:
            check_language_model(model)
            self._layers = [it for it in model.modules() if isinstance(it, StaticAttention)]
        if not self._layers:
            raise ValueError("the model has no static attention layer; transform it first")
        self._masks = [self._match(layer, step) for layer in self._layers]
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        outputs: dict[str, Tensor] = {}

        def attend(number: int, x: Tensor) -> Tensor:
            layer = self._layers[number]
            parts = [f"l{layer.index}_h{head}" for head in range(len(layer.k_proj))]
            keys, values = (
                [inputs[name] for part in parts if (name := f"{kind}_{part}") in inputs]
                for kind in "kv"
            )
            mask = inputs[self._masks[number]]
            y, keys, values = layer(x, inputs["cos"], inputs["sin"], mask, keys, values)
            for part, key, value in zip(parts, keys, values, strict=True):
                outputs[f"new_k_{part}"], outputs[f"new_v_{part}"] = key, value
            return cast(Tensor, y)

        if "x" in inputs:
            outputs["y"] = attend(0, inputs["x"])
        else:
            outputs["logits"] = run_decoder(
                self.model, inputs["tokens"], inputs.get("last_row"), attend
            )
        return tuple(outputs[name].contiguous() for name in self.output_names)

    def _match(self, layer: StaticAttention, step: Step) -> str:
        """Checks that the manager has the layer's form, and returns the name of its mask."""
        if isinstance(self.model, StaticAttention) != ("x" in step.inputs):
            raise ValueError("a lone layer, and only that, needs a manager made with layer=index")
        io, form = step.layer(layer.index), layer.form
        batch, _, rows, _ = io.new_keys.shape
        dim = layer.head_dim
        heads = () if form.name == "split" else (layer.kv_heads,)
        expected = {
            "new keys": (batch, *heads, *((dim, rows) if form.transposed_keys else (rows, dim))),
            "cos": (rows, dim // 2 if form.rope_layout == "interleaved" else dim),
        }
        found = {"new keys": step.outputs[f"new_k_l{layer.index}_h0"].shape, "cos": io.cos.shape}
        if (
            found != expected
            or (io.new_keys.strides[3] > io.new_keys.strides[2]) > form.transposed_keys
        ):
            raise ValueError(f"layer {layer.index} has {form}, but the manager has another form")
        dtype = str(next(layer.parameters()).dtype).removeprefix("torch.")
        if {it.dtype.name for it in (io.cos, io.mask, io.new_keys)} != {dtype}:
            raise ValueError(f"layer {layer.index} is {dtype}, so the manager needs that dtype")
        step._check_mask(added=not form.masked_softmax)
        masks = (name for name in self.input_names if name.startswith("mask_"))
        return next(name for name in masks if step.inputs[name].ctypes.data == io.mask.ctypes.data)
