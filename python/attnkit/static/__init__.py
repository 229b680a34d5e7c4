"""Attention in steps of fixed shapes, for Llama, Qwen2 and Qwen3.

This package needs only NumPy. Its modules `modules`, `runners` and `export` add torch and graphs.
"""

from attnkit.static._form import Form
from attnkit.static._layer import StaticLayer, load_layer
from attnkit.static._manager import Generation, Manager, NgramPool
from attnkit.static._step import LayerIo, Step

__all__ = [
    "Form",
    "Generation",
    "LayerIo",
    "Manager",
    "NgramPool",
    "StaticLayer",
    "Step",
    "load_layer",
]
