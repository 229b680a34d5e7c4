"""The kinds, types and layouts of input that a layer takes, and what comes back."""

import ml_dtypes
import numpy as np
import pytest
import torch

from models import for_layer
from oracle import assert_close

TOKENS = 20


def run(layer, x):
    return layer(x, layer.new_cache(tokens=TOKENS))


def coarser(layer_dtype, input_bytes):
    return "bfloat16" if input_bytes == 2 else layer_dtype


@pytest.mark.parametrize("array_type", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_numpy_comes_back_in_its_own_type(gdn, device, dtype, array_type):
    y = run(gdn.load(device, dtype), gdn.input(TOKENS).numpy().astype(array_type))
    assert type(y) is np.ndarray
    assert y.dtype == array_type
    assert_close(y, gdn.expected(TOKENS).output, coarser(dtype, y.itemsize))


@pytest.mark.parametrize("tensor_type", [torch.half, torch.bfloat16, torch.float, torch.double])
def test_torch_comes_back_in_its_own_type(gdn, device, dtype, tensor_type):
    y = run(gdn.load(device, dtype), gdn.input(TOKENS).to(tensor_type))
    assert (y.dtype, y.device.type) == (tensor_type, "cpu")
    assert_close(y, gdn.expected(TOKENS).output, coarser(dtype, y.itemsize))


NUMPY_LAYOUTS = {
    "fortran": np.asfortranarray,
    "every_other_column": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed_rows": lambda x: x[::-1].copy()[::-1],
    "big_endian": lambda x: x.astype(">f4"),
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("layout", NUMPY_LAYOUTS)
def test_numpy_layouts(gdn, device, layout):
    x = gdn.input(TOKENS).numpy()
    laid_out = NUMPY_LAYOUTS[layout](x.copy())
    assert_close(run(gdn.load(device), laid_out), gdn.expected(TOKENS).output, "float32")
    np.testing.assert_array_equal(laid_out, x)


TORCH_LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "padded_rows": lambda x: torch.nn.functional.pad(x, (1, 2), value=torch.nan)[:, 1:-2],
    "parameter": torch.nn.Parameter,
    "negated": lambda x: (x.float() * -1j).conj().imag,
}


@pytest.mark.parametrize("layout", TORCH_LAYOUTS)
def test_torch_layouts(gdn, device, dtype, layout):
    layer = gdn.load(device, dtype)
    y = run(layer, TORCH_LAYOUTS[layout](for_layer(layer, gdn.input(TOKENS))))
    assert not y.requires_grad
    assert_close(y, gdn.expected(TOKENS).output, dtype)


def test_one_row_broadcast_to_many(gdn, device):
    layer = gdn.load(device)
    x = for_layer(layer, gdn.input(1)).expand(TOKENS, -1)
    assert torch.equal(run(layer, x), run(layer, x.contiguous()))


@pytest.mark.parametrize("empty", [np.empty, torch.empty])
def test_no_tokens(gdn, device, empty):
    x = empty((0, gdn.hidden_size))
    y = run(gdn.load(device), x)
    assert (type(y), y.shape, y.dtype) == (type(x), x.shape, x.dtype)


@pytest.mark.parametrize("container", [tuple, iter, np.array, torch.tensor])
def test_lengths_in_any_container(gdn, container):
    layer = gdn.load("cpu")
    cache = layer.new_cache(sequences=2, tokens=TOKENS)
    y = layer(gdn.input(TOKENS), cache, lengths=container([0, TOKENS]))
    assert cache.lengths == [0, TOKENS]
    assert_close(y, gdn.expected(TOKENS).output, "float32")


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.clone, torch.Tensor.requires_grad_])
def test_rows_give_the_same_bits_whether_or_not_they_need_a_copy(model, kind):
    layer = model.load("cpu")
    direct, copied = (layer.new_cache(sequences=2, tokens=TOKENS) for _ in range(2))
    for lengths in ([1, 0], [12, 7], (1, 1)):
        rows = model.input(sum(lengths))
        spaced = kind(rows.repeat_interleave(2, dim=1))[:, ::2]
        x = kind(torch.cat([rows, rows], dim=1))[:, : layer.hidden_size]
        y = layer(x, direct, lengths)
        assert type(y) is type(x)
        # It refuses a tensor with a gradient.
        np.testing.assert_array_equal(y, layer(spaced, copied, iter(lengths)))
    assert direct.lengths == copied.lengths == [14, 8]


def test_a_tensor_of_torch_before_2_11(model, torch_device):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    layer = model.load(torch_device)
    x = model.input(TOKENS).to(torch_device)
    assert torch.equal(run(layer, x.as_subclass(Older)), run(layer, x))


def test_no_tokens_leave_drafts_alone(gdn):
    layer = gdn.load("cpu")
    cache = layer.new_cache(tokens=TOKENS, draft_tokens=3)
    x = gdn.input(3)
    layer.verify(x, cache)
    assert layer(x[:0], cache).shape == (0, gdn.hidden_size)
    cache.commit([2])
    assert cache.lengths == [2]
