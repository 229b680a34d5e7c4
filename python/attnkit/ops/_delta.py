"""The operations of KDA and GDN. Weights are contiguous float32."""

from __future__ import annotations

from typing import Literal

from attnkit.ops._batch import Array, Batch, Written
from attnkit.ops._declare import operation

DecayGate = Literal["identity", "softplus", "bounded"]
StateOrder = Literal["value_key", "key_value"]
GateActivation = Literal["silu", "sigmoid"]


@operation
def causal_conv(
    batch: Batch,
    *,
    input: Array,
    conv_weight: Array,
    conv_bias: Array | None = None,
    conv_silu: bool = True,
    history: Written,
    output: Written,
) -> None:
    """A depthwise causal convolution over each sequence.

    Args:
        input, output: [tokens, channels].
        conv_weight: [channels, width]; the last tap meets the current token.
        conv_bias: [channels].
        history: [slots, width - 1 + drafts, channels], any strides: raw inputs, oldest first.
    """


@operation
def delta_rule(
    batch: Batch,
    *,
    q: Array,
    k: Array,
    v: Array,
    head_decay: Array | None = None,
    channel_decay: Array | None = None,
    decay_gate: DecayGate = "softplus",
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    beta: Array,
    beta_sigmoid: bool = True,
    state: Written,
    state_order: StateOrder = "value_key",
    output: Written,
) -> None:
    """The gated delta rule. It L2-normalises q and k, and scales q by key_dim ** -0.5.

    Args:
        q, k: [tokens, key_heads, key_dim].
        v, output: [tokens, value_heads, value_dim].
        head_decay: [tokens, value_heads], as in GDN; or else give
        channel_decay: [tokens, value_heads, key_dim], as in KDA.
        decay_gate: what makes a log-decay of that input x. "identity" takes x, "softplus"
            -exp(a_log) * softplus(x + dt_bias), and "bounded"
            lower_bound * sigmoid(exp(a_log) * (x + dt_bias)).
        a_log: [value_heads].
        dt_bias: [value_heads] or [value_heads, key_dim], like the decay.
        beta: [tokens, value_heads]; without `beta_sigmoid` the write strength itself, from 0 to 2.
        state: [slots, value_heads, value_dim, key_dim]; with "key_value" the last two swap.
    """


@operation
def gated_norm(
    *,
    input: Array,
    gate: Array,
    norm_weight: Array,
    epsilon: float = 1e-6,
    gate_activation: GateActivation = "silu",
    output: Written,
) -> None:
    """norm_weight * input / sqrt(mean(input ** 2) + epsilon) * gate_activation(gate), per head.

    Args:
        input, gate, output: [tokens, heads, dim]. The output may be the input.
        norm_weight: [dim].
    """


@operation
def delta_mixer(
    batch: Batch,
    *,
    q: Array,
    k: Array,
    v: Array,
    conv_weight: Array,
    conv_bias: Array | None = None,
    conv_silu: bool = True,
    q_history: Written,
    k_history: Written,
    v_history: Written,
    head_decay: Array | None = None,
    channel_decay: Array | None = None,
    decay_gate: DecayGate = "softplus",
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    beta: Array,
    beta_sigmoid: bool = True,
    state: Written,
    state_order: StateOrder = "value_key",
    gate: Array,
    norm_weight: Array,
    epsilon: float = 1e-6,
    gate_activation: GateActivation = "silu",
    output: Written,
) -> None:
    """`causal_conv` of q, k and v, `delta_rule` and `gated_norm`, fused where that is faster.

    The filter's channels are all of q's, then k's, then v's. The three histories may be slices of
    one pool.
    """
