"""One Llama or Qwen layer, native and in every torch form, against its transformers module."""

import copy

import numpy as np
import pytest
import torch

import attnkit
from attnkit import static
from attnkit.static.modules import convert_layer
from attnkit.static.runners import TorchRunner
from oracle import assert_close, relative_error
from static_models import (
    FAMILIES,
    FORMS,
    INDEX,
    attention_of,
    feed,
    form_id,
    layer_case,
    layer_manager,
    model_of,
)

every_family = pytest.mark.parametrize("family", FAMILIES)
both_styles = pytest.mark.parametrize("style", ["shift_pointer", "smart_mask"])


def native(layer):
    def run(step):
        step.outputs["y"][...] = layer(step.inputs["x"], step.layer(INDEX))

    return run


@every_family
@both_styles
def test_the_native_step(family, style, device, dtype):
    x, expected = layer_case(family)
    layer = static.load_layer(model_of(family), INDEX, device=device, dtype=dtype)
    slots = 8 if family == "qwen3" else 40
    manager = layer_manager(family, style=style, dtype=dtype, cache_lengths=slots)
    assert_close(feed(manager, native(layer), x), expected, dtype)


@every_family
def test_ragged_batches_over_pages(family, device, dtype, tmp_path):
    x, expected = layer_case(family)
    model_of(family).save_pretrained(tmp_path)
    layer = attnkit.load_layer(tmp_path, index=INDEX, device=device, dtype=dtype)
    assert layer.kind == "static"
    cache = layer.new_cache(sequences=2, tokens=40, page_size=4)
    for lengths in ([25, 1], [1, 0], [1, 1], [13, 38]):
        rows = [slice(done, done + n) for done, n in zip(cache.lengths, lengths, strict=True)]
        y = layer(np.concatenate([x[0, rows[0]], x[1, rows[1]]]), cache, lengths)
        assert_close(y, np.concatenate([expected[0, rows[0]], expected[1, rows[1]]]), dtype)
    assert len(cache.state(0)["keys"]) == (8 if family == "qwen3" else 40)


@every_family
@both_styles
@pytest.mark.parametrize("form", FORMS, ids=form_id)
def test_every_torch_form(family, style, form):
    x, expected = layer_case(family)
    runner = TorchRunner(convert_layer(attention_of(family), form))
    manager = layer_manager(family, style=style, form=form)
    assert_close(feed(manager, runner, x), expected, "float32")


@pytest.mark.parametrize("form", FORMS[::2], ids=form_id)
def test_a_step_without_a_cache_in_bfloat16(form):
    x, expected = layer_case("qwen2")
    runner = TorchRunner(convert_layer(attention_of("qwen2"), form).bfloat16())
    manager = layer_manager("qwen2", form=form, step_lengths=40, cache_lengths=0, dtype="bfloat16")
    assert list(manager.steps[0].inputs) == ["x", "cos", "sin", "mask_c0"]
    error = np.abs(feed(manager, runner, x, [40]).astype(float) - expected).max()
    assert error < 4e-2 * np.abs(expected).max()


@pytest.mark.parametrize("layout", ["half_split", "interleaved"])
def test_torch_and_native_agree_on_interleaved_weights_normed_after_rope(layout):
    x, usual = layer_case("qwen3")
    options = {"weight_layout": "interleaved", "norm_after_rope": True}
    form = static.Form(rope_layout=layout)
    module = convert_layer(attention_of("qwen3"), form, **options)
    layer = static.load_layer(model_of("qwen3"), INDEX, rope_layout=layout, **options)
    managers = [layer_manager("qwen3", form=form) for _ in range(2)]
    y = feed(managers[0], native(layer), x)
    assert_close(feed(managers[1], TorchRunner(module), x), y, "float32")
    assert_close(*(it.steps[0].layer(INDEX).keys for it in managers), "float32")
    assert relative_error(y, usual) > 0.1


def test_the_norm_module_can_be_replaced():
    x, expected = layer_case("qwen3")
    module = convert_layer(attention_of("qwen3"), norm=torch.nn.RMSNorm)
    assert type(module.k_norm) is torch.nn.RMSNorm
    assert_close(feed(layer_manager("qwen3"), TorchRunner(module), x), expected, "float32")


def test_linked_rows_are_the_ends_of_their_own_sequences():
    x, expected = layer_case("llama")
    manager = layer_manager("llama")
    run = native(static.load_layer(model_of("llama"), INDEX))
    feed(manager, run, x[:, :20])
    step = manager.prepare_linked([0, 1, 1], [[1, 0, 0], [1, 1, 0], [1, 0, 1]])
    step.inputs["x"][:, :3] = x[:, [20, 5, 21]]
    run(step)
    assert_close(step.outputs["y"][:, [0, 2]], expected[:, 20:22], "float32")


def test_views_outlive_their_manager_and_take_quantised_types():
    options = {"cache_dtype": "uint8", "mask_dtype": np.uint16, "cache_lengths": 2}
    inputs = layer_manager("llama", mask_visible=9, mask_hidden=1, **options).prepare(1).inputs
    assert inputs["mask_c2"].tolist() == [[1, 1, 9]]
    assert (inputs["k_l1_h0"].dtype, inputs["mask_c2"].dtype) == (np.uint8, np.uint16)


def test_bad_arguments():
    with pytest.raises(ValueError, match="no masked softmax"):
        static.Form("multi_head", masked_softmax=True)
    with pytest.raises(ValueError, match="split, multi_head, decomposed"):
        layer_manager("llama", form="mha")
    with pytest.raises(ValueError, match="expected one of LlamaAttention"):
        convert_layer(torch.nn.Linear(2, 2))
    adapted = copy.deepcopy(attention_of("llama"))
    adapted.q_proj = torch.nn.Sequential(adapted.q_proj)
    with pytest.raises(ValueError, match="must be plain"):
        convert_layer(adapted)
    step = layer_manager("llama").prepare(1)
    with pytest.raises(ValueError, match="the manager has another form"):
        TorchRunner(convert_layer(attention_of("llama"), "decomposed"))(step)
    layer = static.load_layer(model_of("llama"), INDEX)
    with pytest.raises(ValueError, match=r"cos must be \[rows=2"):
        layer(np.zeros((2, 2, 48), np.float32), step.layer(INDEX))


def test_a_negated_view_keeps_its_sign_or_is_refused():
    layer = static.load_layer(model_of("llama"), INDEX)
    io = layer_manager("llama").prepare(1).layer(INDEX)
    x = torch.randn(2, len(io.cos), 48)
    assert torch.equal(layer((x * -1j).conj().imag, io), layer(x, io))
    with pytest.raises(ValueError, match="sin is a negated view"):
        layer(x, io._replace(sin=(torch.tensor(io.sin) * -1j).conj().imag))
