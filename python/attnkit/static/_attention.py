"""The step in torch, written for the operators that it leaves in an exported graph."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnkit.static._form import Form, as_form

_HIDDEN_MARGIN = 20.0


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight


class StaticAttention(nn.Module):
    """One step of a layer as a pure function.

    Keys and values are lists: of [batch, slots, head_dim] for each KV head in the split form, and
    otherwise of one [batch, kv_heads, slots, head_dim]. Transposed keys swap the last two axes.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        form: Form | str = "split",
        *,
        index: int = 0,
        window: int | None = None,
        input_bias: bool = False,
        output_bias: bool = False,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        norm_after_rope: bool = False,
    ) -> None:
        """`index` and `window` are for the manager, which makes the masks."""
        super().__init__()
        if min(hidden_size, heads, kv_heads, head_dim) < 1 or heads % kv_heads or head_dim % 2:
            raise ValueError(
                "sizes must be positive, heads a multiple of kv_heads and head_dim even; got "
                f"{hidden_size=}, {heads=}, {kv_heads=} and {head_dim=}"
            )
        self.form = as_form(form)
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.index, self.window = index, window
        self.q_norm, self.k_norm, self.norm_after_rope = q_norm, k_norm, norm_after_rope
        self._split = self.form.name == "split"

        def projections(count: int) -> nn.ModuleList:
            widths = [head_dim] * count if self._split else [head_dim * count]
            return nn.ModuleList(self._projection(hidden_size, it, input_bias) for it in widths)

        self.q_proj = projections(heads)
        self.k_proj = projections(kv_heads)
        self.v_proj = projections(kv_heads)
        self.o_proj = self._projection(heads * head_dim, hidden_size, output_bias)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor,
        keys: Sequence[Tensor] = (),
        values: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns the output and the new keys and values. `mask` is [rows, slots + rows]."""
        queries, new_keys, new_values = self._project(x, cos, sin)
        slot_axis = -1 if self.form.transposed_keys else -2
        all_keys = _joined(keys, new_keys, slot_axis)
        y = self._attend(queries, all_keys, _joined(values, new_values, -2), mask)
        return y, new_keys, new_values

    def _projection(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        if self.form.conv:
            return nn.Conv2d(inputs, outputs, 1, bias=bias)
        return nn.Linear(inputs, outputs, bias=bias)

    def _to_channels(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).unsqueeze(2) if self.form.conv else x

    def _to_rows(self, x: Tensor) -> Tensor:
        return x.squeeze(2).transpose(1, 2) if self.form.conv else x

    def _project(
        self, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        x = self._to_channels(x)

        def heads_of(projections: nn.ModuleList) -> list[Tensor]:
            parts = [self._to_rows(projection(x)) for projection in projections]
            if self._split:
                return parts
            return [torch.unflatten(parts[0], 2, (-1, self.head_dim)).transpose(1, 2)]

        def finish(head: Tensor, norm: nn.Module | None) -> Tensor:
            if norm is not None and not self.norm_after_rope:
                head = norm(head)
            head = self._rotate(head, cos, sin)
            return norm(head) if norm is not None and self.norm_after_rope else head

        queries = [finish(head, self.q_norm) for head in heads_of(self.q_proj)]
        keys = [finish(head, self.k_norm) for head in heads_of(self.k_proj)]
        if self.form.transposed_keys:
            keys = [key.transpose(-1, -2) for key in keys]
        return queries, keys, heads_of(self.v_proj)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.form.rope_layout == "half_split":
            half = self.head_dim // 2
            return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin
        a, b = x[..., 0::2], x[..., 1::2]
        turned = (a * cos - b * sin, a * sin + b * cos)
        # Flattened first, so that the rank stays at 4.
        return torch.stack([part.flatten(0, -3) for part in turned], -1).reshape(x.shape)

    def _attend(
        self, queries: list[Tensor], keys: list[Tensor], values: list[Tensor], mask: Tensor
    ) -> Tensor:
        group = self.heads // self.kv_heads
        if self.form.name == "multi_head":
            k = keys[0].transpose(-1, -2) if self.form.transposed_keys else keys[0]
            k, v = (it.repeat_interleave(group, 1) if group > 1 else it for it in (k, values[0]))
            heads = nn.functional.scaled_dot_product_attention(queries[0], k, v, mask)
            return self._output(heads.transpose(1, 2).flatten(2))
        if not self.form.transposed_keys:
            keys = [key.transpose(-1, -2) for key in keys]
        if self._split:
            parts = [
                self._weights(q @ keys[head // group], mask) @ values[head // group]
                for head, q in enumerate(queries)
            ]
            return self._output(torch.cat(parts, -1))
        q = queries[0].reshape(-1, group, *queries[0].shape[2:])
        k, v = (it.reshape(-1, 1, *it.shape[2:]) for it in (keys[0], values[0]))
        heads = (self._weights(q @ k, mask) @ v).reshape(queries[0].shape)
        return self._output(heads.transpose(1, 2).flatten(2))

    def _weights(self, products: Tensor, mask: Tensor) -> Tensor:
        scores: Tensor = products * self.head_dim**-0.5
        if not self.form.masked_softmax:
            return (scores + mask).softmax(-1)
        lowest = scores.amin(-1, keepdim=True)
        return torch.where(mask == 0, scores, lowest - _HIDDEN_MARGIN).softmax(-1)

    def _output(self, heads: Tensor) -> Tensor:
        return self._to_rows(self.o_proj(self._to_channels(heads)))


def _joined(cached: Sequence[Tensor], new: list[Tensor], axis: int) -> list[Tensor]:
    if not cached:
        return new
    return [torch.cat(pair, axis) for pair in zip(cached, new, strict=True)]
