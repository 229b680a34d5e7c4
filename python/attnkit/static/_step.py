from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from attnkit import _core
from attnkit.static._arrays import as_array

Arrays = dict[str, NDArray[Any]]


class LayerIo(NamedTuple):
    """What one layer's step reads, and the two arrays that it writes."""

    cos: NDArray[Any]  # [rows, head_dim], or [rows, head_dim / 2] if interleaved
    sin: NDArray[Any]
    mask: NDArray[Any]  # [rows, slots + rows]
    keys: NDArray[Any] | None  # [batch, kv_heads, slots, head_dim]
    values: NDArray[Any] | None
    new_keys: NDArray[Any]  # [batch, kv_heads, rows, head_dim]
    new_values: NDArray[Any]


class Step:
    """Views of a manager's memory for one step length.

    A commit moves the caches of the "shift_pointer" style, so ask for the views again after it.
    """

    def __init__(
        self,
        manager: _core.StaticManager,
        length: int,
        indices: Sequence[int],
        moves: bool,
        own_inputs: Arrays,
        own_outputs: Arrays,
        mask_values: tuple[float, float],
    ) -> None:
        self._manager = manager
        self._length = length
        self._numbers = {index: number for number, index in enumerate(indices)}
        self._moves = moves
        self._mask_values = mask_values
        self._own_inputs = own_inputs
        self._outputs = own_outputs | self._views(manager.outputs(length))
        self._inputs: Arrays = {}
        self._layers: dict[int, LayerIo] = {}

    @property
    def length(self) -> int:
        """The rows, padding included."""
        return self._length

    @property
    def inputs(self) -> Arrays:
        """The contiguous inputs of an exported graph, in its order."""
        if self._moves or not self._inputs:
            self._inputs = self._own_inputs | self._views(self._manager.inputs(self._length))
        return self._inputs

    @property
    def outputs(self) -> Arrays:
        """Its outputs, which the model fills in place."""
        return self._outputs

    def layer(self, index: int) -> LayerIo:
        """The same memory for one layer. Splitting and transposing show only in the strides."""
        if index not in self._numbers:
            raise ValueError(f"the manager has the layers {list(self._numbers)}, got {index!r}")
        if self._moves or index not in self._layers:
            tensors = self._manager.layer(self._length, self._numbers[index])
            self._layers[index] = LayerIo(*(as_array(it, self._manager) for it in tensors))
        return self._layers[index]

    def _check_mask(self, *, added: bool) -> None:
        """For attnkit's own layers. Other values are for graphs that were quantised elsewhere."""
        visible, hidden = self._mask_values
        if visible != 0:
            raise ValueError(f"this model needs mask_visible=0, got {visible}")
        if added and hidden > 0:
            raise ValueError(f"this model adds the mask, so mask_hidden must be negative: {hidden}")

    def _views(self, tensors: list[tuple[str, _core.Tensor]]) -> Arrays:
        return {name: as_array(tensor, self._manager) for name, tensor in tensors}
