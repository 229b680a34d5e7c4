"""Whole language models of each family that `accelerate` serves, small and with seeded weights."""

import copy
import functools

import torch
import transformers

import models

DECODER = models.DECODER | {"num_hidden_layers": 2, "eos_token_id": None}
HYBRID = DECODER | {"layer_types": ["linear_attention", "full_attention"]}
GDN = HYBRID | models.gdn_sizes(64, 1, 2, 128, 128)
EXPERTS = models.EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}
# With few index heads, many scores are exactly zero, and torch breaks such ties as it likes.
SPARSE = DECODER | {"hidden_size": 64, "q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 24}
SPARSE |= {"index_n_heads": 32, "index_topk": 24}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "mscale": 1.5,
    "mscale_all_dim": 1.0,
}

CONFIGS = {
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**GDN),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeTextConfig(**GDN, **EXPERTS),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **HYBRID, **EXPERTS, **models.gdn_sizes(64, 2, 4, 32, 48)
    ),
    "kimi_linear": lambda: transformers.KimiLinearConfig(
        **HYBRID,
        **models.EXPERTS,
        **models.LATENT,
        hidden_size=64,
        linear_num_heads=2,
        linear_head_dim=128,
        num_local_experts=2,
    ),
    "inkling": lambda: transformers.InklingTextConfig(
        **DECODER | {"num_key_value_heads": 1},
        hidden_size=64,
        layer_types=["hybrid_sliding", "hybrid"],
        mlp_layer_types=["dense"] * 2,
        head_dim=64,
        rel_extent=48,
        log_scaling_n_floor=16,
        swa_num_attention_heads=4,
        swa_num_key_value_heads=2,
        swa_head_dim=64,
        sliding_window_size=13,
        logits_mup_width_multiplier=1.0,
    ),
    "deepseek_v32": lambda: transformers.DeepseekV32Config(
        **SPARSE, rope_parameters=YARN | {"original_max_position_embeddings": 4096}
    ),
    "glm_moe_dsa": lambda: transformers.GlmMoeDsaConfig(**SPARSE, indexer_types=["full", "shared"]),
}


def seeded(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-1, 2)
            elif name.endswith("dt_bias"):
                weight.uniform_(-7, -1)
            elif weight.ndim == 1:
                weight += torch.randn_like(weight) / 4
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


@functools.cache
def _seeded(family):
    return seeded(CONFIGS[family]())


def stock(family, device="cpu"):
    return copy.deepcopy(_seeded(family)).to(device)


def prompt(length, seed=0):
    return torch.randint(3, 256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def left_padded(prompts, device):
    width = max(map(len, prompts))
    return torch.tensor([[0] * (width - len(it)) + it for it in prompts], device=device)


def generate(model, ids, **options):
    """Token 0 is padding, and is never generated."""
    settings = {"max_new_tokens": 6, "do_sample": False, "suppress_tokens": [0]}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, attention_mask=(ids != 0).long(), **settings | options)
