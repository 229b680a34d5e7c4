"""What only a cache of keys and values has: pages, a window and narrower types."""

import ml_dtypes
import numpy as np
import pytest
import torch

from models import for_layer, run_in_chunks
from oracle import assert_close, assert_sequence, relative_error

TOKENS = 150


@pytest.mark.parametrize("page_size", [1, 5, 16, 1000])
def test_page_sizes(inkling, device, page_size):
    layer = inkling.load(device)
    output, state = run_in_chunks(layer, inkling.input(TOKENS), [37, 1, 2], page_size=page_size)
    assert_sequence(output, state, inkling.expected(TOKENS), "float32")


@pytest.mark.parametrize("tokens", [1, 2])
def test_the_state_of_a_sequence_shorter_than_the_convolution(inkling, tokens):
    output, state = run_in_chunks(inkling.load("cpu"), inkling.input(tokens), [1])
    assert_sequence(output, state, inkling.expected(tokens), "float32")


def test_only_a_global_layers_memory_grows_with_the_limit(saved_model):
    def sizes(family):
        layer = saved_model(family).load("cpu", "bfloat16")
        return [layer.new_cache(tokens=tokens).nbytes for tokens in (4096, 8192)]

    short, long = sizes("inkling_global")
    assert long - short == 4096 * 2 * 128 * 2
    short, long = sizes("inkling_local")
    assert long == short


def test_a_local_layer_takes_a_call_longer_than_its_cache(saved_model, device):
    model = saved_model("inkling_local")
    layer = model.load(device)
    cache = layer.new_cache(tokens=10**12)
    # A row depends on its window and the convolution's inputs before that.
    reach = model.config.sliding_window_size + model.config.conv_kernel_size
    y = layer(for_layer(layer, model.input(TOKENS).repeat(40, 1)), cache).reshape(40, TOKENS, -1)
    for repeat in y:
        assert_close(repeat[reach:], model.expected(TOKENS).output[reach:], "float32")


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.02, "v_scale": 0.3}])
def test_an_fp8_cache(inkling, device, scales):
    layer = inkling.load(device, "bfloat16")
    x = for_layer(layer, inkling.input(TOKENS))
    output, state = run_in_chunks(layer, x, [100, 1], kv_dtype="float8_e4m3fn", **scales)
    expected = inkling.expected(TOKENS)
    # Rounding to 3 bits of mantissa costs 2.7%.
    assert 0.02 < relative_error(output, expected.output) < 0.032
    for name in ("keys", "values"):
        assert 0.02 < relative_error(state[name], expected.state[name]) < 0.032
    assert_close(state["conv"], expected.state["conv"], "bfloat16")


@pytest.mark.parametrize(
    ("kv_dtype", "element_bytes"),
    [("fp8", 1), (torch.float8_e4m3fn, 1), (ml_dtypes.float8_e4m3fn, 1), (np.float16, 2)],
)
def test_kv_dtype_spellings(saved_model, kv_dtype, element_bytes):
    layer = saved_model("inkling_global").load("cpu", "float32")
    saved = layer.new_cache(tokens=64).nbytes - layer.new_cache(tokens=64, kv_dtype=kv_dtype).nbytes
    assert saved == 64 * 2 * 128 * (4 - element_bytes)


BAD_OPTIONS = {
    "empty_pages": ({"page_size": 0}, "page_size must be from 1"),
    "another_fp8": ({"kv_dtype": torch.float8_e5m2}, "kv_dtype must be .* got float8_e5m2"),
    "wider_cache": ({"kv_dtype": "float32"}, "kv_dtype must be .* got f32"),
    "scale_without_fp8": ({"k_scale": 2}, "only for an FP8 cache"),
    "nan_scale": ({"kv_dtype": "fp8", "v_scale": float("nan")}, "v_scale must be positive"),
    "text_scale": ({"kv_dtype": "fp8", "k_scale": "1"}, "k_scale must be a number"),
    "endless": ({"tokens": 2**40}, "tokens must be from 1 to 1073741824"),
}


@pytest.mark.parametrize("case", BAD_OPTIONS)
def test_bad_options(saved_model, case):
    options, message = BAD_OPTIONS[case]
    with pytest.raises(ValueError, match=message):
        saved_model("inkling_global").load("cpu", "bfloat16").new_cache(**{"tokens": 8} | options)


def test_options_and_calls_that_do_not_apply(gdn):
    layer = gdn.load("cpu")
    with pytest.raises(ValueError, match="do not apply to a gdn layer"):
        layer.new_cache(tokens=8, kv_dtype="fp8")
    with pytest.raises(ValueError, match="advance is for CUDA graphs"):
        layer.new_cache(tokens=8).advance([1])
