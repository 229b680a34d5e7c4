"""The operations as Python reaches them. Their arithmetic has its tests in C++."""

import inspect
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import op_calls
from attnkit import ops

NAMES = [name for name in ops.__all__ if name not in {"Batch", "mode", "ring_shape"}]


def run(name, batch, arguments):
    getattr(ops, name)(*([] if batch is None else [batch]), **arguments)


def tensors(arguments):
    return {name: it.clone() for name, it in arguments.items() if isinstance(it, torch.Tensor)}


def after_a_call(name, *setting, **changes):
    batch, arguments = op_calls.build(name, *setting)
    run(name, batch, arguments | changes)
    return tensors(arguments)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.numpy()


@pytest.mark.parametrize("name", NAMES)
def test_the_declaration_is_true(name, torch_device):
    parameters = inspect.signature(getattr(ops, name)).parameters.values()
    given = op_calls.build(name, torch_device)[1]
    before, after = tensors(given), after_a_call(name, torch_device)
    written = {it.name for it in parameters if it.annotation.startswith("Written")}
    assert {
        it for it in before if not torch.equal(before[it], after[it])
    } == written & before.keys()
    defaults = {it.name: it.default for it in parameters if it.name not in {*given, "batch"}}
    assert_same(after_a_call(name, torch_device, **defaults), after)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_numpy_arrays_are_used_in_place(name, dtype):
    batch, arguments = op_calls.build(name, "cpu", dtype)
    batch = batch and ops.Batch(**{key: as_numpy(it) for key, it in vars(batch).items()})
    run(name, batch, {key: as_numpy(it) for key, it in arguments.items()})
    assert_same(tensors(arguments), after_a_call(name, "cpu", dtype))


