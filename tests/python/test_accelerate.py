"""Whole models with and without `accelerate`.

transformers lets some padding change its results, so it runs each sequence alone here.
"""

import pickle

import pytest
import torch
from transformers import DynamicCache

import attnkit
from oracle import relative_error
from whole_models import CONFIGS, generate, left_padded, prompt, stock

pytestmark = pytest.mark.filterwarnings("error:attnkit leaves")

LOGIT_LIMIT = 5e-5  # relative L2 error in float32
PROMPTS = [prompt(61), prompt(30, 1), prompt(1, 2)]  # the first goes on into a second page


@pytest.fixture(params=CONFIGS)
def family(request):
    return request.param


def accelerated(family, device="cpu"):
    model = stock(family, device)
    report = attnkit.transformers.accelerate(model)
    assert "model.layers.0" in report.replaced[0]
    return model


def assert_as_alone(result, prompts, original, **options):
    for row, tokens in enumerate(prompts):
        alone = generate(original, left_padded([tokens], original.device), **options)
        new = alone.sequences[0, len(tokens) :].tolist()
        assert result.sequences[row, -len(new) :].tolist() == new
        if "num_beams" not in options:
            logits = torch.stack(result.logits)[:, row]
            assert relative_error(logits, torch.cat(alone.logits)) < LOGIT_LIMIT


def logits_of(model, tokens, **options):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device), **options).logits[0]


def test_two_turns_of_a_padded_batch(family, torch_device):
    model, original = accelerated(family, torch_device), stock(family, torch_device)
    first = generate(model, left_padded(PROMPTS, torch_device))
    assert_as_alone(first, PROMPTS, original)

    # Between the turns lies padding, once the pending token of the first has gone in.
    replies = left_padded([prompt(2, 3), prompt(9, 4), prompt(5, 5)], torch_device)
    ids = torch.cat([first.sequences, replies], 1)
    second = generate(model, ids, past_key_values=first.past_key_values)
    assert_as_alone(second, [row[row != 0].tolist() for row in ids], original)


def test_beam_search(family, torch_device):
    ids = left_padded(PROMPTS[:2], torch_device)
    result = generate(accelerated(family, torch_device), ids, num_beams=3)
    assert_as_alone(result, PROMPTS[:2], stock(family, torch_device), num_beams=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_are_as_accurate_as_before(family, dtype, torch_device):
    model = stock(family, torch_device).to(dtype)
    tokens = prompt(24)  # no longer than index_topk, whose choices rounding would change
    before = logits_of(model, tokens)
    attnkit.transformers.accelerate(model)
    after = logits_of(model, tokens, use_cache=False)
    exact = logits_of(stock(family, torch_device).to(dtype).float(), tokens)
    assert relative_error(after, exact) < 1.25 * relative_error(before, exact)


def test_undo_and_the_weights(family):
    model = stock(family)
    classes = [type(it) for it in model.modules()]
    addresses = {name: it.data_ptr() for name, it in model.state_dict().items()}
    before = logits_of(model, PROMPTS[1])
    report = attnkit.transformers.accelerate(model)
    assert attnkit.transformers.accelerate(model).replaced == report.replaced
    assert not torch.equal(logits_of(model, PROMPTS[1]), before)
    assert {name: it.data_ptr() for name, it in model.state_dict().items()} == addresses
    report.undo()
    assert report.replaced == []
    assert [type(it) for it in model.modules()] == classes
    assert torch.equal(logits_of(model, PROMPTS[1]), before)


def test_changed_weights_take_effect(family):
    model, original = accelerated(family), stock(family)
    logits_of(model, PROMPTS[1])
    model.to(torch.bfloat16).float()
    logits_of(model, PROMPTS[1])
    weights = {name: it * 0.9 for name, it in original.state_dict().items()}
    original.to(torch.bfloat16).float().load_state_dict(weights)
    model.load_state_dict(weights)
    assert (
        relative_error(logits_of(model, PROMPTS[1]), logits_of(original, PROMPTS[1])) < LOGIT_LIMIT
    )


def test_gradients_are_refused(family):
    logits = accelerated(family)(torch.tensor([PROMPTS[1]])).logits
    with pytest.raises(RuntimeError, match="attnkit is for inference only"):
        logits.sum().backward()


def test_the_report():
    report = attnkit.transformers.accelerate(stock("qwen3_5"))
    assert report.replaced == ["model.layers.0.linear_attn"]
    assert repr(report) == (
        "attnkit runs model.layers.0.linear_attn\n"
        "left model.layers.1.self_attn: attnkit has no code for Qwen3_5Attention"
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: module.double(), "does not compute in torch.float64"),
        (lambda module: module.to("meta"), "offloaded"),
        (lambda module: setattr(module, "activation", "relu"), "lacks its activations, relu"),
        (lambda module: setattr(module, "forward", print), "already replaced its forward"),
    ],
)
def test_reasons_to_leave_a_module(change, reason):
    model = stock("qwen3_next")
    change(model.model.layers[0].linear_attn)
    report = attnkit.transformers.accelerate(model)
    assert report.replaced == []
    assert reason in report.skipped["model.layers.0.linear_attn"]


def test_layers_that_share_a_selection_stay_together():
    model = stock("glm_moe_dsa")
    model.model.layers[1].to("meta")
    assert (
        "share selections"
        in attnkit.transformers.accelerate(model).skipped["model.layers.0.self_attn"]
    )


def test_a_model_with_a_device_map():
    model = stock("kimi_linear")
    pytest.importorskip("accelerate").dispatch_model(model, {"": "cpu"}, force_hooks=True)
    before = logits_of(model, PROMPTS[1])
    report = attnkit.transformers.accelerate(model)
    assert 0 < relative_error(logits_of(model, PROMPTS[1]), before) < LOGIT_LIMIT
    report.undo()
    assert torch.equal(logits_of(model, PROMPTS[1]), before)


def test_a_model_can_be_pickled():
    model = accelerated("deepseek_v32")
    copy = pickle.loads(pickle.dumps(model))
    assert torch.equal(logits_of(copy, PROMPTS[1]), logits_of(model, PROMPTS[1]))


def test_either_code_continues_a_delta_rule_cache():
    model, original = accelerated("qwen3_5"), stock("qwen3_5")
    cache, tokens = DynamicCache(config=model.config), prompt(12)
    turns = [(model, 0, 5), (original, 5, 6), (model, 6, 7), (original, 7, 10), (model, 10, 12)]
    pieces = [logits_of(by, tokens[a:b], past_key_values=cache) for by, a, b in turns]
    assert relative_error(torch.cat(pieces), logits_of(original, tokens)) < LOGIT_LIMIT


def test_packed_sequences_do_not_meet():
    module = accelerated("qwen3_next").model.layers[0].linear_attn
    x = torch.randn(1, 12, 64)
    with torch.no_grad():
        packed = module(x, cu_seq_lens_q=torch.tensor([0, 5, 12]))
        apart = torch.cat([module(x[:, :5]), module(x[:, 5:])], 1)
    assert relative_error(packed, apart) < LOGIT_LIMIT


def test_a_static_cache_compiles_whole(torch_device):
    model = accelerated("qwen3_5", torch_device)
    layer = model.model.layers[0].linear_attn
    layer.compile(fullgraph=True, backend="aot_eager")
    ids = left_padded(PROMPTS[:2], torch_device)
    result = generate(model, ids, cache_implementation="static", disable_compile=True)
    assert_as_alone(result, PROMPTS[:2], stock("qwen3_5", torch_device))
