"""The plugin that runs vLLM's GDN, KDA and Inkling layers on attnkit."""

from attnkit.vllm._plugin import register

__all__ = ["register"]