def test_numpy_needs_no_torch():
    script = """
import sys, numpy as np, attnkit
x, y = np.float32([[1], [2], [3]]), np.empty((3, 1), "f")
batch = attnkit.ops.Batch(offsets=np.int32([0, 3]), slots=np.int32([0]))
history = np.float32([[[5]]])
attnkit.ops.causal_conv(
    batch, input=x, conv_weight=np.float32([[10, 1]]), conv_silu=False, history=history, output=y
)
assert y.ravel().tolist() == [51, 12, 23] and history.item() == 3
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_scores_and_their_selection(torch_device):
    given = op_calls.build("select", torch_device)[1]
    scores = after_a_call("index_scores", torch_device)["scores"]
    keys = given["index_cache"][list(op_calls.TABLE[0])].flatten(0, 1)[: op_calls.CONTEXTS[0]]
    expected = given["index_weights"][4] @ (given["index_q"][4] @ keys.T).relu()
    torch.testing.assert_close(scores[4, :9], expected)
    chosen = after_a_call("select", torch_device)["indices"][4]
    assert chosen.tolist() == sorted(expected.topk(3).indices.tolist())


def test_merging(torch_device):
    after = after_a_call("merge_attention", torch_device)
    shares = after["parts_log_sum_exp"].softmax(0)[..., None]
    torch.testing.assert_close(after["output"], (shares * after["parts"]).sum(0))


def test_a_ring_keeps_the_committed_path(torch_device):
    def rows_of(arguments, rows):
        names = ("q", "k", "v", "head_decay", "beta", "gate", "output")
        return arguments | {name: arguments[name][rows] for name in names}

    def int32(*values):
        return torch.tensor(values, dtype=torch.int32, device=torch_device)

    path = [0, 2, 4]
    plain = rows_of(op_calls.build("delta_mixer", torch_device)[1], path)
    ops.delta_mixer(ops.Batch(offsets=int32(0, 3), slots=int32(2)), **plain)

    given = op_calls.build("delta_mixer", torch_device)[1]
    names = ("q_history", "k_history", "v_history")
    pools = {name: torch.nn.functional.pad(given[name], (0, 0, 0, 5)) for name in names}
    shape = ops.ring_shape(given["state"], per_channel=False, draft_tokens=4)
    pools["ring"] = torch.zeros(shape, device=torch_device)
    tree = ops.Batch(offsets=int32(0, 5), slots=int32(2), parents=int32(-1, 0, 0, 1, 2))
    ops.delta_mixer(tree, **rows_of(given, slice(5)) | pools)
    ops.commit(tree, kept=int32(5), conv_width=4, **pools)
    ops.fold(slots=int32(2), state=given["state"], ring=pools["ring"])
    torch.testing.assert_close(given["output"][path], plain["output"])
    torch.testing.assert_close(given["state"], plain["state"])
    for name in names:
        assert_same(pools[name][:, :3], plain[name])


def test_a_checkpoint_is_the_state_after_that_token(torch_device):
    batch, saving = op_calls.build("delta_rule", torch_device)
    batch.checkpoint_lengths = batch.offsets.new_tensor([[3], [0]])
    batch.checkpoint_slots = batch.offsets.new_tensor([[1], [-1]])
    ops.delta_rule(batch, **saving)
    batch, short = op_calls.build("delta_rule", torch_device)
    batch.live_tokens = 3
    ops.delta_rule(batch, **short)
    torch.testing.assert_close(saving["state"][1], short["state"][2])


def test_validation_finds_a_bad_slot_and_writes_nothing(torch_device):
    batch, arguments = op_calls.build("delta_rule", torch_device)
    before = tensors(arguments)
    with ops.mode(validate=True):
        ops.delta_rule(batch, **arguments)
    batch.slots[1] = 3
    with pytest.raises(ValueError, match="but the pool has 3"), ops.mode(validate=True):
        ops.delta_rule(batch, **arguments)
    assert_same(tensors(arguments), before)
    assert not torch.equal(after_a_call("delta_rule", torch_device)["state"], before["state"])


def test_the_invariant_mode_gives_a_decode_the_same_bits_in_any_batch(torch_device):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 64, 1, 64, 128, generator=generator).half().to(torch_device)
    q = torch.randn(200, 8, 128, generator=generator).half().to(torch_device)

    def first_of(count):
        numbers = torch.arange(256, dtype=torch.int32, device=torch_device)
        batch = ops.Batch(
            offsets=numbers[: count + 1],
            context_lengths=numbers.new_full([count], 4096),
            kv_pages=numbers[:64].repeat(count, 1),
            max_length=1,
        )
        result = {"output": torch.empty_like(q[:count])}
        result["log_sum_exp"] = q.new_empty(count, 8, dtype=torch.float32)
        ops.paged_attention(batch, q=q[:count], keys=keys, values=values, scale=0.1, **result)
        return [rows[0] for rows in result.values()]

    with ops.mode(batch_invariant=True):
        assert_same(first_of(200), first_of(1))


def test_all_compile_into_one_graph(torch_device):
    calls = [op_calls.build(name, torch_device) for name in NAMES]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run_all(calls):
        for name, call in zip(NAMES, calls, strict=True):
            run(name, *call)

    run_all(calls)
    for name, (_, arguments) in zip(NAMES, calls, strict=True):
        assert_same(tensors(arguments), after_a_call(name, torch_device))


@pytest.mark.slow
def test_inductor_updates_a_pool_in_place(torch_device):
    from torch._inductor.utils import run_and_get_code

    batch, arguments = op_calls.build("delta_mixer", torch_device)
    compiled = torch.compile(lambda: ops.delta_mixer(batch, **arguments), fullgraph=True)
    _, (code,) = run_and_get_code(compiled)
    assert_same(tensors(arguments), after_a_call("delta_mixer", torch_device))
    assert not re.search(r"empty_strided\w*\(", code)  # it allocates nothing


@pytest.mark.parametrize("name", NAMES)
def test_a_cuda_graph_replays_the_call(name, gpu):
    """A capture also fails unless the call keeps to the current stream, and does not wait."""
    expected = after_a_call(name, gpu, torch.bfloat16)
    batch, arguments = op_calls.build(name, gpu, torch.bfloat16)
    before = tensors(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(name, batch, arguments)
    assert_same(tensors(arguments), before)
    graph.replay()
    assert_same(tensors(arguments), expected)


def read_only(shape):
    return np.broadcast_to(np.zeros(shape, "f"), shape)


BAD_CALLS = {
    "missing": ({"beta": None}, "delta_rule: beta is missing"),
    "shape": ({"beta": torch.zeros(7, 3)}, r"beta must be \[tokens=7, value_heads=4\]"),
    "list": ({"a_log": [0.0] * 4}, "a_log must be a NumPy array or .* got list"),
    "complex": ({"a_log": torch.zeros(4, dtype=torch.cfloat)}, "a_log has the .* torch.complex64"),
    "text": ({"a_log": np.array(["a"] * 4)}, "a_log has the unsupported type <U1"),
    "meta": ({"a_log": torch.zeros(4, device="meta")}, "a_log must be"),
    "sparse": ({"a_log": torch.ones(4).to_sparse()}, "a_log must be a dense tensor"),
    "negated": ({"beta": torch.full((7, 4), 1j).conj().imag}, "beta is a negated view"),
    "reversed": ({"a_log": np.zeros(4, "f")[::-1]}, "a_log must not have a negative stride"),
    "byte_order": ({"a_log": np.zeros(4, ">f")}, "a_log must have this machine's byte order"),
    "axes": ({"a_log": torch.zeros([1] * 7)}, "a_log has 7 axes"),
    "read_only": ({"output": read_only((7, 4, 16))}, "output is written, but .* read-only"),
    "word": ({"state_order": "vk"}, "state_order must be 'value_key' or 'key_value', got 'vk'"),
    "flag": ({"beta_sigmoid": "no"}, "beta_sigmoid must be True or False"),
    "number": ({"lower_bound": "low"}, "lower_bound must be a number"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_refused_call_changes_nothing(case):
    changes, message = BAD_CALLS[case]
    batch, arguments = op_calls.build("delta_rule")
    before = tensors(arguments)
    with pytest.raises(ValueError, match=message):
        ops.delta_rule(batch, **arguments | changes)
    assert_same(tensors(arguments), before)


def test_ordinary_tensors_are_not_asked_for_their_sign(monkeypatch):
    # Asking releases the GIL, and torch then aborts a daemon thread's process at shutdown.
    batch, arguments = op_calls.build("delta_rule")
    asked = []
    monkeypatch.setattr(torch.Tensor, "is_neg", lambda tensor: asked.append(tensor) or False)
    ops.delta_rule(batch, **arguments)
    assert not asked
    ops.delta_rule(batch, **arguments | {"beta": torch.full((7, 4), 1j).imag})
    assert len(asked) == 1


def test_wrong_batches_and_unknown_arguments():
    batch, arguments = op_calls.build("delta_rule")
    with pytest.raises(TypeError, match="unexpected argument 'gamma'"):
        ops.delta_rule(batch, **arguments, gamma=1)
    with pytest.raises(ValueError, match="batch must be a Batch, got list"):
        ops.delta_rule([0, 7], **arguments)
    batch.max_length = 1.5
    with pytest.raises(ValueError, match="max_length must be an integer"):
        ops.delta_rule(batch, **arguments)


def test_tensors_on_two_devices_are_refused(gpu):
    batch, arguments = op_calls.build("delta_rule", gpu)
    with pytest.raises(ValueError, match="beta must be on cuda:0"):
        ops.delta_rule(batch, **arguments | {"beta": arguments["beta"].cpu()})
