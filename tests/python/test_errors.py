"""Bad input raises a ValueError that names the cause, and changes nothing."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import attnkit
from oracle import snapshot

X = np.ones((4, 192), np.float32)

BAD_CALLS = {
    "list": ({"x": X.tolist()}, "NumPy array or a torch tensor, got list"),
    "width": ({"x": X[:, :100]}, r"\[tokens, hidden_size=192\], got \[4, 100\]"),
    "batch_axis": ({"x": X[None]}, r"got \[1, 4, 192\]"),
    "vector": ({"x": X[0]}, r"got \[192\]"),
    "numpy_integers": ({"x": X.astype(np.int32)}, "dtype of x .* got int32"),
    "numpy_complex": ({"x": X.astype(np.complex64)}, "got complex64"),
    "torch_integers": ({"x": torch.ones(4, 192, dtype=torch.long)}, "got int64"),
    "sparse": ({"x": torch.ones(4, 192).to_sparse()}, "dense tensor"),
    "meta": ({"x": torch.ones(4, 192, device="meta")}, "on meta"),
    "no_lengths": ({"lengths": None}, "lengths is required .* 2 sequences"),
    "too_few_lengths": ({"lengths": [4]}, "2 sequences, got 1"),
    "wrong_sum": ({"lengths": [1, 1]}, "4 rows of x, got 2"),
    "negative_length": ({"lengths": [5, -1]}, r"lengths\[1\] must not be negative"),
    "float_lengths": ({"lengths": [2.0, 2.0]}, "list of integers"),
    "scalar_lengths": ({"lengths": 4}, "list of integers"),
    "unordered_lengths": ({"lengths": {1, 3}}, "list of integers"),
    "past_the_limit": ({"lengths": [0, 4]}, "sequence 1 .* tokens=6"),
    "no_cache": ({"cache": None}, "new_cache, got NoneType"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_leaves_the_cache_unchanged(gdn, device, case):
    layer = gdn.load(device)
    cache = layer.new_cache(sequences=2, tokens=6)
    layer(X, cache, lengths=[1, 3])
    before = snapshot(cache)
    arguments, message = BAD_CALLS[case]
    with pytest.raises(ValueError, match=message):
        layer(**{"x": X, "cache": cache, "lengths": [2, 2]} | arguments)
    assert snapshot(cache) == before


def test_the_cache_of_another_layer_of_the_same_shape(gdn):
    other = attnkit.load_layer(gdn.folder, index=0, device="cpu", dtype="float32")
    with pytest.raises(ValueError, match="another layer"):
        gdn.load("cpu")(X, other.new_cache(tokens=8))


@pytest.mark.parametrize("name", ["sequences", "tokens"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "2", None, True, 10**30])
def test_bad_cache_sizes(gdn, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        gdn.load("cpu").new_cache(**{"sequences": 1, "tokens": 1, name: value})


@pytest.mark.parametrize("method", ["reset", "state"])
@pytest.mark.parametrize("sequence", [-1, 2])
def test_no_such_sequence(gdn, method, sequence):
    cache = gdn.load("cpu").new_cache(sequences=2, tokens=1)
    with pytest.raises(ValueError, match="sequence must be from 0 to 1"):
        getattr(cache, method)(sequence)


BAD_LOADS = {
    "no_path": ({"path": None}, "path must be"),
    "negative_index": ({"index": -1}, "index must be"),
    "index_past_the_end": ({"index": 17}, "17"),
    "another_kind_of_layer": ({"index": 3}, "full_attention"),
    "unknown_device": ({"device": "tpu"}, "unknown device 'tpu'"),
    "absent_gpu": ({"device": "cuda:99"}, "(?i)cuda|nvidia|gpu"),
    "unknown_dtype": ({"dtype": "float8"}, "dtype must be .* got float8"),
    "integer_dtype": ({"dtype": torch.int32}, "got int32"),
    "float64_off_the_reference": ({"dtype": "float64"}, "f64"),
}


@pytest.mark.parametrize("case", BAD_LOADS)
def test_bad_load_arguments(gdn, case):
    arguments, message = BAD_LOADS[case]
    with pytest.raises(ValueError, match=message):
        attnkit.load_layer(**{"path": gdn.folder, "index": 0, "device": "cpu"} | arguments)


@pytest.mark.parametrize("caught_as", [ValueError, FileNotFoundError])
def test_a_missing_folder(tmp_path, caught_as):
    with pytest.raises(caught_as, match="nowhere"):
        attnkit.load_layer(tmp_path / "nowhere", index=0)


def remove_config(folder):
    (folder / "config.json").unlink()


def truncate_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])


def remove_tensor(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["model.layers.0.linear_attn.A_log"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def change_hidden_size(folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_size": 200}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (remove_config, "config.json"),
        (truncate_weights, "model.safetensors"),
        (remove_tensor, "A_log"),
        (change_hidden_size, "200"),
    ],
)
def test_a_damaged_checkpoint(gdn, tmp_path, damage, message):
    folder = shutil.copytree(gdn.folder, tmp_path / "model")
    damage(folder)
    with pytest.raises(ValueError, match=message):
        attnkit.load_layer(folder, index=0, device="cpu")
