"""The delta-rule functions of flash-linear-attention 0.6, forward only, on the CPU or a GPU.

Replace `from fla.ops.kda import chunk_kda` by `from attnkit.fla import chunk_kda`. A chunked
function and its recurrent twin run the same operation, which chooses its kernels by the lengths.
"""

from torch import Tensor

from attnkit._fla_call import Beta, Result, State, check, gate, run
from attnkit._inference import refuse

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """As `fused_recurrent_kda`. The arguments that only tune FLA's kernels change nothing here."""
    refuse(return_intermediate_states=return_intermediate_states, cp_context=cp_context)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate with use_gate_in_kernel needs a lower_bound")
    return fused_recurrent_kda(
        q,
        k,
        v,
        g,
        beta,
        A_log,
        dt_bias,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
        state_v_first,
        cu_seqlens,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """The gated delta rule with a decay for each key channel: `g` is [B, T, HV, K].

    q and k are [B, T, H, K], v and the output [B, T, HV, V], beta [B, T, HV], and the states
    [sequences, HV, K, V]. Returns the output, and the final state or None.
    """
    check((q, k, v), {"beta": beta}, {"g": g}, (A_log, dt_bias, initial_state))
    return run(
        (q, k, v),
        g,
        gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        Beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        State(initial_state, output_final_state, state_v_first),
        scale,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """As `fused_recurrent_gated_delta_rule`, with the same tuning arguments as `chunk_kda`."""
    refuse(return_intermediate_states=return_intermediate_states, cp_context=cp_context)
    return fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g,
        None,
        None,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        state_v_first,
        cu_seqlens,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """As `fused_recurrent_kda`, with a decay for each head in `g`, [B, T, HV], or that in `gk`."""
    refuse(gv=gv, **{"g together with gk": g is not None and gk is not None})
    check((q, k, v), {"beta": beta, "g": g}, {"gk": gk}, (A_log, dt_bias, initial_state))
    if use_gate_in_kernel and (g is None or A_log is None):
        raise ValueError("use_gate_in_kernel needs g and A_log")
    decay = gk if gk is not None else g if g is not None else v.new_zeros(v.shape[:3])
    strength = v.new_ones(v.shape[:3]) if beta is None else beta
    return run(
        (q, k, v),
        decay,
        gate(decay, use_gate_in_kernel, A_log, dt_bias, None),
        Beta(strength, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        State(initial_state, output_final_state, state_v_first),
        scale,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
    )
