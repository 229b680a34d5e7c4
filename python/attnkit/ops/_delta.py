"""The operations of KDA and GDN. Weights are contiguous float32."""

from __future__ import annotations

from typing import Literal

from attnkit import _core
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
    ring: Written | None = None,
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
        ring: float32, of `ring_shape`, and zero at first. It takes the latest updates, which
            `state` lacks until they are folded in.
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
    ring: Written | None = None,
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


def ring_shape(
    state: Array, *, per_channel: bool, draft_tokens: int = 0, state_order: StateOrder = "value_key"
) -> tuple[int, int, int, int]:
    """The shape of a ring for `state`, on which a sequence can verify 1 + draft_tokens tokens.

    `per_channel` is true for `channel_decay`, as in KDA, and false for `head_decay`.
    """
    options = {"per_channel": per_channel, "draft_tokens": draft_tokens, "state_order": state_order}
    return _core.ring_shape({"state": state, **options})


@operation
def commit(
    batch: Batch,
    *,
    kept: Array,
    ring: Written,
    q_history: Written | None = None,
    k_history: Written | None = None,
    v_history: Written | None = None,
    conv_width: int | None = None,
) -> None:
    """Keeps one path of the drafts that each speculative sequence of `batch` has just verified.

    Args:
        kept: [sequences] int32; 1 + the index of the path's last draft, or 0 to keep none.
        q_history, k_history, v_history: those of the convolutions that took the drafts. The one
            history of a `causal_conv` may be given as any of them.
        conv_width: needed with a history.
    """


@operation
def fold(
    *, slots: Array, state: Written, state_order: StateOrder = "value_key", ring: Written
) -> None:
    """Brings these slots of `state` up to date, and empties their rings. Negative ones are skipped.

    Args:
        slots: [count] int32.
    """
