"""What is inside the exported graphs, and that the manager drives them to the right results."""

from collections import Counter

import pytest
import torch

from attnkit.static import Manager, NgramPool, export
from attnkit.static.modules import convert_layer, transform
from attnkit.static.runners import ExecuTorchRunner, OnnxRunner
from oracle import assert_close
from static_models import (
    FORMS,
    PROMPT,
    VOCAB,
    attention_of,
    check_frees_managers,
    feed,
    form_id,
    greedy_tokens,
    layer_case,
    layer_manager,
    model_of,
)

HEADS, KV_HEADS = 4, 2
SOME_FORMS = [FORMS[1], FORMS[2], FORMS[4]]


def promised(form):
    """How many projections and spelled-out attentions a layer has."""
    if form.name == "split":
        return HEADS + 2 * KV_HEADS + 1, HEADS
    return 4, int(form.name == "decomposed")


@pytest.mark.parametrize("form", FORMS, ids=form_id)
def test_a_program_has_the_promised_operators_and_fixed_shapes(form):
    step = layer_manager("qwen3", form=form).steps[1]
    program = export.to_program(convert_layer(attention_of("qwen3"), form), step)
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    names = Counter(str(node.target).split(".")[1] for node in calls)
    projections, attentions = promised(form)
    assert (names["conv2d"], names["linear"]) == (
        (projections, 0) if form.conv else (0, projections)
    )
    assert (names["softmax"], names["matmul"]) == (attentions, 2 * attentions)
    assert names["scaled_dot_product_attention"] == (form.name == "multi_head")
    assert names["where"] == names["amin"] == attentions * form.masked_softmax
    assert not [name for name in names if name.endswith("_")], "it must change nothing in place"
    shapes = [it.meta["val"].shape for it in calls if torch.is_tensor(it.meta.get("val"))]
    assert all(type(size) is int for shape in shapes for size in shape)
    assert max(map(len, shapes)) <= 4
    assert not program.range_constraints
    if form.transposed_keys and form.name == "split":  # the scores take the keys as they are joined
        products = [node for node in calls if "matmul" in str(node.target)]
        assert all("cat" in str(node.args[1].target) for node in products)


@pytest.mark.parametrize("form", SOME_FORMS, ids=form_id)
def test_a_layer_in_onnx(form, tmp_path):
    onnx = pytest.importorskip("onnx")
    options = {"form": form, "step_lengths": 11, "cache_lengths": 8}
    manager = layer_manager("qwen3", **options)
    export.to_onnx(convert_layer(attention_of("qwen3"), form), manager, tmp_path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "step_11.onnx")).graph
    names = Counter(node.op_type for node in graph.node)
    projections, attentions = promised(form)
    assert names["Conv"] == projections * form.conv
    assert names["MatMul"] + names["Gemm"] == 2 * attentions + projections * (not form.conv)
    assert (names["Softmax"], names["Attention"]) == (attentions, form.name == "multi_head")
    assert names["Where"] == names["ReduceMin"] == attentions * form.masked_softmax
    assert [it.name for it in graph.input] == list(manager.steps[0].inputs)
    values = {it.name: it for it in (*graph.input, *graph.value_info, *graph.output)}
    for name in (name for node in graph.node for name in node.output if name):
        dims = values[name].type.tensor_type.shape.dim
        assert all(dim.HasField("dim_value") for dim in dims)
        assert len(dims) <= 4 or form.name == "multi_head"

    x, expected = layer_case("qwen3")
    runner = OnnxRunner(tmp_path)
    for style in ("shift_pointer", "smart_mask"):
        manager = layer_manager("qwen3", style=style, **options)
        assert_close(feed(manager, runner, x), expected, "float32")
    with pytest.raises(ValueError, match="differ in having"):
        runner(layer_manager("qwen3", **options | {"cache_lengths": 9}).prepare(1))
    with pytest.raises(ValueError, match="needs step_1,"):
        runner(layer_manager("qwen3", form=form).prepare(1))


def check_generation(manager, runner):
    manager.prefill(runner, PROMPT[:-1])
    first = manager.decode(runner, PROMPT[-1], 10).tokens
    pool = NgramPool(VOCAB, ngram=3, branches=2)
    rest = manager.decode_lookahead(runner, first[-1], 20, pool=pool, window=2).tokens
    assert first + rest == greedy_tokens("qwen3")


def test_a_whole_model_in_onnx(tmp_path):
    pytest.importorskip("onnx")
    model = transform(model_of("qwen3"), "decomposed")
    manager = Manager(model, step_lengths=[1, 8], cache_lengths=[48, 8])
    export.to_onnx(model, manager, tmp_path)
    runner = OnnxRunner(tmp_path)
    check_generation(manager, runner)
    check_frees_managers(runner, model, step_lengths=1, cache_lengths=[48, 8])


def test_a_whole_model_in_executorch(tmp_path):
    pytest.importorskip("executorch")
    model = transform(model_of("qwen3"), "decomposed")
    manager = Manager(model, step_lengths=[1, 8], cache_lengths=[48, 8], style="smart_mask")
    export.to_executorch(model, manager, tmp_path / "model.pte")
    runner = ExecuTorchRunner(tmp_path / "model.pte")
    check_generation(manager, runner)
    check_frees_managers(runner, model, step_lengths=1, cache_lengths=[48, 8])
    with pytest.raises(ValueError, match=r"is \[1, 49\] in the graph, but \[1, 48\]"):
        runner(Manager(model, step_lengths=1, cache_lengths=[47, 8]).prepare(1))


def test_a_portable_executorch_program_has_the_promised_operators(tmp_path):
    pytest.importorskip("executorch")
    from executorch.exir._serialize._program import deserialize_pte_binary

    form, path = FORMS[1], tmp_path / "layer.pte"
    manager = layer_manager("qwen2", form=form, step_lengths=11)
    export.to_executorch(convert_layer(attention_of("qwen2"), form), manager, path, partitioners=[])
    (plan,) = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    calls = [it.instr_args for it in plan.chains[0].instructions]
    names = Counter(plan.operators[it.op_index].name for it in calls)
    assert (names["aten::convolution"], names["aten::_softmax"]) == promised(form)
    tensors = [it.val for it in plan.values if hasattr(it.val, "shape_dynamism")]
    assert {it.shape_dynamism.name for it in tensors} == {"STATIC"}
    x, expected = layer_case("qwen2")
    assert_close(feed(manager, ExecuTorchRunner(path), x), expected, "float32")
