"""Runs `ops.delta_mixer` on vLLM's metadata, and on its caches in place."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from attnkit import ops
from attnkit._inference import size_obstacle
from attnkit.vllm._plugin import decide, hold_in_fp32, mark_compiled_graphs

Rows = dict[str, Any]  # the mixer's inputs that have a row for each token


def take(layer: Any, vllm_config: Any, head_dim: int, norm: Any, activation: str = "silu") -> bool:
    """Readies a newly built layer, unless it must stay with vLLM."""
    obstacle = size_obstacle(head_dim, layer.conv1d.weight.shape[-1])
    if activation not in ("silu", "swish"):
        obstacle = f"attnkit lacks its activation, {activation}"
    if not decide(layer.prefix, obstacle):
        return False
    hold_in_fp32(layer.conv1d.weight, layer.A_log, layer.dt_bias, norm.weight)
    mark_compiled_graphs(vllm_config)
    return True


def mix(layer: Any, rows: Rows, settings: dict[str, Any], output: torch.Tensor) -> None:
    metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if metadata is None:
        _profile(layer, rows, settings, output)
        return
    arguments = settings | _pools(layer.kv_cache, rows["q"])
    if metadata.spec_sequence_masks is None:
        ops.delta_mixer(_plain_batch(metadata), **rows, **arguments, output=output)
    elif metadata.num_prefills == metadata.num_decodes == 0:
        ops.delta_mixer(_speculative_batch(metadata), **rows, **arguments, output=output)
    else:
        # vLLM describes the two kinds of sequence apart, each with its rows gathered.
        output.zero_()
        for batch, tokens in (
            (_plain_batch(metadata), metadata.non_spec_token_indx),
            (_speculative_batch(metadata), metadata.spec_token_indx),
        ):
            part = output.new_empty(tokens.shape[0], *output.shape[1:])
            gathered = {name: each.index_select(0, tokens) for name, each in rows.items()}
            ops.delta_mixer(batch, **gathered, **arguments, output=part)
            output.index_copy_(0, tokens.long(), part)


def _pools(caches: Any, q: torch.Tensor) -> dict[str, Any]:
    conv, state = caches
    history = conv.transpose(1, 2) if is_conv_state_dim_first() else conv
    keys = q.shape[1] * q.shape[2]
    parts = history.split_with_sizes((keys, keys, history.shape[2] - 2 * keys), 2)
    return {"q_history": parts[0], "k_history": parts[1], "v_history": parts[2], "state": state}


def _plain_batch(metadata: Any) -> ops.Batch:
    offsets = metadata.non_spec_query_start_loc
    return ops.Batch(
        offsets=offsets,
        slots=metadata.non_spec_state_indices_tensor[: offsets.shape[0] - 1],
        has_state=metadata.has_initial_state,
        max_length=None if metadata.num_prefills else 1,
        slot_zero_is_padding=True,
    )


def _speculative_batch(metadata: Any) -> ops.Batch:
    slots = metadata.spec_state_indices_tensor
    return ops.Batch(
        offsets=metadata.spec_query_start_loc,
        slots=slots,
        accepted=metadata.num_accepted_tokens.int(),
        max_length=slots.shape[1],
        slot_zero_is_padding=True,
    )


def _profile(layer: Any, rows: Rows, settings: dict[str, Any], output: torch.Tensor) -> None:
    """vLLM measures memory before it has caches. A call of padding takes the same workspace."""
    kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    caches = [output.new_empty(1, *shape, dtype=dtype) for shape, dtype in kinds]
    zeros = output.new_zeros(2, dtype=torch.int32)
    batch = ops.Batch(offsets=zeros, slots=zeros[:1], slot_zero_is_padding=True)
    ops.delta_mixer(batch, **rows, **settings, **_pools(caches, rows["q"]), output=output)
