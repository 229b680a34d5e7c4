"""The plugin that runs vLLM's GDN, KDA, Inkling and sparse MLA layers on attnkit."""

from attnkit.vllm._plugin import register

__all__ = ["register"]
