"""Each family's layer against its transformers module, however the tokens are cut into calls."""

import pytest
import torch

from models import for_layer, run_in_chunks
from oracle import assert_close, assert_sequence

TOKENS = 150


@pytest.mark.parametrize(
    "chunks", [[TOKENS], [1], [64, 1, 37, 2, 3]], ids=["whole", "token_by_token", "odd_chunks"]
)
def test_one_sequence(model, device, dtype, chunks):
    layer = model.load(device, dtype)
    output, state = run_in_chunks(layer, for_layer(layer, model.input(TOKENS)), chunks)
    assert_sequence(output, state, model.expected(TOKENS), dtype)


def test_ragged_batches(model, device, dtype):
    calls = [
        [70, 0, 1, 2],
        [1, 0, 1, 1],
        [1, 1, 1, 1],
        [0, 0, 0, 0],
        [0, 65, 1, 0],
        [3, 1, 17, 1],
        [1, 1, 1, 1],
    ]
    totals = [sum(lengths) for lengths in zip(*calls, strict=True)]
    layer = model.load(device, dtype)
    cache = layer.new_cache(sequences=4, tokens=max(totals))
    inputs = [for_layer(layer, model.input(total, seed)) for seed, total in enumerate(totals)]
    outputs = [[] for _ in totals]
    for lengths in calls:
        pieces = zip(inputs, cache.lengths, lengths, strict=True)
        x = torch.cat([rows[done : done + n] for rows, done, n in pieces])
        for kept, rows in zip(outputs, layer(x, cache, lengths).split(lengths), strict=True):
            kept.append(rows)
    assert cache.lengths == totals
    for i, total in enumerate(totals):
        assert_sequence(torch.cat(outputs[i]), cache.state(i), model.expected(total, i), dtype)


def test_the_reference_is_exact_in_float64(model):
    layer = model.load("reference", "float64")
    output, _ = run_in_chunks(layer, model.input(TOKENS).double(), [TOKENS])
    assert_close(output, model.expected(TOKENS).output, "float64")
