"""The installed package as a user first meets it."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import attnkit
from oracle import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_prefill_beside_a_decode(kda, device):
    layer = attnkit.load_layer(str(kda.folder), index=kda.index, device=device, dtype="bfloat16")
    cache = layer.new_cache(sequences=2, tokens=32768)
    y = layer(torch.cat([kda.input(700), kda.input(1, seed=1)]), cache, lengths=[700, 1])
    assert_close(y[:700], kda.expected(700).output, "bfloat16")
    assert_close(y[700:], kda.expected(1, seed=1).output, "bfloat16")


def test_defaults_and_properties(gdn, kda):
    layer = attnkit.load_layer(gdn.folder, index=0)
    assert (layer.kind, layer.hidden_size, layer.dtype) == ("gdn", 192, "bfloat16")
    assert layer.device == attnkit.devices()[0]
    assert attnkit.devices()[-2:] == ["cpu", "reference"]
    assert repr(kda.load(torch.device("cpu"))) == (
        "<attnkit.Layer kind=kda hidden_size=256 dtype=float32 device=cpu>"
    )


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("bf16", "bfloat16"),
        (torch.bfloat16, "bfloat16"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (np.float16, "float16"),
        (np.dtype("float32"), "float32"),
    ],
)
def test_dtype_spellings(gdn, spelling, name):
    assert gdn.load("cpu", spelling).dtype == name


def test_numpy_needs_no_torch(gdn, device, tmp_path):
    np.save(tmp_path / "x.npy", gdn.input(20).numpy())
    script = """
import sys, numpy, attnkit
_, folder, index, device, work = sys.argv
layer = attnkit.load_layer(folder, index=int(index), device=device)
numpy.save(f"{work}/y.npy", layer(numpy.load(f"{work}/x.npy"), layer.new_cache(tokens=20)))
assert "torch" not in sys.modules
"""
    python("-c", script, gdn.folder, gdn.index, device, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), gdn.expected(20).output, "bfloat16")


@pytest.mark.parametrize("host", ["cpu:0", "reference"])
def test_a_forked_child_runs_a_layer_that_its_parent_has_used(gdn, host):
    script = """
import os, signal, sys, numpy, attnkit
layer = attnkit.load_layer(sys.argv[1], index=int(sys.argv[2]), device=sys.argv[3])
x = numpy.random.default_rng(0).standard_normal((40, layer.hidden_size))
before = layer(x, layer.new_cache(tokens=40))
child = os.fork()
signal.alarm(60)
assert (layer(x, layer.new_cache(tokens=40)) == before).all()
assert child == 0 or os.wait()[1] == 0
"""
    python("-c", script, gdn.folder, gdn.index, host)


@pytest.mark.parametrize("container", ["list", "iter"])
def test_python_exits_while_a_daemon_thread_runs_a_layer(gdn, container):
    script = f"""
import sys, threading, numpy, attnkit
layer = attnkit.load_layer(sys.argv[1], index=int(sys.argv[2]), device="cpu", dtype="float32")
x, cache = numpy.zeros((3, layer.hidden_size), "float32"), layer.new_cache(tokens=10**9)
running = threading.Event()
def loop():
    while True:
        layer(x, cache, {container}([3]))
        running.set()
threading.Thread(target=loop, daemon=True).start()
print(running.wait(60))
"""
    assert python("-c", script, gdn.folder, gdn.index).strip() == "True"


def test_the_command_is_in_the_package(gdn):
    assert "gdn" in python("-m", "attnkit", "info", gdn.folder)
    assert attnkit.__version__ in python("-m", "attnkit", "--version")


def test_the_example(kda):
    assert "[110, 30]" in python(EXAMPLES / "prefill_then_decode.py", kda.folder, 0)
