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

NAMES = [name for name in ops.__all__ if name != "Batch"]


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
