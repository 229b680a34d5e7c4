"""Runs the attention layers of a loaded transformers model on attnkit."""

from attnkit.static._optional import need

need("torch", "models")
need("transformers", "models")

from attnkit.transformers._accelerate import Report, accelerate  # noqa: E402

__all__ = ["Report", "accelerate"]
