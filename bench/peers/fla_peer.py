"""flash-linear-attention, with the gates and the q/k norm in its kernels and heads grouped.

Mixers add its convolution and gated norm, and layers add cuBLAS projections. Its kernels take the
same time whatever the gates hold, so they are timed once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d_fwd, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from fla.ops.kda.chunk import chunk_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
from torch import Tensor
from torch.nn.functional import linear

from peers.cases import Case, Run
from peers.timing import Calls

LONGEST_STEPPED = 256  # tokens of a prefill that the recurrent kernel also tries


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    # The other state order would double a prefill's tuning, and matters most in a decode.
    if case.phase == "prefill":
        yield "state [K, V]", Pipeline(run, case, values_first=False).calls()
        if case.scope != "core" or case.ragged or case.lengths[0] > LONGEST_STEPPED:
            return
        case = dataclasses.replace(case, phase="decode")
    for values_first in (False, True):
        note = "recurrent, state [V, K]" if values_first else "recurrent, state [K, V]"
        yield note, Pipeline(run, case, values_first).calls()


class Pipeline:
    """Activations are [sequences, length, channels], or [1, tokens, channels] if ragged."""

    def __init__(self, run: Run, case: Case, values_first: bool) -> None:
        self.run = run
        self.case = case
        self.rows = (1, case.tokens) if case.ragged else (case.sequences, case.lengths[0])
        keys = case.key_heads * case.key_dim
        self.values = case.value_heads * case.value_dim
        self.qkv_widths = [keys, keys, self.values]
        self.decays = case.value_heads * (case.key_dim if case.kind == "kda" else 1)
        # The kernels need contiguous inputs. Slices of a single row are, which saves launches.
        self.joined = case.tokens == 1
        self.conv_widths = [sum(self.qkv_widths)] if self.joined else self.qkv_widths
        self.filters = [self.random(width, case.conv_width) for width in self.conv_widths]
        self.norm_weight = self.random(case.value_dim)
        self.options = self.kernel_options(values_first)

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.run.device)

    def kernel_options(self, values_first: bool) -> dict[str, Any]:
        case, device = self.case, self.run.device
        mixed = [math.log(math.expm1(decay)) for decay in (2.5, 0.001)]
        options: dict[str, Any] = {
            "A_log": torch.zeros(case.value_heads, device=device),
            "dt_bias": torch.tensor(mixed * self.decays, device=device)[: self.decays],
            "scale": case.key_dim**-0.5,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "output_final_state": True,
            "state_v_first": values_first,
        }
        # GDN's recurrent launcher has no such switch: A_log turns its gate on.
        if case.phase == "prefill" or case.kind == "kda":
            options["use_gate_in_kernel"] = True
        if case.phase != "prefill":
            options["inplace_final_state"] = True
        if case.ragged:
            offsets = torch.tensor([0, *itertools.accumulate(case.lengths)])
            options |= {"cu_seqlens": offsets.to(device), "cu_seqlens_cpu": offsets}
        if case.phase == "verify":
            slots = torch.arange(case.tokens, dtype=torch.int32, device=device).view(self.rows)
            accepted = torch.tensor(case.lengths, dtype=torch.int32, device=device)
            options |= {"ssm_state_indices": slots, "num_accepted_tokens": accepted}
        return options

    def new_state(self) -> Tensor:
        case = self.case
        slots = case.tokens if case.phase == "verify" else case.sequences
        dims = (case.key_dim, case.value_dim)
        shape = dims[::-1] if self.options["state_v_first"] else dims
        return self.random(slots, case.value_heads, *shape, dtype=torch.float32)

    def new_histories(self) -> list[Tensor]:
        case = self.case
        return [self.random(case.sequences, width, case.conv_width) for width in self.conv_widths]

    def core(self, qkv: list[Tensor], decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
        case = self.case
        dims = (case.key_dim, case.key_dim, case.value_dim)
        q, k, v = (part.view(*self.rows, -1, dim) for part, dim in zip(qkv, dims, strict=True))
        if case.kind == "kda":
            decay = decay.view(*self.rows, case.value_heads, case.key_dim)
            kernel = chunk_kda if case.phase == "prefill" else fused_recurrent_kda_fwd
        elif case.phase == "prefill":
            kernel = chunk_gated_delta_rule
        else:
            kernel = fused_recurrent_gated_delta_rule_fwd
        output: Tensor = kernel(
            q=q, k=k, v=v, g=decay, beta=beta, initial_state=state, **self.options
        )[0]
        return output

    def convolve(self, x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        output: Tensor
        if self.case.phase == "prefill":
            output, _ = causal_conv1d_fwd(
                x=x,
                weight=weight,
                bias=None,
                residual=None,
                initial_state=history,
                output_final_state=True,
                activation="silu",
            )
        else:
            output, _ = causal_conv1d_update(x=x, cache=history, weight=weight, activation="silu")
        return output

    def mixer(
        self,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        histories: list[Tensor],
        state: Tensor,
    ) -> Tensor:
        inputs = torch.split(qkv, self.conv_widths, -1)
        parts = list(map(self.convolve, inputs, self.filters, histories))
        if self.joined:
            parts = list(torch.split(parts[0], self.qkv_widths, -1))
        mixed = self.core(parts, decay, beta, state)
        activation = "sigmoid" if self.case.kind == "kda" else "swish"
        output: Tensor = rms_norm_gated(
            mixed, gate.view(mixed.shape), self.norm_weight, None, activation
        )
        return output

    def new_layer(self, x: Tensor) -> tuple[Callable[[], Tensor], int]:
        """A call with weights and state of its own, and the bytes of those weights."""
        case = self.case
        is_kda = case.kind == "kda"
        weights: list[Tensor] = []

        def matrix(outputs: int, inputs: int) -> Tensor:
            weights.append(self.random(outputs, inputs) * inputs**-0.5)
            return weights[-1]

        # KDA's decay and gate pass through a low rank. GDN's gate is too large to copy out of a
        # joined product.
        own_gate = not is_kda and not self.joined
        gate_width = case.key_dim if is_kda else 0 if own_gate else self.values
        decay_width = case.key_dim if is_kda else self.decays
        widths = [sum(self.qkv_widths), gate_width, decay_width, case.value_heads]
        first = matrix(sum(widths), case.hidden)
        to_decay = matrix(self.decays, case.key_dim) if is_kda else None
        to_gate = None
        if is_kda or own_gate:
            to_gate = matrix(self.values, case.key_dim if is_kda else case.hidden)
        last = matrix(case.hidden, self.values)
        histories, state = self.new_histories(), self.new_state()

        def forward() -> Tensor:
            qkv, gate, decay, beta = torch.split(linear(x, first), widths, -1)
            decay = decay.contiguous() if to_decay is None else linear(decay, to_decay)
            if to_gate is not None:
                gate = linear(x if own_gate else gate, to_gate)
            mixed = self.mixer(qkv, decay, beta.contiguous(), gate, histories, state)
            return linear(mixed.flatten(2), last)

        return forward, sum(weight.nbytes for weight in weights)

    def calls(self) -> Calls:
        case = self.case
        if case.scope == "layer":
            x = self.random(*self.rows, case.hidden)
            forward, weight_bytes = self.new_layer(x)
            others = range(self.run.copies(case, weight_bytes) - 1)
            return [forward, *(self.new_layer(x)[0] for _ in others)]

        decay, beta = (self.random(*self.rows, width) for width in (self.decays, case.value_heads))
        states = [self.new_state() for _ in range(self.run.copies(case))]
        if case.scope == "core":
            qkv = [self.random(*self.rows, width) for width in self.qkv_widths]
            return [functools.partial(self.core, qkv, decay, beta, state) for state in states]
        packed, gate = (self.random(*self.rows, n) for n in (sum(self.qkv_widths), self.values))
        return [
            functools.partial(self.mixer, packed, decay, beta, gate, self.new_histories(), state)
            for state in states
        ]
