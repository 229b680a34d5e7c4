"""Every GDN layer of a whole Qwen3.5 model, on the activations that the model itself produces.

The model is a seeded one in several shards. ATTNKIT_TEST_MODEL=<folder or hub name> puts a released
one in its place, such as Qwen/Qwen3.5-0.8B.
"""

import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import attnkit
import models
import oracle

TEXT = (
    "A recurrent layer keeps a summary of fixed size instead of every key and value. Each token "
    "first lets the summary fade a little, then asks what it already holds for the token's key, "
    "and writes back only the difference. No, no, no, no, no, no, no: saying a word again adds "
    "almost nothing. In 2048 steps the cost is 2048 times that of one."
)


@pytest.fixture(scope="module")
def folder_and_tokens(tmp_path_factory):
    name = os.environ.get("ATTNKIT_TEST_MODEL")
    if name:
        folder = name if Path(name).is_dir() else huggingface_hub.snapshot_download(name)
        return folder, transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    folder = tmp_path_factory.mktemp("sharded")
    models.seeded(models.qwen3_5).save_pretrained(folder, max_shard_size="1MB")
    assert len(list(folder.glob("*.safetensors"))) > 8
    return folder, list(TEXT.encode()[-140:])


@pytest.fixture(scope="module")
def traces(folder_and_tokens):
    """By layer index: the input that the model gave the layer, and the float64 result."""
    folder, tokens = folder_and_tokens
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    config = model.config.get_text_config()
    modules = models.supported_modules(model)
    assert len(modules) == config.layer_types.count("linear_attention") > 0
    inputs = {}

    def record(module, args, kwargs):
        inputs[module.layer_idx] = kwargs["hidden_states"][0]

    hooks = [m.register_forward_pre_hook(record, with_kwargs=True) for m in modules.values()]
    with torch.no_grad():
        model(input_ids=torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return {i: (inputs[i], oracle.run_module(m, config, inputs[i])) for i, m in modules.items()}


def test_every_gdn_layer(folder_and_tokens, traces, device, dtype):
    for index, (x, expected) in traces.items():
        print(f"layer {index}")  # shown on failure
        layer = attnkit.load_layer(folder_and_tokens[0], index, device=device, dtype=dtype)
        prefill_then_decode = [len(x) - 4, 1, 1, 1, 1]
        output, state = models.run_in_chunks(layer, models.for_layer(layer, x), prefill_then_decode)
        oracle.assert_sequence(output, state, expected, dtype)
