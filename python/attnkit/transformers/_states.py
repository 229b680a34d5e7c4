"""The convolution and recurrent states in a cache of transformers, as pools with a slot per row.

They are fetched on every call, because beam search replaces them.
"""

from typing import Any

import torch


def _checked(state: torch.Tensor, sequences: int) -> torch.Tensor:
    if state.shape[0] != sequences:
        raise ValueError(f"the cache holds {state.shape[0]} sequences, but the input {sequences}")
    return state


def conv_history(
    layer: Any, index: int, sequences: int, channels: int, width: int, like: torch.Tensor
) -> torch.Tensor:
    """[sequences, width - 1, channels]. Without a cache layer it is for this call alone."""
    if layer is None:
        return like.new_zeros(sequences, width - 1, channels)
    if not layer.is_conv_states_initialized[index]:
        layer.lazy_initialization(
            conv_states=like.new_empty(sequences, channels, 0),
            state_idx=index,
            conv_kernel_size=width,
        )
    # transformers keeps one more input, which no later token reads.
    return _checked(layer.conv_states[index], sequences)[:, :, 1:].transpose(1, 2)


def recurrent_state(layer: Any, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    if layer is None:
        return like.new_zeros(shape, dtype=torch.float32)
    if not layer.is_recurrent_states_initialized[0]:
        layer.lazy_initialization(recurrent_states=like.new_empty(shape, dtype=torch.float32))
    return _checked(layer.recurrent_states[0], shape[0])
