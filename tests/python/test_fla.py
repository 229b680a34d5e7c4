"""The stand-ins for flash-linear-attention and FlashMLA, against the formulas in their manuals."""

import itertools

import pytest
import torch
from torch.nn import functional

from attnkit import fla
from attnkit.flash_mla import flash_mla_sparse_fwd
from oracle import assert_close

BLOCKS, LENGTH, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 19, 2, 4, 32, 16
NORMALISED = {"use_qk_l2norm_in_kernel": True}
CASES = {
    "raw_keys": {},
    "normalised": NORMALISED,
    "scaled": NORMALISED | {"scale": 0.7},
    "from_a_state": NORMALISED | {"initial_state": (BLOCKS, HEADS, KEY_DIM, VALUE_DIM)},
    "values_first": {"initial_state": (BLOCKS, HEADS, VALUE_DIM, KEY_DIM), "state_v_first": True},
    "ragged": NORMALISED | {"cu_seqlens": [0, 3, 3, 19], "initial_state": (3, 4, 32, 16)},
    "gates": NORMALISED | {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True},
    "negative": NORMALISED | {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
    "bounded": NORMALISED | {"use_gate_in_kernel": True, "lower_bound": -5.0},
}


def make_call(name, options, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    tokens = (1 if "cu_seqlens" in options else BLOCKS, LENGTH)
    decay = (HEADS, KEY_DIM) if name.endswith("kda") else (HEADS,)
    call = {
        "q": torch.randn(*tokens, KEY_HEADS, KEY_DIM).to(dtype),
        "k": (torch.randn(*tokens, KEY_HEADS, KEY_DIM) / 6).to(dtype),
        "v": torch.randn(*tokens, VALUE_DIM, HEADS).to(dtype).mT,
        "g": -torch.rand(*tokens, *decay) / 4,
        "beta": torch.rand(*tokens, HEADS).to(dtype),
        "output_final_state": True,
        **options,
    }
    if "initial_state" in options:
        call["initial_state"] = torch.randn(options["initial_state"])
    if "cu_seqlens" in options:
        call["cu_seqlens"] = torch.tensor(options["cu_seqlens"])
    if options.get("use_gate_in_kernel"):
        call |= {"A_log": torch.randn(HEADS) - 1, "dt_bias": torch.randn(decay).flatten()}
    return {key: it.to(device) if torch.is_tensor(it) else it for key, it in call.items()}


def recurrence(call):
    call = {key: it.cpu().double() if torch.is_tensor(it) else it for key, it in call.items()}
    q, k, v, g, beta = (call[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta"))
    g = g.reshape(len(g), HEADS, -1)
    if call.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (q, k))
    if call.get("use_gate_in_kernel"):
        rate, g = call["A_log"].exp()[:, None], g + call["dt_bias"].view(HEADS, -1)
        bound = call.get("lower_bound")
        g = bound * (rate * g).sigmoid() if bound else -rate * functional.softplus(g)
    if call.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if call.get("allow_neg_eigval") else 1)
    bounds = call.get("cu_seqlens", torch.arange(BLOCKS + 1) * LENGTH).long().tolist()
    final = call.get("initial_state", q.new_zeros(BLOCKS, HEADS, KEY_DIM, VALUE_DIM)).clone()
    output = torch.empty_like(v)
    states = final.mT if call.get("state_v_first") else final
    for state, (begin, end) in zip(states, itertools.pairwise(bounds), strict=True):
        for t in range(begin, end):
            state *= g[t, :, :, None].exp()
            update = beta[t, :, None] * (v[t] - (k[t, :, :, None] * state).sum(1))
            state += k[t, :, :, None] * update[:, None]
            output[t] = (q[t, :, :, None] * state).sum(1) * call.get("scale", KEY_DIM**-0.5)
    return output.reshape(call["v"].shape), final


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "case"),
    [
        pair
        for pair in itertools.product(fla.__all__, CASES)
        if pair[1] != "bounded" or "kda" in pair[0]
    ],
)
def test_against_the_recurrence(name, case, dtype, torch_device):
    call = make_call(name, CASES[case], torch_device, getattr(torch, dtype))
    output, state = getattr(fla, name)(**call)
    expected_output, expected_state = recurrence(call)  # so the call must leave its inputs alone
    assert (output.dtype, state.dtype) == (call["v"].dtype, torch.float32)
    assert_close(output, expected_output, dtype)
    assert_close(state, expected_state, dtype, "state")


