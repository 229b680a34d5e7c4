"""torch's CUDA tensors, streams and graphs."""

import gc

import pytest
import torch

from models import for_layer, run_in_chunks
from oracle import assert_close, assert_sequence, snapshot

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = 20


def capture(graph):
    gc.collect()  # freeing another test's layer would spoil the capture
    return torch.cuda.graph(graph)


@pytest.mark.parametrize("layer_device", ["cuda", "cpu"])
def test_a_cuda_tensor_comes_back_in_its_own_type_and_place(gdn, layer_device):
    x = gdn.input(TOKENS).cuda()
    y, _ = run_in_chunks(gdn.load(layer_device, "bfloat16"), x, [TOKENS])
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_close(y, gdn.expected(TOKENS).output, "bfloat16")


@pytest.mark.parametrize("family", ["kimi_linear", "inkling_local"])
def test_calls_queue_on_the_current_stream_without_waiting(saved_model, family):
    model = saved_model(family)
    layer = model.load("cuda", "bfloat16")
    cache = layer.new_cache(tokens=TOKENS)
    source = for_layer(layer, model.input(TOKENS))

    def feed(x):
        x.fill_(torch.nan)  # what a call on any other stream would read
        torch.cuda._sleep(1_000_000_000)  # clock cycles
        x.copy_(source)
        return [layer(rows, cache) for rows in x.split([9, 5, 5, 1])]

    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.empty_like(source)
        feed(x)  # the driver may wait while it loads kernels, and torch while it gets memory
        cache.reset()
        outputs = feed(x)
        assert not stream.query()
        state = cache.state(0)  # waits for the stream
        assert_sequence(torch.cat(outputs), state, model.expected(TOKENS), "bfloat16")


@pytest.mark.parametrize("lengths", [[1, 1], [1, 0], [5, 2]])
def test_a_step_in_a_cuda_graph(model, dtype, lengths):
    steps = 4
    layer = model.load("cuda", dtype)
    cache = layer.new_cache(sequences=2, tokens=TOKENS)
    x = for_layer(layer, model.input(sum(lengths)))
    layer(x[:1], cache, [0, 1])
    before = snapshot(cache)
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        y = layer(x, cache, lengths)
    assert snapshot(cache) == before

    # Calls with other lengths must not disturb what the graph reads.
    for other in ([3, 4], [2, 2]):
        layer(for_layer(layer, model.input(sum(other))), cache, other)
    with pytest.raises(ValueError, match="no CUDA graph has captured"):
        cache.advance([2, 2])
    cache.reset()

    inputs = [model.input(n * steps, seed) for seed, n in enumerate(lengths)]
    outputs = []
    for step in range(steps):
        pieces = zip(inputs, lengths, strict=True)
        x.copy_(torch.cat([rows[step * n : (step + 1) * n] for rows, n in pieces]))
        cache.advance(lengths)
        graph.replay()
        outputs.append(y.clone().split(lengths))
    for i, n in enumerate(lengths):
        if n:
            output = torch.cat([pieces[i] for pieces in outputs])
            assert_sequence(output, cache.state(i), model.expected(n * steps, i), dtype)


def test_a_paged_layer_decodes_in_a_graph_between_ordinary_calls(inkling):
    tokens = 150
    layer = inkling.load("cuda", "bfloat16")
    cache = layer.new_cache(tokens=tokens, page_size=16)
    source = for_layer(layer, inkling.input(tokens))
    outputs = [layer(source[:30], cache)]
    x = source[:1].clone()
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        y = layer(x, cache)
    for row in source[30:].split(1):
        if cache.lengths[0] % 50 == 0:
            outputs.append(layer(row, cache))
            continue
        x.copy_(row)
        cache.advance([1])
        graph.replay()
        outputs.append(y.clone())
    assert_sequence(torch.cat(outputs), cache.state(0), inkling.expected(tokens), "bfloat16")
    with pytest.raises(ValueError, match="cannot take 1 more"):
        cache.advance([1])


def test_a_step_far_longer_than_the_window_cannot_be_captured(saved_model):
    cache = saved_model("inkling_local").load("cuda").new_cache(tokens=1000)
    with pytest.raises(ValueError, match="too long for a CUDA graph"):
        cache.advance([1000])
    assert cache.lengths == [0]


def test_graphs_of_several_lengths_take_turns(gdn):
    layer = gdn.load("cuda", "bfloat16")
    cache = layer.new_cache(tokens=TOKENS)
    source = for_layer(layer, gdn.input(TOKENS))
    steps = {}
    for length in (1, 3, 5):
        x, graph = source[:length].clone(), torch.cuda.CUDAGraph()
        with capture(graph):
            steps[length] = (x, graph, layer(x, cache))
    outputs = []
    for rows in source.split([5, 1, 3, 5, 3, 2, 1]):
        if len(rows) not in steps:
            outputs.append(layer(rows, cache))
            continue
        x, graph, y = steps[len(rows)]
        x.copy_(rows)
        cache.advance([len(rows)])
        graph.replay()
        outputs.append(y.clone())
    assert_sequence(torch.cat(outputs), cache.state(0), gdn.expected(TOKENS), "bfloat16")


def test_what_a_graph_cannot_hold_is_refused(gdn):
    layer = gdn.load("cuda", "bfloat16")
    cache = layer.new_cache(tokens=TOKENS, draft_tokens=3)
    x = for_layer(layer, gdn.input(3))
    on_host = x.cpu()
    refused = {
        "verifies": lambda: layer.verify(x, cache),
        "x must be on cuda:0": lambda: layer(on_host, cache),
        "advance cannot be captured": lambda: cache.advance([1]),
    }
    with capture(torch.cuda.CUDAGraph()):
        x.add_(1)  # torch warns of an empty graph
        for message, call in refused.items():
            with pytest.raises(ValueError, match=message):
                call()
    assert cache.lengths == [0]


@pytest.mark.parametrize("sequences", [20, 300, 3000])
def test_a_batch_of_any_size_reaches_the_gpu(saved_model, sequences):
    model = saved_model("inkling_local")
    layer = model.load("cuda", "bfloat16")
    cache = layer.new_cache(sequences=sequences, tokens=TOKENS, page_size=16)
    source = for_layer(layer, model.input(3))
    outputs = [layer(row.expand(sequences, -1), cache, [1] * sequences) for row in source]
    for i in (0, sequences // 2, sequences - 1):
        output = torch.stack([rows[i] for rows in outputs])
        assert_sequence(output, cache.state(i), model.expected(3), "bfloat16")


def test_numpy_and_cuda_tensors_continue_one_sequence(gdn):
    layer = gdn.load("cuda")
    cache = layer.new_cache(tokens=TOKENS)
    first, second, third = gdn.input(TOKENS).split([9, 10, 1])
    outputs = [
        layer(first.cuda(), cache),
        torch.from_numpy(layer(second.numpy(), cache)),
        layer(third.cuda(), cache),
    ]
    output = torch.cat([rows.cpu() for rows in outputs])
    assert_sequence(output, cache.state(0), gdn.expected(TOKENS), "float32")


def test_no_memory_for_the_workspace_is_torchs_own_error(gdn):
    layer = gdn.load("cuda", "bfloat16")
    cache = layer.new_cache(tokens=TOKENS)
    x = for_layer(layer, gdn.input(TOKENS))  # the output fits in the same block of torch's
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="workspace"):
            layer(x, cache)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(layer(x, cache), gdn.expected(TOKENS).output, "bfloat16")
