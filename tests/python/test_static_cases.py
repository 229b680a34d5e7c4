"""The static reference cases, in the format of `attnkit check`, through the exportable forms."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from attnkit.static import Manager, export
from attnkit.static.modules import convert_layer
from attnkit.static.runners import ExecuTorchRunner, OnnxRunner, TorchRunner
from static_models import FORMS, feed, form_id

FOLDER = Path(os.environ.get("ATTNKIT_TEST_CASES", Path(__file__).parents[3] / "shared" / "golden"))
CASES = sorted(FOLDER.glob("static-*"))
LIMITS = {"float32": 1e-4, "bfloat16": 4e-2}  # largest error over largest output
STYLES = ("shift_pointer", "smart_mask")
LENGTHS = (1, 7, 32)

every_case = pytest.mark.parametrize("case", CASES, ids=lambda it: it.name)
every_form = pytest.mark.parametrize("form", FORMS, ids=form_id)


@functools.cache
def read(case):
    """The transformers module, the input and the output."""
    index = json.loads((case / "case.json").read_text())["layer"]
    config = transformers.AutoConfig.from_pretrained(case)
    with torch.device("meta"):
        attention = transformers.AutoModel.from_config(config).layers[index].self_attn
    prefix = f"model.layers.{index}.self_attn."
    weights = load_file(case / "model.safetensors")
    attention.load_state_dict(
        {name.removeprefix(prefix): it.float() for name, it in weights.items()}, assign=True
    )
    io = load_file(case / "io.safetensors")
    return attention, *(io[name].float().numpy()[None] for name in ("input", "output"))


def manager_of(case, form, lengths, **options):
    attention, x, _ = read(case)
    window = getattr(attention, "sliding_window", None)
    options |= {"step_lengths": lengths, "cache_lengths": (window or x.shape[1]) - 1}
    return Manager(case, form=form, layer=attention.layer_idx, **options)


def check(case, form, runner, chunkings, dtype="float32"):
    _, x, expected = read(case)
    for style in STYLES:
        for chunks in chunkings:
            y = feed(manager_of(case, form, chunks, style=style, dtype=dtype), runner, x, chunks)
            error = np.abs(y.astype(float) - expected).max() / np.abs(expected).max()
            assert error <= LIMITS[dtype], f"{style} in steps of {chunks}"


@every_case
@every_form
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_under_torch(case, form, dtype):
    layer = convert_layer(read(case)[0], form).to(getattr(torch, dtype))
    check(case, form, TorchRunner(layer), [[7], [32, 1], [256]], dtype)


@pytest.mark.slow
@every_case
@every_form
def test_under_onnx_runtime(case, form, tmp_path):
    pytest.importorskip("onnxruntime")
    export.to_onnx(convert_layer(read(case)[0], form), manager_of(case, form, LENGTHS), tmp_path)
    check(case, form, OnnxRunner(tmp_path), [[it] for it in LENGTHS])


@pytest.mark.slow
@every_case
@every_form
def test_under_executorch(case, form, tmp_path):
    pytest.importorskip("executorch")
    path = tmp_path / "layer.pte"
    export.to_executorch(convert_layer(read(case)[0], form), manager_of(case, form, LENGTHS), path)
    check(case, form, ExecuTorchRunner(path), [[it] for it in LENGTHS])
