"""Ranks as threads: the Python interface, and every mode on the reference cases."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import attnkit
from attnkit import parallel
from models import for_layer
from oracle import assert_close

FOLDER = Path(os.environ.get("ATTNKIT_TEST_CASES", Path(__file__).parents[3] / "shared" / "golden"))
CASES = sorted(it for kind in ("gdn", "kda", "inkling", "dsa") for it in FOLDER.glob(f"{kind}-*"))
MODES = {"gdn": ["tensor", "prefill"], "kda": ["tensor", "prefill"], "inkling": ["tensor"]}
MODES["sparse_mla"] = ["tensor", "prefill", "decode", "tensor decode", "prefill decode"]


def on_threads(count, mode, work):
    """The futures of `work(ranks)`, with the groups that `mode` names."""
    groups = {name: parallel.threads(count, timeout=30) for name in mode.split()}
    with ThreadPoolExecutor(count) as pool:
        return [
            pool.submit(work, parallel.Ranks(**{name: it[rank] for name, it in groups.items()}))
            for rank in range(count)
        ]


def feed(layer, x, given_lists, in_pieces):
    """Two prefills and two decode steps. Gives the rows that this rank held, and their results."""
    cache = layer.new_cache(tokens=len(x))
    held, outputs, lists = [], [], []
    for call in torch.arange(len(x)).tensor_split([len(x) // 3, -2, -1]):
        pieces = layer.cut([len(call)]) if in_pieces else None
        rows = call[pieces.rows] if pieces else call
        indices = None if given_lists is None else given_lists[rows].to(x.device)
        outputs.append(layer(x[rows], cache, pieces, indices=indices))
        held.append(rows)
        lists.append(indices)
    return torch.cat(held), torch.cat(outputs), None if given_lists is None else torch.cat(lists)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("case", CASES, ids=lambda it: it.name)
def test_reference_cases(case, count, torch_device):
    io = load_file(case / "io.safetensors")
    index = json.loads((case / "case.json").read_text())["layer"]
    dtype = "float32" if torch_device == "cpu" else "bfloat16"

    def load(ranks):
        return attnkit.load_layer(
            case, index, device=torch_device, dtype=dtype, batch_invariant=True, ranks=ranks
        )

    alone = load(None)
    x = for_layer(alone, io["input"])
    lists = None
    if alone.top_k:
        lists = torch.full((len(x), alone.top_k), -1, dtype=torch.int32)
        if not alone.owns_indexer:
            lists[:] = io["topk_indices"]
    _, expected, expected_lists = feed(alone, x, lists, in_pieces=False)
    for mode in MODES[alone.kind]:
        futures = on_threads(
            count, mode, lambda ranks, mode=mode: feed(load(ranks), x, lists, "prefill" in mode)
        )
        if "tensor" in mode and all("divide" in str(it.exception()) for it in futures):
            assert count > 2 or alone.kind == "kda", futures[0].exception()
            continue
        results = [it.result() for it in futures]
        assert len(torch.cat([rows for rows, _, _ in results]).unique()) == len(x)
        for rows, output, chosen in results:
            assert_close(output, expected[rows], dtype, mode)
            assert chosen is None or torch.equal(chosen, expected_lists[rows]), mode


@pytest.mark.parametrize("as_numpy", [False, True])
def test_pieces_of_any_length_beside_a_decode(gdn, device, as_numpy):
    x = torch.cat([gdn.input(40), gdn.input(1, seed=1)])
    expected = np.concatenate([gdn.expected(40).output, gdn.expected(1, seed=1).output])

    def work(ranks):
        layer = attnkit.load_layer(gdn.folder, 1, device=device, dtype="float32", ranks=ranks)
        cache = layer.new_cache(sequences=2, tokens=40)
        held = []
        for first, lengths, cut in ((0, [30, 0], [0, 29, 1]), (30, [10, 1], [2, 0, 8])):
            pieces = layer.cut(lengths, {0: cut})
            rows = x[first + pieces.rows]
            y = layer(rows.numpy() if as_numpy else for_layer(layer, rows), cache, pieces)
            assert y.shape == rows.shape
            if len(rows):
                assert_close(torch.as_tensor(y), expected[first + pieces.rows], "float32")
            held.append(pieces.rows.tolist())
        assert cache.lengths == [40, 1]
        assert_close(cache.state(0)["recurrent"], gdn.expected(40).state["recurrent"], "float32")
        return held

    first, _, last = (it.result() for it in on_threads(3, "prefill", work))
    assert first == [[], [10, 0, 1]]
    assert last == [[29], [10, *range(2, 10)]]


def test_partial_outputs_add_up_without_any_exchange(gdn):
    ends = parallel.threads(2)

    def load(end):
        ranks = parallel.Ranks(tensor=end, partial_output=True)
        layer = attnkit.load_layer(gdn.folder, 1, device="cpu", dtype="float32", ranks=ranks)
        return layer, layer.new_cache(tokens=9)

    with ThreadPoolExecutor(2) as pool:
        loaded = list(pool.map(load, ends))
    assert [(end.rank, end.size) for end in ends] == [(0, 2), (1, 2)]
    total = sum(layer(gdn.input(9), cache) for layer, cache in loaded)
    assert_close(total, gdn.expected(9).output, "float32")


@pytest.mark.parametrize("stage", ["path", "cache", "cut", "call", "rows"])
def test_a_mistake_on_one_rank_reaches_the_other(gdn, stage):
    def work(ranks):
        def pick(here, good, bad):
            return bad if here == stage and ranks._groups["prefill"].rank == 1 else good

        layer = attnkit.load_layer(pick("path", gdn.folder, "/none"), 1, device="cpu", ranks=ranks)
        cache = layer.new_cache(tokens=pick("cache", 8, "many"))
        pieces = layer.cut([8], pick("cut", None, [4, 4]))
        shape = (pick("rows", 4, 8), pick("call", gdn.hidden_size, 3))
        layer(np.zeros(shape, np.float32), cache, pieces)

    bystander, culprit = (it.exception() for it in on_threads(2, "prefill", work))
    assert isinstance(culprit, ValueError)
    assert isinstance(bystander, RuntimeError if stage in ("call", "rows") else ValueError)
    assert "rank 1 failed" in str(bystander)
    assert str(culprit)[:12] in str(bystander)


def test_groups_outlast_a_failure_to_set_up(gdn, tmp_path):
    (tmp_path / "config.json").write_text("{")

    def work(ranks):
        for bad in ("/none", tmp_path):
            path = bad if ranks._groups["tensor"].rank == 1 else gdn.folder
            with pytest.raises(ValueError, match=r"/none|config\.json"):
                attnkit.load_layer(path, 1, device="cpu", ranks=ranks)
        layer = attnkit.load_layer(gdn.folder, 1, device="cpu", dtype="float32", ranks=ranks)
        with pytest.raises(ValueError, match="tokens"):
            layer.new_cache(tokens=0)
        return layer(gdn.input(9), layer.new_cache(tokens=9))

    for future in on_threads(2, "tensor", work):
        assert_close(future.result(), gdn.expected(9).output, "float32")


def test_bad_arguments(gdn):
    with pytest.raises(ValueError, match=r"tensor must be a torch\.distributed process group"):
        parallel.Ranks(tensor=2)
    with pytest.raises(ValueError, match=r"ranks must be an attnkit\.parallel\.Ranks"):
        attnkit.load_layer(gdn.folder, 1, ranks=parallel.threads(1)[0])
    with pytest.raises(ValueError, match="timeout must be positive"):
        parallel.threads(2, timeout=0)
    with pytest.raises(ValueError, match="loaded with prefill ranks"):
        gdn.load("cpu").cut([8])


@pytest.fixture
def lone_process_group(tmp_path):
    """Gives a function that starts a group of one rank, as NCCL takes only one for each GPU."""

    def start(backend):
        dist.init_process_group(backend, f"file://{tmp_path / 'store'}", rank=0, world_size=1)
        return parallel.Ranks(tensor=dist.group.WORLD, prefill=dist.group.WORLD)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


def assert_runs_in_pieces(gdn, device, ranks):
    layer = attnkit.load_layer(gdn.folder, 1, device=device, ranks=ranks)
    y = layer(for_layer(layer, gdn.input(40)), layer.new_cache(tokens=40), layer.cut([40]))
    assert_close(y, gdn.expected(40).output, "bfloat16")


def test_a_process_group_on_nccl(gdn, gpu, lone_process_group):
    assert_runs_in_pieces(gdn, gpu, lone_process_group("nccl"))


def test_a_process_group_outlasts_a_device_that_it_cannot_serve(gdn, lone_process_group):
    ranks = lone_process_group("gloo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
        with pytest.raises(ValueError, match="cannot serve a layer on cpu"):
            attnkit.load_layer(gdn.folder, 1, device="cpu", ranks=ranks)
    assert_runs_in_pieces(gdn, "cpu", ranks)
