"""Small Llama and Qwen models with seeded weights, and the ways to run their layers."""

import copy
import functools
import gc
import weakref

import numpy as np
import torch
import transformers

from attnkit.static import Form, Manager
from oracle import StayInFloat64

VOCAB = 12  # so few that n-grams recur
INDEX = 1
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FAMILIES = {
    "llama": (transformers.LlamaConfig, {"head_dim": 64, "rope_parameters": LLAMA3}),
    "qwen2": (transformers.Qwen2Config, {}),
    "qwen3": (transformers.Qwen3Config, WINDOW | {"head_dim": 16, "attention_bias": True}),
}
FORMS = [
    Form("split"),
    Form("split", conv=True, transposed_keys=True, masked_softmax=True, rope_layout="interleaved"),
    Form("multi_head"),
    Form("multi_head", conv=True, transposed_keys=True, rope_layout="interleaved"),
    Form("decomposed"),
    Form("decomposed", transposed_keys=True, masked_softmax=True, rope_layout="interleaved"),
]


def form_id(form):
    return form.name + ("+options" if form.transposed_keys else "")


@functools.cache
def model_of(family):
    """float32, with weights that bfloat16 holds. Callers must not change it."""
    config_type, fields = FAMILIES[family]
    config = config_type(
        **fields,
        vocab_size=VOCAB,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=200,
        rms_norm_eps=1e-2,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            is_projection = weight.ndim == 2 and "embed" not in name
            weight.normal_(std=weight.shape[-1] ** -0.5 if is_projection else 0.5)
        weight.copy_(weight.bfloat16())
    # The final states share a large mean, which would make the model repeat one token.
    states = model.model(torch.randint(VOCAB, (16, 40))).last_hidden_state
    mean = torch.nn.functional.normalize(states.mean((0, 1)), dim=0)
    head = model.lm_head.weight
    head.copy_((head - torch.outer(head @ mean, mean)).bfloat16())
    return model


def attention_of(family):
    return model_of(family).model.layers[INDEX].self_attn


@functools.cache
def layer_case(family, tokens=40):
    """An input [2, tokens, hidden], and what the transformers layer gives in float64."""
    model = copy.deepcopy(model_of(family)).double()
    attention = model.model.layers[INDEX].self_attn
    x = torch.randn(2, tokens, 48, generator=torch.Generator().manual_seed(1)).bfloat16().double()
    positions = torch.arange(tokens)
    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (getattr(attention, "sliding_window", None) or tokens))
    with StayInFloat64():
        turns = model.model.rotary_emb(x, positions[None])
        y, _ = attention(x, turns, visible[None, None])
    return x.float().numpy(), y.numpy()


def layer_manager(family, **options):
    options = {"step_lengths": [1, 11], "cache_lengths": 40} | options
    return Manager(model_of(family).config, batch=2, layer=INDEX, **options)


def feed(manager, run, x, chunks=(11, 1, 7)):
    """Takes `x` through `run(step)`, which fills the step's "y", in calls of these lengths."""
    outputs = []
    while (done := manager.position) < x.shape[1]:
        rows = min(chunks[len(outputs) % len(chunks)], x.shape[1] - done)
        step = manager.prepare(rows)
        step.inputs["x"][:, :rows] = x[:, done : done + rows]
        run(step)
        outputs.append(step.outputs["y"][:, :rows].copy())
        manager.commit(0, rows)
    return np.concatenate(outputs, axis=1)


def check_frees_managers(runner, model, **options):
    manager = Manager(model, **options)
    manager.prefill(runner, [1])
    step = weakref.ref(manager.steps[0])
    del manager
    gc.collect()
    assert step() is None


PROMPT = [3, 7, 1, 1, 9, 4, 3, 7, 1, 0, 11, 5, 2, 8]


@functools.cache
def greedy_tokens(family, count=30):
    output = model_of(family).generate(
        torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False
    )
    return output[0, len(PROMPT) :].tolist()
