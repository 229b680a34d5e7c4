"""GDN and KDA. They keep the cache as transformers lays it out, so either code can continue it."""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from attnkit import ops
from attnkit._inference import interleaved_gdn_rows, size_obstacle
from attnkit.transformers._module import Accelerated, Constants, Declined, filter_of, fp32
from attnkit.transformers._rows import Rows
from attnkit.transformers._states import conv_history, recurrent_state

_SILU = ("silu", "swish")


def _mixer_constants(
    conv: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor, norm: torch.Tensor
) -> Constants:
    heads = a_log.numel()
    return {
        "conv_weight": filter_of(conv),
        "a_log": fp32(a_log),
        "dt_bias": fp32(dt_bias) if dt_bias.numel() == heads else fp32(dt_bias, heads, -1),
        "norm_weight": fp32(norm),
    }


def _mixer_obstacle(module: Any, norm: Any, head_dim: int) -> str | None:
    if module.activation not in _SILU or norm.activation not in (*_SILU, "sigmoid"):
        return f"attnkit lacks its activations, {module.activation} and {norm.activation}"
    if type(module.conv1d) is not torch.nn.Conv1d:
        return f"its convolution is a {type(module.conv1d).__name__}"
    return size_obstacle(head_dim, module.conv_kernel_size)


def _norm_settings(norm: Any) -> dict[str, Any]:
    activation = "sigmoid" if norm.activation == "sigmoid" else "silu"
    return {"epsilon": norm.variance_epsilon, "gate_activation": activation}


class _Delta(Accelerated):
    def _inputs(self: Any, x: torch.Tensor) -> dict[str, Any]:
        """The mixer's arguments, but for its pools and its output."""
        raise NotImplementedError

    def _project_output(self: Any, mixed: torch.Tensor) -> Any:
        raise NotImplementedError

    def _run(
        self: Any,
        hidden_states: torch.Tensor,
        cache_params: Any = None,
        attention_mask: torch.Tensor | None = None,
        cu_seq_lens_q: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor | Declined:
        layer = None if cache_params is None else cache_params.layers[self.layer_idx]
        if layer is not None and not isinstance(layer, LinearAttentionLayer):
            return Declined(f"the cache has a {type(layer).__name__}")
        if layer is not None and layer.record_past:
            return Declined("the cache records its past")
        rows = Rows.of(hidden_states, attention_mask)
        if cu_seq_lens_q is not None:
            if layer is not None or attention_mask is not None:
                raise ValueError(
                    "packed sequences (cu_seq_lens_q) need use_cache=False and no mask"
                )
            offsets = cu_seq_lens_q.to(hidden_states.device, torch.int32)
            rows = Rows(offsets, torch.arange(len(offsets) - 1).to(offsets), None)

        inputs = self._inputs(rows.pack(hidden_states))
        q, v = inputs["q"], inputs["v"]
        tokens, key_heads, key_dim = q.shape
        keys, value_dim = key_heads * key_dim, v.shape[-1]
        values = self.conv_dim - 2 * keys
        sequences, value_heads = rows.slots.shape[0], values // value_dim
        history = conv_history(layer, 0, sequences, self.conv_dim, self.conv_kernel_size, q)
        q_history, k_history, v_history = history.split_with_sizes((keys, keys, values), 2)
        mixed = q.new_empty(tokens, value_heads, value_dim)
        ops.delta_mixer(
            ops.Batch(offsets=rows.offsets, slots=rows.slots, max_length=hidden_states.shape[1]),
            q_history=q_history,
            k_history=k_history,
            v_history=v_history,
            state=recurrent_state(layer, (sequences, value_heads, key_dim, value_dim), q),
            state_order="key_value",
            output=mixed,
            **inputs,
        )
        if layer is not None:
            layer.has_previous_state[0] = True
        del inputs, q, v  # as large as the output projection's result, or larger
        return rows.unpack(self._project_output(mixed.view(tokens, values)), hidden_states)


class _Gdn(_Delta):
    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        return _mixer_obstacle(module, module.norm, max(module.head_k_dim, module.head_v_dim))

    def _settings(self: Any) -> dict[str, Any]:
        norm = self.norm
        weights = (self.conv1d.weight, self.A_log, self.dt_bias, norm.weight)
        return {**self._constants(_mixer_constants, *weights), **_norm_settings(norm)}

    def _project_output(self: Any, mixed: torch.Tensor) -> Any:
        return self.out_proj(mixed)


class SeparateGdn(_Gdn):
    """Qwen3.5."""

    def _inputs(self: Any, x: torch.Tensor) -> dict[str, Any]:
        tokens, keys = x.shape[0], self.key_dim
        q, k, v = self.in_proj_qkv(x).split_with_sizes((keys, keys, self.value_dim), 1)
        key_shape = (tokens, self.num_k_heads, self.head_k_dim)
        value_shape = (tokens, self.num_v_heads, self.head_v_dim)
        return {
            "q": q.view(key_shape),
            "k": k.view(key_shape),
            "v": v.view(value_shape),
            "gate": self.in_proj_z(x).view(value_shape),
            "beta": self.in_proj_b(x),
            "head_decay": self.in_proj_a(x),
            **self._settings(),
        }


class InterleavedGdn(_Gdn):
    """Qwen3-Next."""

    def _inputs(self: Any, x: torch.Tensor) -> dict[str, Any]:
        sizes = (self.num_k_heads, self.head_k_dim, self.head_v_dim)
        rows = interleaved_gdn_rows(self.in_proj_qkvz(x), self.in_proj_ba(x), *sizes)
        return {**rows, **self._settings()}


class Kda(_Delta):
    """Kimi Linear."""

    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        return _mixer_obstacle(module, module.o_norm, module.head_dim)

    def _inputs(self: Any, x: torch.Tensor) -> dict[str, Any]:
        shape = (x.shape[0], self.num_heads, self.head_dim)
        forget, norm = self.forget_gate, self.o_norm
        weights = (self.conv1d.weight, forget.A_log, forget.dt_bias, norm.weight)
        return {
            "q": self.q_proj(x).view(shape),
            "k": self.k_proj(x).view(shape),
            "v": self.v_proj(x).view(shape),
            "gate": self.g_b_proj(self.g_a_proj(x)).view(shape),
            "beta": self.b_proj(x),
            "channel_decay": forget.f_b_proj(forget.f_a_proj(x)).view(shape),
            **self._constants(_mixer_constants, *weights),
            **_norm_settings(norm),
        }

    def _project_output(self: Any, mixed: torch.Tensor) -> Any:
        return self.o_proj(mixed)
