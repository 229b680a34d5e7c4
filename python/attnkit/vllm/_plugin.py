"""Makes vLLM build attnkit's subclasses of its layers, in every one of its processes."""

import importlib
import logging
from typing import Any

import attnkit

# The layers override methods that change between releases, and would then be silently wrong.
KNOWN_VERSION = "0.32.0"
_GDN = "vllm.model_executor.layers.mamba.gdn"
_REPLACEMENTS = {
    (f"{_GDN}.qwen_gdn_linear_attn", "QwenGatedDeltaNetAttention"): ("_gdn", "Gdn"),
    (f"{_GDN}.kimi_gdn_linear_attn", "KimiGatedDeltaNetAttention"): ("_kda", "Kda"),
    ("vllm.models.inkling.nvidia.attention", "InklingAttention"): ("_inkling", "Inkling"),
    ("vllm.models.deepseek_v32.attention", "DeepseekV32Attention"): ("_sparse_mla", "SparseMla"),
}

_logger = logging.getLogger("vllm.attnkit")  # vLLM shows only the loggers under its own


def register() -> None:
    """Calling it again changes nothing."""
    import vllm

    if vllm.__version__.partition("+")[0] != KNOWN_VERSION:
        _logger.warning(
            "attnkit takes no layers: it knows vLLM %s, and this is %s",
            KNOWN_VERSION,
            vllm.__version__,
        )
        return
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    # vLLM's own registry covers only GDN and KDA. It would also have us import each layer's GPU
    # kernels in every process, for every model. A class that another plugin put there still wins.
    AttentionLayerBase.__new__ = staticmethod(_construct)


def _construct(kind: type, *_: Any, **__: Any) -> object:
    if found := _REPLACEMENTS.get((kind.__module__, kind.__name__)):
        kind = getattr(importlib.import_module(f"attnkit.vllm.{found[0]}"), found[1])
    return object.__new__(kind)


def decide(prefix: str, obstacle: str | None) -> bool:
    """Whether a layer runs on attnkit, which it logs."""
    import torch
    from vllm import envs
    from vllm.platforms import current_platform

    device = "cpu" if current_platform.is_cpu() else current_platform.device_name
    if current_platform.is_cuda():
        device = f"cuda:{torch.cuda.current_device()}"
    if envs.VLLM_BATCH_INVARIANT:
        obstacle = "VLLM_BATCH_INVARIANT is set"
    if device not in attnkit.devices():
        obstacle = f"attnkit cannot use {device} here"
    if obstacle is None:
        _logger.info("attnkit runs %s", prefix)
    else:
        _logger.warning("attnkit leaves %s to vLLM: %s", prefix, obstacle)
    return obstacle is None


def hold_in_fp32(*weights: Any) -> None:
    """The kernels read small weights in fp32. Copies would miss those that are reloaded later."""
    for weight in weights:
        weight.data = weight.data.float()


def mark_compiled_graphs(vllm_config: Any) -> None:
    """This enters the key of vLLM's compile cache, whose graphs would otherwise bypass a layer."""
    if isinstance(vllm_config.additional_config, dict):
        vllm_config.additional_config["attnkit"] = attnkit.__version__
