"""Exact, fast attention layers for the CPU and NVIDIA GPUs, on torch tensors or NumPy arrays."""

from attnkit import _core
from attnkit._cache import Cache
from attnkit._devices import devices
from attnkit._layer import Layer, load_layer

__all__ = ["Cache", "Layer", "__version__", "devices", "load_layer"]
__version__: str = _core.version()