def test_the_recurrent_gdn_has_optional_gates():
    call = make_call("kda", NORMALISED)
    q, k, v, g, beta = (call[name] for name in ("q", "k", "v", "g", "beta"))
    output, state = fla.fused_recurrent_gated_delta_rule(q, k, v, gk=g, beta=beta, **NORMALISED)
    assert state is None
    assert_close(output, recurrence(call)[0], "float32")
    output, _ = fla.fused_recurrent_gated_delta_rule(q, k, v, **NORMALISED)
    assert_close(output, recurrence(call | {"g": g * 0, "beta": beta**0})[0], "float32")


def test_it_compiles(torch_device):
    call = make_call("chunk_kda", CASES["ragged"], torch_device)
    compiled = torch.compile(fla.chunk_kda, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**call), fla.chunk_kda(**call), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("chunk_kda", {"cp_context": object()}, ValueError, "not support cp_context"),
        ("chunk_kda", {"return_intermediate_states": True}, ValueError, "return_intermediate"),
        ("chunk_kda", {"head_first": True}, TypeError, "head_first"),
        ("chunk_kda", {"A_log": torch.zeros(HEADS)}, ValueError, "no effect without"),
        ("chunk_kda", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid"),
        ("chunk_kda", {"cu_seqlens": torch.tensor([0, 38])}, ValueError, "batch of size 1"),
        ("chunk_kda", {"beta": torch.zeros(LENGTH, BLOCKS, HEADS)}, ValueError, "beta must have"),
        ("chunk_kda", {"initial_state": torch.zeros(2, 4, 16, 32)}, ValueError, "initial_state"),
        ("chunk_kda", {"beta": torch.ones(2, 19, 4).requires_grad_()}, RuntimeError, "inference"),
        ("fused_recurrent_gated_delta_rule", {"gv": torch.zeros(1)}, ValueError, "not support gv"),
        ("fused_recurrent_gated_delta_rule", {"gk": torch.zeros(1)}, ValueError, "with gk"),
    ],
)
def test_what_is_not_supported_raises(name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(fla, name)(**make_call(name, {}) | changes)


@pytest.mark.parametrize("extras", [False, True])
def test_sparse_prefill(extras, dtype, torch_device):
    torch.manual_seed(0)
    q, kv = (torch.randn(it).to(getattr(torch, dtype)) for it in [(5, 64, 576), (90, 1, 576)])
    indices = torch.stack([torch.randperm(128) - 9 for _ in q]).int()  # some lie outside kv
    indices[3] = -1
    sink, lengths = torch.randn(64) + 4, torch.tensor([128, 7, 64, 100, 0], dtype=torch.int32)
    given = {"attn_sink": sink.to(torch_device), "topk_length": lengths.to(torch_device)}
    tensors = (it.to(torch_device) for it in (q, kv, indices[:, None]))
    output, _, log_sum_exp = flash_mla_sparse_fwd(*tensors, 0.05, **given if extras else {})

    counts = (indices >= 0) & (indices < len(kv))
    if extras:
        counts &= torch.arange(128) < lengths[:, None]
    keys = kv[indices.clamp(0, len(kv) - 1), 0].double()
    logits = (0.05 * q.double() @ keys.mT).masked_fill(~counts[:, None], -torch.inf)
    total = logits.logsumexp(2)
    weights = (logits - (total.logaddexp(sink.double()) if extras else total)[..., None]).exp()
    assert_close(output, weights.nan_to_num() @ keys[:, :, :512], dtype)
    expected = total.masked_fill(total.isinf(), torch.inf).float()
    torch.testing.assert_close(log_sum_exp.cpu(), expected, rtol=1e-3, atol=0)


def test_sparse_prefill_has_one_kv_head():
    with pytest.raises(ValueError, match=r"kv \[s_kv, 1, d_qk\]"):
        flash_mla_sparse_fwd(
            torch.zeros(1, 2, 576), torch.zeros(4, 2, 576), torch.zeros(1, 2, 4), 1
        )
