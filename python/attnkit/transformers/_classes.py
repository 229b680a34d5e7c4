"""For each class of transformers that attnkit serves, a subclass of the same name.

They are made on demand, because importing a model's code is slow.
"""

import functools
import importlib

from attnkit.transformers._delta import InterleavedGdn, Kda, SeparateGdn
from attnkit.transformers._inkling import Inkling, InklingConvolution
from attnkit.transformers._module import Accelerated
from attnkit.transformers._sparse_mla import DeepseekMla, GlmMla

_SERVED: dict[str, tuple[str, type[Accelerated]]] = {
    "Qwen3_5GatedDeltaNet": ("qwen3_5", SeparateGdn),
    "Qwen3_5MoeGatedDeltaNet": ("qwen3_5_moe", SeparateGdn),
    "Qwen3NextGatedDeltaNet": ("qwen3_next", InterleavedGdn),
    "KimiLinearDeltaAttention": ("kimi_linear", Kda),
    "InklingAttention": ("inkling", Inkling),
    "InklingShortConvolution": ("inkling", InklingConvolution),
    "DeepseekV32Attention": ("deepseek_v32", DeepseekMla),
    "GlmMoeDsaAttention": ("glm_moe_dsa", GlmMla),
}


def _home(name: str) -> str:
    model_type = _SERVED[name][0]
    return f"transformers.models.{model_type}.modeling_{model_type}"


@functools.cache
def _subclass(name: str) -> type[Accelerated]:
    stock = getattr(importlib.import_module(_home(name)), name)
    return type(name, (_SERVED[name][1], stock), {"__module__": __name__, "_stock": stock})


def find(kind: type) -> type[Accelerated] | None:
    """None for a namesake, such as a checkpoint's own code, which may compute something else."""
    name = kind.__name__
    return _subclass(name) if name in _SERVED and kind.__module__ == _home(name) else None


def __getattr__(name: str) -> type[Accelerated]:
    """Lets pickle find the subclasses."""
    if name not in _SERVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _subclass(name)
