"""The GDN layer of Qwen3-Next and Qwen3.5."""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import _encode_layer_name

from attnkit._inference import interleaved_gdn_rows
from attnkit.vllm import _mixer


class Gdn(QwenGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        head_dim = max(self.head_k_dim, self.head_v_dim)
        self.on_attnkit = _mixer.take(self, vllm_config, head_dim, self.norm, self.activation)

    def forward(self, hidden_states: torch.Tensor) -> Any:
        if not self.on_attnkit:
            return super().forward(hidden_states)
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        mixed = qkvz.new_empty(qkvz.shape[0], self.num_v_heads // self.tp_size, self.head_v_dim)
        # vLLM's compiler cuts its graphs at this operation, which calls the method below.
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, ba, mixed, layer_name=_encode_layer_name(self.prefix)
        )
        return self.out_proj(mixed.flatten(1))[0]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: torch.Tensor, ba: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        if not self.on_attnkit:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
            return
        settings = {
            "conv_weight": self.conv1d.weight[:, 0],
            "a_log": self.A_log,
            "dt_bias": self.dt_bias,
            "norm_weight": self.norm.weight,
            "epsilon": self.norm.eps,
            "gate_activation": self.norm.activation,
        }
        _mixer.mix(self, self._rows(mixed_qkvz, ba), settings, core_attn_out)

    def _rows(self, qkvz: torch.Tensor, ba: torch.Tensor) -> _mixer.Rows:
        key_heads = self.num_k_heads // self.tp_size
        if self.gqa_interleaved_layout:
            return interleaved_gdn_rows(qkvz, ba, key_heads, self.head_k_dim, self.head_v_dim)
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        q, k, v, gate = qkvz.split_with_sizes((keys, keys, values, values), 1)
        beta, decay = self.split_ba(ba)
        return {
            "q": torch.unflatten(q, 1, (-1, self.head_k_dim)),
            "k": torch.unflatten(k, 1, (-1, self.head_k_dim)),
            "v": torch.unflatten(v, 1, (-1, self.head_v_dim)),
            "gate": torch.unflatten(gate, 1, (-1, self.head_v_dim)),
            "beta": beta,
            "head_decay": decay,
        }
