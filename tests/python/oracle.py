"""What transformers computes in float64, and how close a result must be."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

# Relative L2 error.
LIMITS = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 1e-2, "float16": 1e-2}


class StayInFloat64(TorchFunctionMode):
    """The modules cast to float32 for accuracy, which would cost a float64 run its own."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


class Expected(NamedTuple):
    output: np.ndarray
    state: dict


def run_module(module, config, x):
    """One sequence, [tokens, hidden], through a module from a zero state."""
    run = run_inkling if hasattr(module, "r_proj") else run_delta_rule
    with torch.no_grad(), StayInFloat64():
        x = torch.as_tensor(x).double()[None]
        return run(copy.deepcopy(module).double(), x, DynamicCache(config=config))


def run_inkling(module, x, cache):
    positions = torch.arange(x.shape[1])
    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (module.sliding_window or len(positions)))
    mask = torch.zeros(visible.shape, dtype=x.dtype).masked_fill(~visible, -torch.inf)
    module.config._attn_implementation = "eager"
    output, _ = module(x, mask[None, None], past_key_values=cache)
    kept = cache.layers[module.layer_idx]
    state = {
        "conv": torch.cat([kept.conv_states[i][0] for i in (0, 1)]).T[1:].numpy(),
        "keys": kept.keys[0].transpose(0, 1).numpy(),
        "values": kept.values[0].transpose(0, 1).numpy(),
    }
    return Expected(output[0].numpy(), state)


def run_delta_rule(module, x, cache):
    output = module(hidden_states=x, cache_params=cache)
    kept = cache.layers[module.layer_idx]
    state = {
        "conv": kept.conv_states[0][0].T[1:].numpy(),  # transformers keeps one input too many
        "recurrent": kept.recurrent_states[0][0].transpose(1, 2).numpy(),
    }
    return Expected(output[0].numpy(), state)


def to_float64(values):
    if isinstance(values, torch.Tensor):
        return values.double().cpu().numpy()
    return values.astype(np.float64)


def relative_error(actual, expected):
    actual, expected = to_float64(actual), to_float64(expected)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, dtype, what="output"):
    error = relative_error(actual, expected)
    assert error <= LIMITS[dtype], f"{what}: relative error {error:.2e} in {dtype}"


def assert_sequence(output, state, expected, dtype):
    assert_close(output, expected.output, dtype)
    assert state.keys() == expected.state.keys()
    for name, values in expected.state.items():
        assert_close(state[name], values, dtype, name)


def snapshot(cache):
    """Everything that a cache holds, in a form that == compares bit for bit."""
    return [
        (length, {name: values.tobytes() for name, values in cache.state(i).items()})
        for i, length in enumerate(cache.lengths)
    ]
