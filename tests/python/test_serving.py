"""Forks, drafts, save points and the invariant mode, against transformers."""

import numpy as np
import pytest
import torch

import attnkit
from models import for_layer
from oracle import assert_close, assert_sequence, snapshot

TOKENS = 20


def test_a_tree_keeps_the_path_that_is_committed(model, device):
    layer = model.load(device)
    cache = layer.new_cache(sequences=2, tokens=TOKENS, draft_tokens=4)
    x, wrong = (for_layer(layer, model.input(TOKENS, seed)) for seed in (0, 1))
    drafts = torch.stack([x[7], wrong[0], x[8], wrong[1], x[9]])

    first = layer(x[:7], cache, [0, 7])
    tree = layer.verify(drafts, cache, [0, 5], parents=[-1, 0, 0, 1, 2])
    assert cache.lengths == [0, 7]
    cache.commit([0, 5])
    chain = layer.verify(torch.cat([x[10:12], wrong[:2]]), cache, [0, 4])
    cache.commit([0, 2])
    y = torch.cat([first, tree[[0, 2, 4]], chain[:2], layer(x[12:], cache, [0, 8])])
    assert_sequence(y, cache.state(1), model.expected(TOKENS), "float32")


def test_a_prefill_saves_a_prefix_that_forks_continue(model, device):
    layer = model.load(device)
    cache = layer.new_cache(sequences=3, tokens=TOKENS, deferred=True)
    x, other = (for_layer(layer, model.input(TOKENS, seed)) for seed in (0, 1))
    prompt, prefix = cache.add(), cache.add()
    y = layer(torch.cat([x[:11], other[11:]]), cache, [TOKENS, 0, 0], save=[(prompt, 11, prefix)])
    saved = snapshot(cache)[prefix]

    for _ in range(2):
        child = cache.fork(prefix)
        rest = [layer(x[11:19], cache, [0, 0, 8]), layer(x[19:], cache, [0, 0, 1])]
        expected = model.expected(TOKENS)
        assert_sequence(torch.cat([y[:11], *rest]), cache.state(child), expected, "float32")
        assert snapshot(cache)[prefix] == saved
        cache.release(child)
    cache.reset()
    assert cache.lengths == [0, 0, 0]


def test_a_full_cache_refuses_and_changes_nothing(saved_model):
    model = saved_model("inkling_global")
    layer = model.load("cpu")
    cache = layer.new_cache(sequences=2, tokens=TOKENS, page_size=8, pages=2)
    x = model.input(TOKENS).numpy()
    layer(x[:14], cache, [14, 0])
    cache.fork(0)
    before = snapshot(cache)
    assert cache.free_pages == 0
    with pytest.raises(ValueError, match="the pool is full"):
        layer(x[14:15], cache, [1, 0])
    with pytest.raises(ValueError, match="the pool is full"):
        cache.add()
    assert snapshot(cache) == before

    cache.release(1)
    cache.rollback(0, 12)
    assert_close(layer(x[12:16], cache, [4, 0]), model.expected(TOKENS).output[12:16], "float32")


def test_bad_arguments(gdn):
    layer = gdn.load("cpu")
    cache = layer.new_cache(sequences=2, tokens=TOKENS, draft_tokens=2)
    x = gdn.input(2).numpy()
    layer(x, cache, [2, 0])
    before = snapshot(cache)
    for message, call in {
        "parents must have one entry": lambda: layer.verify(x, cache, [2, 0], parents=[]),
        "parents must be a list of integers": lambda: layer.verify(x, cache, [2, 0], parents=0.5),
        "parents holds": lambda: layer.verify(x, cache, [2, 0], parents=[-1, 2**70]),
        "save must be a list": lambda: layer(x, cache, [2, 0], save=3),
        r"must be \(sequence, tokens, into\)": lambda: layer(x, cache, [2, 0], save=[(0, 1)]),
        "after 1 to 0 new tokens": lambda: layer(x[:0], cache, [0, 0], save=[(0, 1, 1)]),
        "there are no drafts": lambda: cache.commit([0, 0]),
        "holds only the present": lambda: cache.rollback(0, 1),
        "pages does not apply": lambda: layer.new_cache(tokens=4, pages=4),
        "draft_tokens must be from 0 to 63": lambda: layer.new_cache(tokens=4, draft_tokens=64),
        "needs a deferred cache": lambda: layer.verify(x[:1], layer.new_cache(tokens=4)),
        "must be True or False": lambda: attnkit.load_layer(gdn.folder, 1, batch_invariant="no"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    layer.verify(x[:0], cache, [0, 0])
    cache.commit([0, 0])
    assert snapshot(cache) == before


def test_the_invariant_mode_gives_the_same_bits_in_any_batch(model, device):
    layer = attnkit.load_layer(model.folder, model.index, device=device, batch_invariant=True)
    x = model.input(300).numpy()
    alone = layer(x[:3], layer.new_cache(tokens=3))
    among = layer(x, layer.new_cache(sequences=2, tokens=300), [3, 297])
    np.testing.assert_array_equal(alone, among[:3])
