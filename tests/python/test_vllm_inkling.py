"""Inkling in a real engine. vLLM has it only for GPUs, so Triton interprets its other kernels."""

import importlib
import json
import os
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from vllm_engines import assert_tokens_of_transformers, engine_of
from whole_models import CONFIGS, prompt, seeded

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)

RELEASED_NAMES = {
    "self_attn.q_proj": "attn.wq_du",
    "self_attn.k_proj": "attn.wk_dv",
    "self_attn.v_proj": "attn.wv_dv",
    "self_attn.r_proj": "attn.wr_du",
    "self_attn.o_proj": "attn.wo_ud",
    "self_attn": "attn",
    ".conv1d": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
}


def save_as_released(model, folder):
    weights = {}
    for name, weight in model.state_dict().items():
        for own, released in RELEASED_NAMES.items():
            name = name.replace(own, released)
        weights[name] = weight
    for index in range(model.config.num_hidden_layers):
        mlp = f"model.layers.{index}.mlp"
        pair = [weights.pop(f"{mlp}.{part}_proj.weight") for part in ("gate", "up")]
        weights[f"{mlp}.w13_dn.weight"] = torch.stack(pair, 1).flatten(0, 1)
    save_file(weights, folder / "model.safetensors")
    config = model.config.to_dict() | {
        "model_type": "inkling_model",
        "architectures": ["InklingForCausalLM"],
        "local_layer_ids": [0],
        "dense_mlp_idx": 2,
        "use_embed_norm": True,
        "use_global_scale": True,
    }
    del config["layer_types"], config["mlp_layer_types"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def without_a_gpu(monkeypatch):
    import triton
    from vllm import triton_utils

    with monkeypatch.context() as patch:
        patch.setattr(triton_utils, "triton", triton)
        patch.setattr(triton_utils, "tl", triton.language)
        for name in ("norm", "qkvr_prep", "sconv", "silu_and_mul"):
            importlib.import_module(f"vllm.models.inkling.nvidia.ops.{name}")
    gpu = SimpleNamespace(multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setenv("LAMPORT_RS_SCONV", "0")

    # It asserts bfloat16, in which near ties would change greedy tokens.
    from vllm.config import get_current_vllm_config
    from vllm.models.inkling.nvidia.sconv_swa_attn import InklingConvState

    def in_float32(self, stock_init=InklingConvState.__init__, **sizes):
        with monkeypatch.context() as patch:
            patch.setattr(get_current_vllm_config().model_config, "dtype", torch.bfloat16)
            stock_init(self, **sizes)
        self._dtype = torch.float32

    monkeypatch.setattr(InklingConvState, "__init__", in_float32)


@pytest.mark.usefixtures("without_a_gpu")
def test_an_engine_with_prefix_caching(vllm_log, tmp_path):
    config = CONFIGS["inkling"]()
    config.update({"head_dim": 128, "swa_head_dim": 128})  # vLLM takes no other
    # Its convolution overwrites other pages unless its own are as large as those of the keys.
    config.update({"hidden_size": 320, "num_key_value_heads": 2})
    model = seeded(config)
    save_as_released(model, tmp_path)
    engine = engine_of(tmp_path, enable_prefix_caching=True, block_size=16)
    assert vllm_log == [f"attnkit runs model.layers.{it}.attn" for it in (0, 1)]
    assert_tokens_of_transformers(engine, model, [prompt(70), prompt(1, 2)])
    (again,) = assert_tokens_of_transformers(engine, model, [prompt(70) + prompt(3, 4)])
    assert again.num_cached_tokens > 0
