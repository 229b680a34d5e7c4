"""Small transformers models with seeded weights, written by save_pretrained."""

import math

import torch
import transformers

import attnkit
import oracle

DECODER = {
    "vocab_size": 256,
    "num_hidden_layers": 4,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "rms_norm_eps": 2.0**-18,  # no default, and exact in the float32 that the library keeps it in
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def gdn_sizes(hidden, key_heads, value_heads, key_dim, value_dim):
    return {
        "hidden_size": hidden,
        "head_dim": 64,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }


def qwen3_next():
    config = transformers.Qwen3NextConfig(
        **DECODER,
        **EXPERTS,
        **gdn_sizes(192, 2, 4, 128, 128),
        num_experts=2,
        shared_expert_intermediate_size=16,
    )
    return transformers.Qwen3NextForCausalLM(config)


def qwen3_5_text():
    config = transformers.Qwen3_5TextConfig(**DECODER, **gdn_sizes(136, 2, 6, 64, 96))
    return transformers.Qwen3_5ForCausalLM(config)


def qwen3_5():
    """As released: a vision tower, and the language model's fields under text_config."""
    config = transformers.Qwen3_5Config(
        text_config=DECODER | gdn_sizes(256, 4, 4, 128, 128) | {"num_hidden_layers": 8},
        vision_config=VISION | {"out_hidden_size": 256, "num_position_embeddings": 16},
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


def kimi_linear():
    config = transformers.KimiLinearConfig(
        **DECODER,
        **EXPERTS,
        **LATENT,
        hidden_size=256,
        linear_num_heads=2,
        linear_head_dim=128,
        num_local_experts=2,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
    )
    return transformers.KimiLinearForCausalLM(config)


def glm5_next():
    """KDA with a lower bound on the log-decay."""
    sizes = {"hidden_size": 160, "linear_num_heads": 3, "linear_head_dim": 64}
    indexer = {"q_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16}
    config = transformers.Glm5NextConfig(
        text_config=DECODER | EXPERTS | LATENT | sizes | indexer | {"n_routed_experts": 2},
        vision_config=VISION | {"out_hidden_size": 160, "projection_intermediate_size": 32},
    )
    return transformers.Glm5NextForConditionalGeneration(config)


def inkling(layer_types):
    """Tests pass the window, the extent and the start of length scaling within a few tokens."""
    config = transformers.InklingTextConfig(
        **DECODER | {"num_attention_heads": 8, "num_key_value_heads": 1},
        hidden_size=144,
        layer_types=layer_types * 2,
        mlp_layer_types=["dense"] * 4,
        head_dim=128,
        rel_extent=48,
        log_scaling_n_floor=16,
        log_scaling_alpha=0.125,  # exact in float32
        swa_num_attention_heads=6,
        swa_num_key_value_heads=2,
        swa_head_dim=64,
        sliding_window_size=13,
    )
    return transformers.InklingForCausalLM(config)


def inkling_global():
    return inkling(["hybrid_sliding", "hybrid"])


def inkling_local():
    return inkling(["hybrid", "hybrid_sliding"])


BUILDERS = (qwen3_next, qwen3_5_text, kimi_linear, glm5_next, inkling_global, inkling_local)
FAMILIES = {build.__name__: build for build in BUILDERS}


def supported_modules(model):
    """The KDA, GDN and Inkling modules, by layer index."""
    return {
        m.layer_idx: m
        for m in model.modules()
        if hasattr(m, "layer_idx")
        and any(hasattr(m, it) for it in ("A_log", "forget_gate", "r_proj"))
    }


def seeded(build):
    """A bfloat16 model in which every attention weight matters, and memory is long and short."""
    torch.manual_seed(0)
    model = build().eval().requires_grad_(False)
    for module in supported_modules(model).values():
        for name, weight in module.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(math.log(0.5), math.log(8))
            elif name.endswith("dt_bias"):
                weight.uniform_(-7, -1)
            elif name.endswith("norm.weight"):
                weight.uniform_(0.5, 1.5)
            elif name == "rel_logits_proj.proj":
                weight.normal_(std=weight.shape[0] ** -0.5)
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.bfloat16()


class Saved:
    """A seeded model on disk, and what transformers says that one of its layers gives."""

    index = 1

    def __init__(self, family, folder):
        model = seeded(FAMILIES[family])
        model.save_pretrained(folder)
        self.folder = folder
        self.config = model.config.get_text_config()
        self.hidden_size = self.config.hidden_size
        self._module = supported_modules(model)[self.index]
        self._expected = {}

    def load(self, device, dtype="float32"):
        return attnkit.load_layer(self.folder, index=self.index, device=device, dtype=dtype)

    def input(self, tokens, seed=0):
        """float32 values that all types hold, so that all share one expected result."""
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, self.hidden_size, generator=generator)
        return x.bfloat16().half().float()

    def expected(self, tokens, seed=0):
        if (tokens, seed) not in self._expected:
            x = self.input(tokens, seed)
            self._expected[tokens, seed] = oracle.run_module(self._module, self.config, x)
        return self._expected[tokens, seed]


def for_layer(layer, x):
    """`x` in the layer's own type and memory."""
    device = "cpu" if layer.device == "reference" else layer.device
    return x.to(device, getattr(torch, layer.dtype))


def run_in_chunks(layer, x, chunks, **cache_options):
    """Feeds one sequence in calls of these lengths, repeated. Returns the output and the state."""
    cache = layer.new_cache(sequences=1, tokens=len(x), **cache_options)
    outputs = []
    while (done := cache.lengths[0]) < len(x):
        outputs.append(layer(x[done : done + chunks[len(outputs) % len(chunks)]], cache))
    return torch.cat(outputs), cache.state(0)
