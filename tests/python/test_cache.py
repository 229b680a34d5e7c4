"""A cache's sequences: their limit, resetting them, and threads."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from models import run_in_chunks
from oracle import assert_sequence, snapshot

TOKENS = 20


def test_the_limit_is_per_sequence(gdn):
    layer = gdn.load("cpu")
    cache = layer.new_cache(sequences=2, tokens=5)
    layer(gdn.input(9), cache, lengths=[5, 4])
    with pytest.raises(ValueError, match=r"sequence 0 has 5 tokens .* 1 more.*tokens=5"):
        layer(gdn.input(2), cache, lengths=[1, 1])
    layer(gdn.input(1), cache, lengths=[0, 1])
    assert cache.lengths == [5, 5]


def test_reset_clears_one_sequence_even_of_nan(model, device):
    layer = model.load(device)
    cache = layer.new_cache(sequences=2, tokens=TOKENS)
    x = model.input(10)
    x[5:] = torch.nan
    layer(x, cache, lengths=[5, 5])
    neighbour = snapshot(cache)[0]

    cache.reset(1)
    assert cache.lengths == [5, 0]
    y = layer(model.input(TOKENS), cache, lengths=[0, TOKENS])
    assert_sequence(y, cache.state(1), model.expected(TOKENS), "float32")
    assert snapshot(cache)[0] == neighbour


def test_reset_clears_all_sequences(kda, device, dtype):
    layer = kda.load(device, dtype)
    cache = layer.new_cache(sequences=3, tokens=TOKENS)
    empty = snapshot(cache)
    layer(kda.input(9), cache, lengths=[2, 3, 4])
    assert snapshot(cache) != empty
    cache.reset()
    assert snapshot(cache) == empty


def test_state_and_lengths_are_copies(gdn):
    layer = gdn.load("cpu")
    cache = layer.new_cache(tokens=TOKENS)
    layer(gdn.input(5), cache)
    before = snapshot(cache)
    cache.state(0)["recurrent"][:] = 0
    cache.lengths[0] = 0
    assert snapshot(cache) == before


def test_a_cache_outlives_its_layer(gdn, device):
    layer = gdn.load(device)
    cache = layer.new_cache(tokens=TOKENS)
    y = layer(gdn.input(TOKENS), cache)
    del layer
    gc.collect()
    assert_sequence(y, cache.state(0), gdn.expected(TOKENS), "float32")


def test_a_shallow_copy_is_refused_because_it_would_share_state(gdn):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(gdn.load("cpu").new_cache(tokens=1))


def test_threads_share_a_layer(kda, device):
    layer = kda.load(device)
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run_in_chunks, layer, kda.input(TOKENS, i), [3, 1]) for i in range(4)]
    for i, run in enumerate(runs):
        assert_sequence(*run.result(), kda.expected(TOKENS, i), "float32")


def test_threads_share_a_cache(kda, device):
    layer = kda.load(device)
    cache = layer.new_cache(sequences=4, tokens=TOKENS)

    def decode(i):
        lengths = [int(i == j) for j in range(4)]
        return torch.cat([layer(row, cache, lengths) for row in kda.input(TOKENS, i).split(1)])

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(decode, range(4)))
    assert cache.lengths == [TOKENS] * 4
    for i, y in enumerate(outputs):
        assert_sequence(y, cache.state(i), kda.expected(TOKENS, i), "float32")
