"""What the modules with paged caches share: finding the cache's layer, or leaving the call."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from transformers.cache_utils import DynamicCache

from attnkit.transformers._module import Accelerated, Declined
from attnkit.transformers._paged_cache import PagedLayer
from attnkit.transformers._step import Step, read_step


class Paged(Accelerated):
    _layer_class: ClassVar[type[PagedLayer]]
    _stock_layer_classes: ClassVar[tuple[type, ...]]

    # Takes the packed rows, the step, the layer and `inputs`; gives the rows and further results.
    _attend: Callable[..., tuple[Any, ...]]

    def _run_paged(
        self: Any,
        hidden_states: torch.Tensor,
        mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: Any,
        options: dict[str, Any],
        *inputs: Any,
    ) -> tuple[Any, ...] | Declined:
        held = None
        if cache is not None and self.layer_idx < len(cache.layers):
            held = cache.layers[self.layer_idx]
        result = self._refusal(cache, held, options)
        if result is None:
            result = self._continue(hidden_states, mask, position_ids, cache, held, inputs)
        if isinstance(result, Declined) and isinstance(held, PagedLayer):
            raise ValueError(
                f"attnkit holds this cache, but cannot serve a call if {result.reason}"
            )
        return result  # type: ignore[no-any-return]

    def _refusal(self: Any, cache: Any, held: Any, options: dict[str, Any]) -> Declined | None:
        if options.get("output_attentions", self.config.output_attentions):
            return Declined("it asks for the attention weights")
        if options.get("cu_seq_lens_q") is not None:
            return Declined("its sequences are packed")
        if self.training and self.attention_dropout:
            return Declined("it needs dropout")
        if cache is None or isinstance(held, PagedLayer):
            return None
        if type(cache) is not DynamicCache or type(held) not in self._stock_layer_classes:
            return Declined("the cache is not a DynamicCache made from the model's config")
        if cache.offloading:
            return Declined("the cache is offloaded")
        return Declined("transformers began this cache") if held.get_seq_length() else None

    # The lengths live on the host, and change with every call.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _continue(
        self: Any,
        hidden_states: torch.Tensor,
        mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: Any,
        held: Any,
        inputs: tuple[Any, ...],
    ) -> tuple[Any, ...] | Declined:
        window = getattr(self, "sliding_window", None)
        layer = held
        if not isinstance(held, PagedLayer):
            layer = self._layer_class(window)
            layer.record_past = getattr(held, "record_past", False)
        step = read_step(hidden_states, mask, position_ids, layer.columns, window, self.layer_idx)
        if not isinstance(step, Step):
            return step
        output, *rest = self._attend(step.rows.pack(hidden_states), step, layer, *inputs)
        if cache is not None:
            layer.commit(step.after)
            cache.layers[self.layer_idx] = layer
        return (step.rows.unpack(output, hidden_states), None, *rest)
