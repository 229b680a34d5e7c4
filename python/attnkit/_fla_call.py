"""Puts a call in the manner of flash-linear-attention to `ops.delta_rule`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit import ops
from attnkit._inference import dense_rows, refuse_gradients

Result = tuple[Tensor, Tensor | None]

_L2_NORM_EPSILON = 1e-6


class Beta(NamedTuple):
    values: Tensor
    sigmoid: bool
    doubled: bool


class State(NamedTuple):
    initial: Tensor | None
    wanted: bool
    values_first: bool


def check(
    qkv: tuple[Tensor, Tensor, Tensor],
    per_head: dict[str, Tensor | None],
    per_channel: dict[str, Tensor | None],
    others: tuple[Tensor | None, ...],
) -> None:
    """What the operation cannot see once the batch and time axes are joined."""
    q, k, v = qkv
    refuse_gradients(*qkv, *per_head.values(), *per_channel.values(), *others)
    if q.ndim != 4 or v.ndim != 4 or k.shape != q.shape or v.shape[:2] != q.shape[:2]:
        raise ValueError(
            "q and k must be [B, T, H, K] and v [B, T, HV, V], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    for tensors, shape in ((per_head, [*v.shape[:3]]), (per_channel, [*v.shape[:3], q.shape[3]])):
        for name, tensor in tensors.items():
            if tensor is not None and list(tensor.shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {list(tensor.shape)}")


def gate(
    decay: Tensor,
    in_kernel: bool,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> dict[str, Any]:
    """Without the gate, a lower bound is only a promise about the decay."""
    if not in_kernel:
        if a_log is not None or dt_bias is not None:
            raise ValueError("A_log and dt_bias have no effect without use_gate_in_kernel")
        return {"decay_gate": "identity"}

    def weights(name: str, tensor: Tensor | None, shape: torch.Size) -> Tensor:
        if tensor is None:
            return decay.new_zeros(shape, dtype=torch.float32)
        if tensor.numel() != shape.numel():
            raise ValueError(f"{name} must have {shape.numel()} values, got {list(tensor.shape)}")
        return tensor.reshape(shape).float().contiguous()

    return {
        "decay_gate": "softplus" if lower_bound is None else "bounded",
        "lower_bound": lower_bound,
        "a_log": weights("A_log", a_log, decay.shape[2:3]),
        "dt_bias": weights("dt_bias", dt_bias, decay.shape[2:]),
    }


def _batch(q: Tensor, cu_seqlens: Tensor | None) -> tuple[ops.Batch, int]:
    blocks, length = q.shape[:2]
    if cu_seqlens is not None and (blocks != 1 or cu_seqlens.ndim != 1):
        raise ValueError(
            f"cu_seqlens must be a list, for a batch of size 1; got shape {list(cu_seqlens.shape)} "
            f"and size {blocks}"
        )
    sequences = blocks if cu_seqlens is None else cu_seqlens.shape[0] - 1
    counting = torch.arange(sequences + 1, dtype=torch.int32, device=q.device)
    offsets = counting * length if cu_seqlens is None else cu_seqlens.to(counting).contiguous()
    return ops.Batch(offsets=offsets, slots=counting[:-1], max_length=length), sequences


def _pool(state: State, sequences: int, q: Tensor, v: Tensor) -> Tensor:
    """The operation updates it in place, and FLA leaves `initial_state` alone."""
    dims = [v.shape[3], q.shape[3]] if state.values_first else [q.shape[3], v.shape[3]]
    shape = [sequences, v.shape[2], *dims]
    if state.initial is None:
        return q.new_zeros(shape, dtype=torch.float32)
    if list(state.initial.shape) != shape:
        raise ValueError(f"initial_state must have shape {shape}, got {list(state.initial.shape)}")
    return state.initial.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _norm(x: Tensor, heads: int) -> Tensor:
    """What the operation divides by, for each value head."""
    squares = x.float().square().sum(3) + _L2_NORM_EPSILON
    return squares.sqrt().repeat_interleave(heads // x.shape[2], 2)


def run(
    qkv: tuple[Tensor, Tensor, Tensor],
    decay: Tensor,
    gating: dict[str, Any],
    beta: Beta,
    state: State,
    scale: float | None,
    normalise: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    q, k, v = qkv
    strength, sigmoid = beta.values, beta.sigmoid
    if beta.doubled and not sigmoid:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if sigmoid and (beta.doubled or not normalise):
        strength, sigmoid = strength.float().sigmoid() * (2 if beta.doubled else 1), False
    factor = 1.0 if scale is None else scale / q.shape[3] ** -0.5
    q_norm = None
    if not normalise:
        # The operation always normalises. A key of norm n writes as the unit key would with the
        # strength beta * n ** 2 and the value v / n.
        if v.dtype == torch.float16:
            raise ValueError("in float16, attnkit needs use_qk_l2norm_in_kernel")
        if v.shape[2] % q.shape[2]:
            raise ValueError(f"v's {v.shape[2]} heads must be a multiple of q's {q.shape[2]}")
        q_norm, k_norm = _norm(q, v.shape[2]), _norm(k, v.shape[2])
        strength, v = strength * k_norm.square(), (v / k_norm[..., None]).to(v.dtype)

    def gate_rows(tensor: Tensor) -> Tensor:
        return (tensor if tensor.dtype == q.dtype else tensor.float()).flatten(0, 1)

    batch, sequences = _batch(q, cu_seqlens)
    pool = _pool(state, sequences, q, v)
    output = v.new_empty(v.shape)
    ops.delta_rule(
        batch,
        q=dense_rows(q.flatten(0, 1)),
        k=dense_rows(k.flatten(0, 1)),
        v=dense_rows(v.flatten(0, 1)),
        head_decay=gate_rows(decay) if decay.ndim == 3 else None,
        channel_decay=dense_rows(gate_rows(decay)) if decay.ndim == 4 else None,
        beta=gate_rows(strength),
        beta_sigmoid=sigmoid,
        state=pool,
        state_order="value_key" if state.values_first else "key_value",
        output=output.flatten(0, 1),
        **gating,
    )
    if q_norm is not None:
        output *= (q_norm * factor)[..., None]
    elif factor != 1:
        output *= factor
    return output, pool if state.wanted else None
