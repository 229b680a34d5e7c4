"""The KDA layer of Kimi Linear."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from attnkit.vllm import _mixer


class Kda(KimiGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        self.on_attnkit = _mixer.take(self, vllm_config, self.head_dim, self.o_norm)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _mix(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        heads = (self.local_num_heads, self.head_dim)
        q, k, v = torch.unflatten(mixed_qkv, 1, (3, *heads)).unbind(1)
        rows = {"q": q, "k": k, "v": v, "channel_decay": g1[0], "gate": g2, "beta": beta[0]}
        settings = {
            "conv_weight": self.conv1d.weight[:, 0],
            "decay_gate": "softplus" if self.gate_lower_bound is None else "bounded",
            "lower_bound": self.gate_lower_bound,
            "a_log": self.A_log,
            "dt_bias": self.dt_bias.view(heads),
            "norm_weight": self.o_norm.weight,
            "epsilon": self.o_norm.eps,
            "gate_activation": "sigmoid",
        }
        _mixer.mix(self, rows, settings, core_attn_out[0])

    def _forward(self, **tensors: torch.Tensor) -> None:
        (self._mix if self.on_attnkit else super()._forward)(**tensors)
