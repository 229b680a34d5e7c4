"""Small DeepSeek-V3.2 and GLM models, and what their transformers modules compute."""

import copy
import functools
from typing import NamedTuple

import torch
import transformers

import attnkit
from oracle import StayInFloat64

TOKENS = 120
TOP_K = 40

COMMON = {
    "vocab_size": 32,
    "hidden_size": 96,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 40,
    "index_n_heads": 32,
    "index_topk": TOP_K,
    "pad_token_id": 0,
}


def deepseek():
    """The two gains differ, so that YaRN changes the amplitude as well as the softmax's scale."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0}
    yarn |= {"mscale_all_dim": 0.5, "original_max_position_embeddings": 4096}
    config = transformers.DeepseekV32Config(**COMMON, rope_parameters=yarn)
    return transformers.DeepseekV32ForCausalLM(config)


def glm():
    """Layer 2 shares the lists of layer 1."""
    config = transformers.GlmMoeDsaConfig(
        **COMMON,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 8e6},
        indexer_rope_interleave=True,
        index_topk_freq=2,
    )
    return transformers.GlmMoeDsaForCausalLM(config)


class Expected(NamedTuple):
    output: torch.Tensor
    lists: torch.Tensor  # as attnkit writes them: rising, then -1
    latent: torch.Tensor
    index: torch.Tensor | None


def interleaved(halves):
    """transformers leaves turned pairs split in halves."""
    return halves.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)


def in_rising_order(chosen):
    """transformers fills the list of an early token with positions that its mask then hides."""
    rows = len(chosen)
    chosen = chosen.masked_fill(chosen > torch.arange(rows)[:, None], rows).sort().values
    return chosen.masked_fill(chosen == rows, -1).int()


class Saved:
    def __init__(self, family, folder):
        torch.manual_seed(0)
        model = {"deepseek": deepseek, "glm": glm}[family]().eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(std=weight.shape[1] ** -0.5)
            else:
                weight.uniform_(*((-0.5, 0.5) if name.endswith("bias") else (0.5, 1.5)))
        self.rotary = copy.deepcopy(model.model.rotary_emb)  # which must stay float32
        model.bfloat16().save_pretrained(folder)
        model.config._attn_implementation = "eager"
        self.folder = folder
        self.model = model
        self.x = torch.randn(TOKENS, model.config.hidden_size).bfloat16().half().float()
        self.expected = functools.cache(self._run)

    def load(self, device, dtype="float32", index=1):
        return attnkit.load_layer(self.folder, index, device=device, dtype=dtype)

    def _run(self, index=1):
        config = self.model.config
        module = copy.deepcopy(self.model.model.layers[index].self_attn).double()
        for norm in (module.q_a_layernorm, module.kv_a_layernorm):
            norm.variance_epsilon = config.rms_norm_eps  # as in vLLM
        seen = {}
        expand = module.expand_kv

        def record_latent(latent, rotary):
            seen["latent"] = torch.cat([latent, interleaved(rotary)], -1)[0, 0]
            return expand(latent, rotary)

        module.expand_kv = record_latent
        shared = {}
        if module.indexer is None:
            seen["lists"] = self.expected(index - 1).lists[None]
            own = torch.arange(TOKENS)[:, None]
            shared["prev_topk_indices"] = torch.where(seen["lists"] < 0, own, seen["lists"])
        else:
            module.indexer.register_forward_hook(lambda *call: seen.update(lists=call[2]))
        angles = tuple(it.double() for it in self.rotary(self.x, torch.arange(TOKENS)[None]))
        mask = torch.full((1, 1, TOKENS, TOKENS), -torch.inf, dtype=torch.float64).triu(1)
        cache = transformers.DynamicCache(config=config)
        with StayInFloat64():
            output = module(self.x.double()[None], angles, mask, cache, **shared)[0][0]
        if module.indexer is None:
            return Expected(output, seen["lists"][0], seen["latent"], None)
        keys = cache.layers[index].indexer_keys[0]
        if getattr(config, "indexer_rope_interleave", False):
            keys[:, : config.qk_rope_head_dim] = interleaved(keys[:, : config.qk_rope_head_dim])
        return Expected(output, in_rising_order(seen["lists"][0]), seen["latent"], keys)
