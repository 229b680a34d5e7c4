"""Inkling's attention, and the two convolutions around it, which must skip the same padding."""

from typing import Any

import torch
from transformers import cache_utils

from attnkit import ops
from attnkit._inference import size_obstacle
from attnkit.transformers._module import Accelerated, Constants, filter_of, fp32
from attnkit.transformers._paged import Paged
from attnkit.transformers._paged_cache import InklingLayer, PagedLayer
from attnkit.transformers._pool import PAGE_SIZE
from attnkit.transformers._rows import Rows
from attnkit.transformers._states import conv_history
from attnkit.transformers._step import Step


def _attention_constants(
    k_conv: torch.Tensor,
    v_conv: torch.Tensor,
    q_norm: torch.Tensor,
    k_norm: torch.Tensor,
    profiles: torch.Tensor,
) -> Constants:
    return {
        "k_filter": filter_of(k_conv),
        "v_filter": filter_of(v_conv),
        "q_norm": fp32(q_norm),
        "k_norm": fp32(k_norm),
        "profiles": profiles.T.contiguous(),
    }


def _conv_obstacle(head_dim: int, *convolutions: Any) -> str | None:
    for each in convolutions:
        if type(each.conv1d) is not torch.nn.Conv1d:
            return f"its convolution is a {type(each.conv1d).__name__}"
    return size_obstacle(head_dim, convolutions[0].conv_kernel_size)


class Inkling(Paged):
    _layer_class = InklingLayer
    _stock_layer_classes = (
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    )

    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        return _conv_obstacle(module.head_dim, module.k_sconv, module.v_sconv)

    def _run(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None,
        conv_mask: torch.Tensor | None = None,  # the attention mask shows the same padding
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        return self._run_paged(hidden_states, attention_mask, None, past_key_values, options)

    def _attend(self: Any, x: torch.Tensor, step: Step, layer: PagedLayer) -> tuple[Any, ...]:
        tokens, dim, window = x.shape[0], self.head_dim, self.sliding_window
        kv_heads, width = self.num_key_value_heads, self.k_sconv.conv_kernel_size
        q = self.q_proj(x).view(tokens, self.num_heads, dim)
        r = self.r_proj(x).view(tokens, self.num_heads, -1)
        constants = self._constants(
            _attention_constants,
            self.k_sconv.conv1d.weight,
            self.v_sconv.conv1d.weight,
            self.q_norm.weight,
            self.k_norm.weight,
            self.rel_logits_proj.proj,
        )

        page = (2, kv_heads, PAGE_SIZE, dim)
        kv = layer.pool("kv", step.after, q, page, None if window is None else window - 1)
        conv = layer.pool("conv", step.after, q, page, width - 1)
        keys, values = kv.pages.unbind(1)
        k_history, v_history = conv.pages.unbind(1)
        batch = step.batch(kv.table, conv.table)
        ops.inkling_prepare(
            batch,
            q=q,
            k=self.k_proj(x).view(tokens, kv_heads, dim),
            v=self.v_proj(x).view(tokens, kv_heads, dim),
            r=r,
            k_filter=constants["k_filter"],
            v_filter=constants["v_filter"],
            q_norm=constants["q_norm"],
            k_norm=constants["k_norm"],
            epsilon=self.q_norm.variance_epsilon,
            scaling_floor=self.config.log_scaling_n_floor if window is None else None,
            scaling_alpha=self.config.log_scaling_alpha,
            k_history=k_history,
            v_history=v_history,
            keys=keys,
            values=values,
            q_output=q,
            r_output=r,
        )
        output = torch.empty_like(q)
        ops.paged_attention(
            batch,
            q=q,
            keys=keys,
            values=values,
            scale=self.scaling,
            window=window,
            bias_coefficients=r,
            bias_profiles=constants["profiles"].to(q.dtype),
            output=output,
        )
        return (self.o_proj(output.flatten(1)),)


def _conv_constants(weight: torch.Tensor) -> Constants:
    """The module adds its input to the convolution, which is 1 more on the last tap."""
    taps = filter_of(weight).clone()
    taps[:, -1] += 1
    return {"taps": taps}


class InklingConvolution(Accelerated):
    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        return _conv_obstacle(1, module)

    def _run(
        self: Any,
        hidden_states: torch.Tensor,
        past_key_values: Any = None,
        conv_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        layer = None if past_key_values is None else past_key_values.layers[self.layer_idx]
        if layer is not None and layer.record_past:  # as in prompt lookup; the state then grows
            return self._stock.forward(self, hidden_states, past_key_values, conv_mask, **options)
        taps = self._constants(_conv_constants, self.conv1d.weight)["taps"]
        sequences, length, channels = hidden_states.shape
        rows = Rows.of(hidden_states, conv_mask)
        x = rows.pack(hidden_states).contiguous()
        output = torch.empty_like(x)
        ops.causal_conv(
            ops.Batch(offsets=rows.offsets, slots=rows.slots, max_length=length),
            input=x,
            conv_weight=taps,
            conv_silu=False,
            history=conv_history(layer, self.conv_idx, sequences, channels, taps.shape[1], taps),
            output=output,
        )
        if layer is not None:
            layer.has_previous_state[self.conv_idx] = True
        return rows.unpack(output, hidden_states)
