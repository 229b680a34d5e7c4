"""Runs the README's Python snippets and attnkit commands, with small models for those they name."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import attnkit
import whole_models
from oracle import assert_close

README = (Path(__file__).parents[2] / "README.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("snippet", blocks("python"), ids=lambda _: "snippet")
def test_python_snippets(snippet, kda, tmp_path, monkeypatch):
    """A snippet may use the hidden states `x`, and a transformers `model` with its `input_ids`."""
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r'(?:load_layer|from_pretrained)\("([^"]+)"', snippet):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(kda.folder)
    if "cuda:0" not in attnkit.devices():
        snippet = snippet.replace('"cuda"', '"cpu"')
    names = {
        "attnkit": attnkit,
        "x": kda.input(701),
        "model": whole_models.stock("qwen3_5"),
        "input_ids": torch.tensor([whole_models.prompt(5)]),
    }
    exec(snippet, names)
    assert "y" in names or "report" in names, "this test checks nothing of the snippet"
    if "y" in names:
        assert names["y"].shape == names["x"].shape
        assert names["y"].isfinite().all()
    if "report" in names:
        assert names["report"].replaced


def test_commands(kda, tmp_path):
    lines = re.findall(r"^build/bin/(attnkit .*)", "".join(blocks("sh")), re.MULTILINE)
    (tmp_path / "MODEL_FOLDER").symlink_to(kda.folder)
    save_file({"input": kda.input(9)}, tmp_path / "in.safetensors")
    for line in lines:
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        subprocess.run(command, cwd=tmp_path, check=True)
    layer = attnkit.load_layer(kda.folder, 0, device="reference", dtype="float32")
    expected = layer(kda.input(9), layer.new_cache(tokens=9))
    assert_close(load_file(tmp_path / "out.safetensors")["output"], expected, "bfloat16")
