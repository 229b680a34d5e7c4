"""The paged caches of Inkling, DeepSeek and GLM, and the calls that `accelerate` leaves."""

import copy
import itertools

import pytest
import torch
from transformers import DynamicCache

from oracle import relative_error
from test_accelerate import LOGIT_LIMIT, PROMPTS, accelerated, assert_as_alone, logits_of
from whole_models import generate, left_padded, prompt, stock

pytestmark = pytest.mark.filterwarnings("error:attnkit leaves")


@pytest.fixture(params=["inkling", "deepseek_v32", "glm_moe_dsa"])
def family(request):
    return request.param


def filled(model, tokens):
    cache = DynamicCache(config=model.config)
    logits_of(model, tokens, past_key_values=cache)
    return cache


def positions_held(layer, pool):
    return layer.pools[pool].pages.shape[0] * 64


def test_pools_grow_and_slide(family, torch_device):
    model, tokens = accelerated(family, torch_device), prompt(420)
    cache = DynamicCache(config=model.config)
    cuts = [0, 3, 126, 127, 128, 129, 130, 386, 387, 420]
    pieces = [
        logits_of(model, tokens[a:b], past_key_values=cache) for a, b in itertools.pairwise(cuts)
    ]
    expected = logits_of(stock(family, torch_device), tokens)
    assert relative_error(torch.cat(pieces), expected) < LOGIT_LIMIT
    assert cache.get_seq_length() == 420


def test_a_local_layer_keeps_little_more_than_its_window():
    local, whole = filled(accelerated("inkling"), prompt(600)).layers
    assert positions_held(local, "kv") == positions_held(whole, "conv") == 128
    assert 600 <= positions_held(whole, "kv") <= 704


def test_a_token_caches_576_values():
    owner, sharer = filled(accelerated("glm_moe_dsa"), PROMPTS[1]).layers
    assert {name: it.pages.shape[2] for name, it in owner.pools.items()} == {
        "latent": 576,
        "index": 128,
    }
    assert list(sharer.pools) == ["latent"]
    assert owner.keys is owner.values is None


def test_prompt_lookup_rolls_the_cache_back(family, torch_device):
    model, original = accelerated(family, torch_device), stock(family, torch_device)
    ids = left_padded([list(range(3, 256))], torch_device)  # every token has a wrong draft
    result = generate(model, ids, prompt_lookup_num_tokens=5, max_new_tokens=8)
    assert torch.equal(result.sequences, generate(original, ids, max_new_tokens=8).sequences)


def test_a_window_cannot_be_cropped_unrecorded():
    cache = filled(accelerated("inkling"), prompt(600))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-200)
    assert cache.get_seq_length() == 600


def test_copying_repeating_selecting_and_resetting(family):
    model, original = accelerated(family), stock(family)
    first = generate(model, left_padded(PROMPTS[:2], "cpu"))
    cache = copy.deepcopy(first.past_key_values)
    first.past_key_values.reset()
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 0, 3]))
    ids = first.sequences[[1, 0, 1]]
    result = generate(model, ids, past_key_values=cache)
    assert_as_alone(result, [row[row != 0].tolist() for row in ids], original)
    again = generate(model, left_padded(PROMPTS[1:], "cpu"), past_key_values=first.past_key_values)
    assert_as_alone(again, PROMPTS[1:], original)


def test_additive_masks(family):
    model = accelerated(family)
    model.set_attn_implementation("eager")
    assert_as_alone(generate(model, left_padded(PROMPTS[1:], "cpu")), PROMPTS[1:], stock(family))


def test_an_adapted_projection():
    model, original = accelerated("deepseek_v32"), stock("deepseek_v32")
    for each in (model, original):
        attention = each.model.layers[0].self_attn
        attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    assert (
        relative_error(logits_of(model, PROMPTS[1]), logits_of(original, PROMPTS[1])) < LOGIT_LIMIT
    )


LEFT_CALLS = {
    "both_ways": ({"attention_mask": torch.ones(1, 1, 30, 30).bool()}, "mask does more"),
    "packed": ({"position_ids": torch.arange(30)[None] % 20, "use_cache": False}, "mask does more"),
    "gaps": ({"position_ids": torch.arange(30)[None] * 2}, "position_ids"),
    "weights": ({"output_attentions": True}, "attention weights"),
}


@pytest.mark.parametrize("case", LEFT_CALLS)
def test_other_calls_are_left_to_transformers(case):
    options, reason = LEFT_CALLS[case]
    with pytest.warns(UserWarning, match=reason):
        logits = logits_of(accelerated("glm_moe_dsa"), PROMPTS[1], **options)
    assert torch.equal(logits, logits_of(stock("glm_moe_dsa"), PROMPTS[1], **options))


def test_other_caches_are_left_to_transformers():
    model, original = accelerated("deepseek_v32"), stock("deepseek_v32")
    with pytest.warns(UserWarning, match="not a DynamicCache"):
        result = generate(model, left_padded(PROMPTS[1:], "cpu"), cache_implementation="static")
    assert_as_alone(result, PROMPTS[1:], original)
    with pytest.warns(UserWarning, match="transformers began this cache"):
        logits = logits_of(model, [5], past_key_values=filled(original, PROMPTS[1]))
    assert relative_error(logits, logits_of(original, [*PROMPTS[1], 5])[-1:]) < LOGIT_LIMIT


def test_only_attnkit_continues_its_pages(family):
    model = accelerated(family)
    cache = filled(model, PROMPTS[1])
    with pytest.raises(ValueError, match="only an accelerated model can continue"):
        logits_of(stock(family), [5], past_key_values=cache)
    with pytest.raises(ValueError, match="cannot serve a call if it asks for the attention"):
        logits_of(model, [5], past_key_values=cache, output_attentions=True)
    with pytest.raises(ValueError, match="holds 1 sequences, but the input 2"):
        model(torch.tensor([[5], [6]]), past_key_values=cache)
    assert cache.get_seq_length() == 30
