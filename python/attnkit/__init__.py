"""Exact, fast attention layers for the CPU and NVIDIA GPUs, on torch tensors or NumPy arrays."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from attnkit import _core, ops, parallel
from attnkit._cache import Cache
from attnkit._devices import devices
from attnkit._layer import Layer, load_layer

__all__ = ["Cache", "Layer", "__version__", "devices", "load_layer", "ops", "parallel"]
__version__: str = _core.version()

if TYPE_CHECKING:
    from attnkit import fla as fla
    from attnkit import flash_mla as flash_mla
    from attnkit import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        """The modules that need torch are imported on first use."""
        if name not in ("fla", "flash_mla", "transformers"):
            raise AttributeError(f"module 'attnkit' has no attribute {name!r}")
        return importlib.import_module(f"attnkit.{name}")
