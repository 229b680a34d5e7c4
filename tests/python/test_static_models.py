"""Whole models under the manager: the transform, prefill, decoding and lookahead."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from attnkit.static import Manager, NgramPool
from attnkit.static.modules import StaticAttention, transform
from attnkit.static.runners import NativeRunner, TorchRunner
from oracle import assert_close
from static_models import (
    FAMILIES,
    FORMS,
    PROMPT,
    VOCAB,
    check_frees_managers,
    form_id,
    greedy_tokens,
    model_of,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTS = {"onnx": "onnxruntime", "executorch": "executorch"}


def prefilled(family="qwen2", **options):
    model = model_of(family)
    manager = Manager(model.config, **{"step_lengths": [1, 12], "cache_lengths": 50} | options)
    runner = NativeRunner(model)
    manager.prefill(runner, PROMPT[:-1])
    return manager, runner


@pytest.mark.parametrize("form", FORMS, ids=form_id)
def test_a_transformed_model_gives_the_same_outputs(form):
    model = model_of("qwen3")
    static = transform(model, form)
    assert not any(isinstance(module, StaticAttention) for module in model.modules())
    tokens = torch.tensor([PROMPT, PROMPT[::-1]])
    padding = torch.ones_like(tokens)
    padding[1, :3] = 0
    assert_close(static(tokens).logits, model(tokens).logits, "float32")
    assert_close(*(it(tokens, padding).logits[:, 3:] for it in (static, model)), "float32")
    generated = static.generate(tokens[:1], max_new_tokens=8, do_sample=False)
    assert generated[0, -8:].tolist() == greedy_tokens("qwen3")[:8]

    manager = Manager(static, step_lengths=4, cache_lengths=[16, 8], batch=2)
    logits = manager.prefill(TorchRunner(static), tokens, all_logits=True)
    assert_close(logits, model(tokens).logits, "float32")


def test_a_transform_in_place_reaches_any_depth_and_touches_nothing_else():
    model = copy.deepcopy(model_of("llama"))
    mlp, outer = model.model.layers[0].mlp, torch.nn.Sequential(torch.nn.Sequential(model))
    assert transform(outer, inplace=True) is outer
    assert model.model.layers[0].mlp is mlp
    assert [it.index for it in model.modules() if isinstance(it, StaticAttention)] == [0, 1]

    model.model.layers[1].self_attn.step.index = 0
    with pytest.raises(ValueError, match="two layers have the index 0"):
        Manager(model, step_lengths=1, cache_lengths=1)
    with pytest.raises(ValueError, match="no static attention layer"):
        Manager(model_of("llama"), step_lengths=1, cache_lengths=1)
    with pytest.raises(ValueError, match="has no LlamaAttention"):
        transform(model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("style", ["shift_pointer", "smart_mask"])
def test_native_layers_give_the_greedy_tokens_plainly_and_with_lookahead(family, style):
    slots = [50, 8 if family == "qwen3" else 43]
    manager, runner = prefilled(family, style=style, cache_lengths=slots)
    plain = manager.decode(runner, PROMPT[-1], 30)
    assert (plain.tokens, plain.reason, plain.steps) == (greedy_tokens(family), "max_tokens", 30)
    assert len(set(plain.tokens)) > 2

    manager.reset()
    manager.prefill(runner, PROMPT[:-1])
    pool = NgramPool(VOCAB, ngram=3, branches=4)
    pool.add(plain.tokens)
    ahead = manager.decode_lookahead(runner, PROMPT[-1], 30, pool=pool, window=2)
    assert ahead.tokens == plain.tokens
    assert ahead.steps < 25
    assert manager.position == len(PROMPT) + 29


@pytest.mark.parametrize("runner", [NativeRunner, lambda model: TorchRunner(transform(model))])
def test_only_the_last_logits(runner):
    model = model_of("llama")
    manager = Manager(model.config, step_lengths=4, cache_lengths=16, last_logits_only=True)
    expected = model(torch.tensor([PROMPT])).logits[0, -1]
    assert_close(manager.prefill(runner(model), PROMPT), expected, "float32")


def test_callbacks_and_stop_tokens():
    expected = greedy_tokens("qwen2")
    manager, runner = prefilled()
    streamed = []
    result = manager.decode(
        runner, PROMPT[-1], 30, stop_tokens={expected[2]}, on_token=streamed.append
    )
    assert result.tokens == streamed == expected[: expected.index(expected[2]) + 1]
    assert result.reason == "stop_token"
    for no in (False, np.False_, torch.tensor(False)):
        assert manager.decode(runner, 0, 30, on_token=lambda _, no=no: no).reason == "callback"
    assert manager.decode(runner, 0, 2, on_token=lambda _: 0).reason == "max_tokens"
    assert manager.decode(runner, 0, 2, sampler=lambda it: len(it) - 1).tokens == [VOCAB - 1] * 2
    assert manager.decode(runner, 0, 99, sampler=np.argmin).reason == "capacity"


@pytest.mark.parametrize("lookahead", [False, True])
def test_decoding_resumes_from_the_token_whose_callback_raised(lookahead):
    expected, streamed = greedy_tokens("qwen2"), []

    def interrupt(token):
        streamed.append(token)
        if len(streamed) == 6:
            raise KeyboardInterrupt

    manager, runner = prefilled()
    pool = NgramPool(VOCAB, ngram=4, branches=3)
    pool.add(expected)
    decode = partial(manager.decode_lookahead, pool=pool, window=0) if lookahead else manager.decode
    with pytest.raises(KeyboardInterrupt):
        decode(runner, PROMPT[-1], 30, on_token=interrupt)
    assert streamed + decode(runner, streamed[-1], 24).tokens == expected


def test_a_runner_keeps_no_manager_alive():
    static = transform(model_of("llama"))
    check_frees_managers(TorchRunner(static), static, step_lengths=1, cache_lengths=4)


def test_mask_values_that_a_runner_would_misread_are_refused():
    model = model_of("llama")
    options = {"step_lengths": 4, "cache_lengths": 16}
    for runner in (NativeRunner(model), TorchRunner(transform(model))):
        with pytest.raises(ValueError, match="needs mask_visible=0"):
            Manager(model.config, mask_visible=1, mask_hidden=0, **options).prefill(runner, PROMPT)
    with pytest.raises(ValueError, match="mask_hidden must be negative"):
        Manager(model.config, mask_hidden=1, **options).prefill(runner, PROMPT)


def test_attention_that_computes_something_else_is_refused():
    model = copy.deepcopy(model_of("llama"))
    model.model.layers[1].self_attn.scaling = 1.0
    with pytest.raises(ValueError, match="the scaling must be"):
        transform(model)
    model.config.is_causal = False
    with pytest.raises(ValueError, match="always causal"):
        transform(model)
    with pytest.raises(ValueError, match="always causal"):
        NativeRunner(model)


def test_the_original_context_at_the_top_of_a_config_wins():
    fields = model_of("llama").config.to_dict() | {"original_max_position_embeddings": 150}
    cos = Manager(fields, step_lengths=64, cache_lengths=0).prepare(64).inputs["cos"]
    model = transformers.LlamaModel(transformers.LlamaConfig(**copy.deepcopy(fields)))
    expected, _ = model.rotary_emb(torch.zeros(1), torch.arange(64)[None])
    assert_close(cos, expected[0], "float32")


def test_errors_leave_the_state_as_it_was():
    manager, runner = prefilled(cache_lengths=20)

    def broken(step):
        raise KeyError("from the model")

    pool = NgramPool(VOCAB, ngram=4, branches=4)
    for call, error, message in [
        (lambda: manager.prefill(runner, []), ValueError, "the prompt is empty"),
        (lambda: manager.prefill(runner, PROMPT), ValueError, "cache full"),
        (lambda: manager.prefill(runner, [0.5]), ValueError, "of integers"),
        (lambda: manager.prefill(runner, [[1], [2]]), ValueError, "a batch of 1"),
        (lambda: manager.decode(runner, VOCAB, 1), ValueError, "from 0 to 11"),
        (lambda: manager.decode(runner, 0, 1, sampler=str), ValueError, "must be an integer"),
        (lambda: manager.decode(runner, 0, 1, stop_tokens=2), ValueError, "stop_tokens must be"),
        (lambda: manager.decode(broken, 0, 1), KeyError, "from the model"),
        (
            lambda: manager.decode_lookahead(runner, 0, 1, pool=pool, window=0),
            ValueError,
            "13 rows",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert manager.decode(runner, PROMPT[-1], 5).tokens == greedy_tokens("qwen2")[:5]


@pytest.mark.parametrize(
    "runtime", ["native", *(pytest.param(it, marks=pytest.mark.slow) for it in EXPORTS)]
)
def test_the_example_on_a_real_model(runtime):
    pytest.importorskip(EXPORTS.get(runtime, "torch"))
    try:
        folder = huggingface_hub.snapshot_download(
            REAL_MODEL, allow_patterns=["*.json", "*.jinja", "model.safetensors"]
        )
    except (OSError, ValueError, httpx.HTTPError) as error:  # a proxy may give any of them
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    command = [sys.executable, EXAMPLE, "--model", folder, "--runtime", runtime, "--tokens", "12"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "[lookahead: 12 tokens in" in output
    assert "The tokens equal the greedy tokens of transformers." in output
