"""Sparse MLA against the transformers modules of DeepSeek-V3.2 and GLM."""

import functools
import gc
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import attnkit
from attnkit import _core
from attnkit._devices import context_on
from models import for_layer
from oracle import assert_close, relative_error, snapshot
from sparse_models import TOKENS, TOP_K, Saved, interleaved

CUTS = {"whole": [TOKENS], "dense_then_odd": [33, 1, 2, 50, 1, 1, 32]}


@pytest.fixture(scope="session")
def saved_sparse(tmp_path_factory):
    return functools.cache(lambda family: Saved(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=["deepseek", "glm"])
def sparse(request, saved_sparse):
    return saved_sparse(request.param)


@pytest.fixture
def glm(saved_sparse):
    return saved_sparse("glm")


def feed(layer, x, cuts, given=None, reuse=False, **cache_options):
    """Returns the output, the lists and the cache."""
    cache = layer.new_cache(tokens=TOKENS, **cache_options)
    x = for_layer(layer, x)
    lists = torch.full((TOKENS, TOP_K), -7, dtype=torch.int32) if given is None else given.clone()
    lists = lists.to(x.device)
    pieces = zip(x.split(cuts), lists.split(cuts), strict=True)
    outputs = [layer(rows, cache, indices=own, reuse=reuse) for rows, own in pieces]
    return torch.cat(outputs), lists.cpu(), cache


@pytest.mark.parametrize("cuts", CUTS)
def test_attention_with_the_lists_given(sparse, device, dtype, cuts):
    expected = sparse.expected()
    layer = sparse.load(device, dtype)
    output, _, cache = feed(layer, sparse.x, CUTS[cuts], expected.lists, reuse=True)
    assert_close(output, expected.output, dtype)
    assert_close(cache.state(0)["latent"], expected.latent, dtype, "latent")


@pytest.mark.parametrize("cuts", CUTS)
def test_an_unquantised_indexer_selects_the_same_keys(sparse, device, cuts):
    expected = sparse.expected()
    output, lists, cache = feed(sparse.load(device), sparse.x, CUTS[cuts], quantise_index=False)
    assert torch.equal(lists, expected.lists)
    assert_close(output, expected.output, "float32")
    assert_close(cache.state(0)["index"], expected.index, "float32", "index")


def test_the_fp8_indexer_swaps_few_keys(sparse, device, dtype):
    wanted = sparse.expected().lists
    _, lists, _ = feed(sparse.load(device, dtype), sparse.x, CUTS["dense_then_odd"])
    kept = (wanted[:, :, None] == lists[:, None]).any(-1)[wanted >= 0]
    assert 0.96 <= kept.float().mean() < 1


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_shared_layer_takes_the_lists_that_its_owner_wrote(glm, device, kind):
    owner, shared = (glm.load(device, index=index) for index in (1, 2))
    assert (owner.kind, owner.top_k, shared.top_k) == ("sparse_mla", TOP_K, TOP_K)
    assert (owner.owns_indexer, shared.owns_indexer) == (True, False)
    first = owner.new_cache(sequences=2, tokens=TOKENS, quantise_index=False)
    second = shared.new_cache(sequences=2, tokens=TOKENS)
    lists = torch.full((2 * TOKENS, TOP_K), -7, dtype=torch.int32)
    for lengths in ([35, 40], [60, 1], [1, 0], [2, 30]):
        spans = zip(first.lengths, lengths, strict=True)
        rows = torch.cat([torch.arange(done, done + n) for done, n in spans])
        x, buffer = (it.numpy() if kind == "numpy" else it for it in (glm.x[rows], lists))
        owner(x, first, lengths, indices=buffer)
        output = shared(x, second, lengths, indices=buffer)
        assert torch.equal(lists[: len(rows)], glm.expected(1).lists[rows])
        assert_close(output, glm.expected(2).output[rows], "float32")
    assert (lists[75:] == -7).all()
    assert second.state(0).keys() == {"latent"}


def as_bytes(values):
    return values.contiguous().view(torch.uint8)


def to_fp8(values):
    return as_bytes(values.clamp(-448, 448).to(torch.float8_e4m3fn))


def power_of_two_above(values):
    return torch.exp2(torch.ceil(torch.log2(values)))


def latent_bytes(rows, kv_dtype, k_scale):
    if kv_dtype == "bfloat16":
        return as_bytes(rows.bfloat16())
    if kv_dtype == "fp8":
        return to_fp8(rows / k_scale)
    blocks = rows[:, :512].unflatten(1, (4, 128))
    scales = power_of_two_above((blocks.abs().amax(-1) / 448).clamp(min=1e-4))
    values = to_fp8(blocks / scales[..., None]).flatten(1)
    return torch.cat([values, as_bytes(scales), as_bytes(rows[:, 512:].bfloat16())], 1)


def index_bytes(keys, page_size):
    scales = power_of_two_above(keys.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448)
    parts = (to_fp8(keys / scales), as_bytes(scales))
    return torch.cat([part.reshape(len(keys) // page_size, -1) for part in parts], 1)


def pool_bytes(cache, name, size):
    device = cache._layer.device
    memory = np.empty(size, np.uint8)
    pool = _core.Tensor(cache._pool.memory(name).address, "uint8", [size], device)
    context_on(device).copy(_core.host_view(memory), pool)
    return torch.from_numpy(memory)


@pytest.mark.parametrize(
    ("kv_dtype", "k_scale", "error"),
    [("bfloat16", 1, 0.003), ("fp8", 0.03, 0.03), ("fp8_ds_mla", 1, 0.03)],
)
def test_the_caches_hold_vllms_bytes(sparse, device, kv_dtype, k_scale, error):
    page_size = 24
    expected = sparse.expected()
    options = {"page_size": page_size, "kv_dtype": kv_dtype, "k_scale": k_scale}
    *_, cache = feed(sparse.load(device), sparse.x, CUTS["dense_then_odd"], **options)
    wanted = {
        "latent": latent_bytes(expected.latent.float(), kv_dtype, k_scale).flatten(),
        "index": index_bytes(expected.index.float(), page_size).flatten(),
    }
    assert cache.nbytes == sum(map(len, wanted.values()))
    for name, values in wanted.items():
        # float32 and float64 round a value differently if it lies next to a tie.
        assert (pool_bytes(cache, name, len(values)) != values).float().mean() < 5e-4, name
    assert relative_error(cache.state(0)["latent"], expected.latent) < error
    assert relative_error(cache.state(0)["index"], expected.index) < 0.03


def test_far_positions_turn_by_the_float32_angles(sparse, tmp_path):
    """Exact frequencies would be off by a thousandth of a radian here."""
    tokens = 30_000
    config = sparse.model.config.to_dict() | {"indexer_types": ["shared"], "index_topk": 1}
    sizes = ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    config |= dict.fromkeys((*sizes, "qk_nope_head_dim", "v_head_dim"), 1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows = {"q_a_proj": 1, "q_b_proj": 65, "kv_a_proj_with_mqa": 65, "kv_b_proj": 2, "o_proj": 1}
    tensors = {name: torch.ones(count, 1) for name, count in rows.items()}
    tensors |= {name: torch.ones(1) for name in ("q_a_layernorm", "kv_a_layernorm")}
    named = {f"model.layers.0.self_attn.{name}.weight": it for name, it in tensors.items()}
    save_file(named, tmp_path / "model.safetensors")

    layer = attnkit.load_layer(tmp_path, 0, device="cpu", dtype="float32")
    cache = layer.new_cache(tokens=tokens)
    layer(torch.ones(tokens, 1), cache, indices=torch.zeros(tokens, 1, dtype=torch.int32))
    cos, sin = (it[0, :, :32] for it in sparse.rotary(sparse.x, torch.arange(tokens)[None]))
    turned = interleaved(torch.cat([cos - sin, cos + sin], 1))
    assert_close(cache.state(0)["latent"][:, 1:], turned, "float32")


def test_bad_lists_and_formats_are_refused(glm, gdn):
    owner, shared = (glm.load("cpu", index=index) for index in (1, 2))
    caches = {layer: layer.new_cache(tokens=TOKENS) for layer in (owner, shared)}
    before = [snapshot(cache) for cache in caches.values()]
    x = glm.x[:4].numpy()
    lists = np.zeros((4, TOP_K), np.int32)
    frozen = lists.copy()
    frozen.flags.writeable = False
    for layer, arguments, cause in [
        (shared, {}, "has no indexer"),
        (shared, {"indices": lists + 4}, "is 4, but its sequence has 4 tokens"),
        (owner, {"reuse": True}, "reuse needs the indices"),
        (owner, {"force_sparse": "yes"}, "force_sparse must be True or False"),
        (owner, {"indices": lists[:3]}, "at least tokens=4, top_k=40"),
        (owner, {"indices": lists.astype(np.int64)}, "must have type int32"),
        (owner, {"indices": lists[::-1]}, "must be contiguous"),
        (owner, {"indices": frozen}, "read-only"),
        (owner, {"indices": torch.from_numpy(lists)}, "a NumPy array like x"),
    ]:
        with pytest.raises(ValueError, match=cause):
            layer(x, caches[layer], **arguments)
    assert [snapshot(cache) for cache in caches.values()] == before
    with pytest.raises(ValueError, match="only for a cache of type f8"):
        owner.new_cache(tokens=1, q_scale=1)

    other = gdn.load("cpu")
    assert (other.top_k, other.owns_indexer) == (None, False)
    with pytest.raises(ValueError, match="for sparse MLA, not a gdn layer"):
        other(gdn.input(4), other.new_cache(tokens=4), force_sparse=True)
    with pytest.raises(ValueError, match="for sparse MLA, not a gdn layer"):
        other.new_cache(tokens=4, quantise_index=False)


def test_an_owner_and_a_shared_layer_decode_in_one_cuda_graph(glm, gpu):
    prompt = 30
    layers = [glm.load(gpu, index=index) for index in (1, 2)]
    caches = [layer.new_cache(tokens=TOKENS, quantise_index=False) for layer in layers]
    lists = torch.empty(prompt, TOP_K, dtype=torch.int32, device=gpu)

    def step(x):
        return [it(x, cache, indices=lists) for it, cache in zip(layers, caches, strict=True)][-1]

    outputs = [step(glm.x[:prompt].cuda())]
    x = glm.x[:1].cuda()
    gc.collect()  # freeing another test's layer would spoil the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(x)
    for row in glm.x[prompt:].split(1):
        x.copy_(row)
        for cache in caches:
            cache.advance([1])
        graph.replay()
        outputs.append(y.clone())
    assert_close(torch.cat(outputs), glm.expected(2).output, "float32")
