"""The step as a torch module, and the conversion of transformers layers and models to it."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from attnkit.static._attention import RMSNorm, StaticAttention
from attnkit.static._form import Form, as_form, is_interleaved

__all__ = ["StaticAttention", "convert_layer", "transform"]

Model = TypeVar("Model", bound=nn.Module)
NormFactory = Callable[[int, float], nn.Module]

_CLASSES = ("LlamaAttention", "Qwen2Attention", "Qwen3Attention")


def convert_layer(
    attention: Any,
    form: Form | str = "split",
    *,
    norm: NormFactory = RMSNorm,
    weight_layout: str = "half_split",
    norm_after_rope: bool = False,
) -> StaticAttention:
    """Copies a Llama, Qwen2 or Qwen3 attention module into a step of this form.

    Args:
        attention: the transformers module, which is left as it is.
        norm: makes the q and k norms from (head_dim, eps). Their gain is called `weight`.
        weight_layout: how the module's q and k weights pair channels.
        norm_after_rope: where its norms stand.
    """
    if not _is_attention(attention):
        raise ValueError(f"expected one of {', '.join(_CLASSES)}, got {type(attention).__name__}")
    names = ("q_proj", "k_proj", "v_proj", "o_proj")
    if any(type(getattr(attention, name)) is not nn.Linear for name in names):
        raise ValueError("the projections must be plain nn.Linear, neither quantised nor adapted")
    form = as_form(form)
    dim = attention.head_dim
    if not getattr(attention.config, "is_causal", True):
        raise ValueError("is_causal is false, but static attention is always causal")
    if not math.isclose(attention.scaling, dim**-0.5):
        raise ValueError(f"the scaling must be 1 / sqrt(head_dim), got {attention.scaling}")
    order = torch.arange(dim)
    if is_interleaved("weight_layout", weight_layout) != (form.rope_layout == "interleaved"):
        order = order.view((2, -1) if form.rope_layout == "interleaved" else (-1, 2)).T.flatten()

    def rows_of(name: str, tensor: Tensor) -> Tensor:
        if not name.startswith(("q_", "k_")):
            return tensor
        return torch.unflatten(tensor, 0, (-1, dim))[:, order].flatten(0, 1)

    norms: dict[str, Any] = {
        name: norm(dim, getattr(attention, name).variance_epsilon)
        for name in ("q_norm", "k_norm")
        if hasattr(attention, name)
    }
    weight = attention.q_proj.weight
    layer = StaticAttention(
        weight.shape[1],
        weight.shape[0] // dim,
        attention.k_proj.weight.shape[0] // dim,
        dim,
        form,
        index=attention.layer_idx,
        window=getattr(attention, "sliding_window", None),
        input_bias=attention.q_proj.bias is not None,
        output_bias=attention.o_proj.bias is not None,
        norm_after_rope=norm_after_rope,
        **norms,
    ).to(weight.device, weight.dtype)
    with torch.no_grad():
        for path, source in attention.named_parameters():
            name, kind = path.split(".")
            target = getattr(layer, name)
            parts = list(target) if isinstance(target, nn.ModuleList) else [target]
            for part, rows in zip(parts, rows_of(name, source).chunk(len(parts)), strict=True):
                getattr(part, kind).copy_(rows.reshape(getattr(part, kind).shape))
    return layer.requires_grad_(False).eval()


def transform(
    model: Model, form: Form | str = "split", *, inplace: bool = False, norm: NormFactory = RMSNorm
) -> Model:
    """Converts every attention layer of a model, at any depth, and touches nothing else.

    The result can be exported, and still runs and generates as a transformers model.
    """
    layers = {
        name: _InTransformers(convert_layer(module, form, norm=norm))
        for name, module in model.named_modules()
        if name and _is_attention(module)
    }
    if not layers:
        raise ValueError(f"the model has no {', '.join(_CLASSES[:-1])} or {_CLASSES[-1]} inside")
    result = model if inplace else copy.deepcopy(model)
    for name, layer in layers.items():
        result.set_submodule(name, layer)
    return result


def _is_attention(module: object) -> bool:
    return type(module).__name__ in _CLASSES


def _inspect(
    model: nn.Module, form: Form | str | None
) -> tuple[list[tuple[int, int, int | None]], Form]:
    """Each layer's index, KV heads and window, and the form that they share."""
    layers = [module for module in model.modules() if isinstance(module, StaticAttention)]
    if not layers:
        raise ValueError(
            "the model has no static attention layer; transform it, or give its config"
        )
    forms = {layer.form for layer in layers} | ({as_form(form)} if form else set())
    if len(forms) > 1:
        raise ValueError(f"the layers and the manager must have one form, got {forms}")
    return [(layer.index, layer.kv_heads, layer.window) for layer in layers], forms.pop()


class _InTransformers(nn.Module):
    """A step that answers transformers' own call, with its cache, masks and positions."""

    def __init__(self, step: StaticAttention) -> None:
        super().__init__()
        self.step = step
        self.layer_idx = step.index

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        step, split = self.step, self.step.form.name == "split"
        width = step.head_dim // (2 if step.form.rope_layout == "interleaved" else 1)
        cos, sin = ((it if split else it[:, None])[..., :width] for it in position_embeddings)
        queries, keys, values = step._project(hidden_states, cos, sin)
        if past_key_values is not None:
            k, v = (torch.stack(it, 1) if split else it[0] for it in (keys, values))
            k, v = past_key_values.update(self._flip(k), v, self.layer_idx)
            keys, values = (list(it.unbind(1)) if split else [it] for it in (self._flip(k), v))
        mask = self._additive(attention_mask, hidden_states, values[0].shape[-2])
        if step.form.name == "decomposed":
            mask = mask.repeat_interleave(step.kv_heads, 0)
        return step._attend(queries, keys, values, mask[:, 0] if split else mask), None

    def _flip(self, keys: Tensor) -> Tensor:
        return keys.transpose(-1, -2) if self.step.form.transposed_keys else keys

    def _additive(self, mask: Tensor | None, x: Tensor, keys: int) -> Tensor:
        """[batch, 1, rows, keys]."""
        batch, rows, _ = x.shape
        if mask is None:  # transformers leaves out a mask that is plainly causal
            mask = torch.ones(1, 1, rows, keys, dtype=torch.bool, device=x.device)
            mask = mask.tril() if rows > 1 else mask
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            raise ValueError('a transformed model needs attn_implementation "sdpa" or "eager"')
        if mask.dtype == torch.bool:
            mask = x.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(x.dtype).min)
        return mask.expand(batch, 1, rows, keys)
