"""The state that a layer keeps for each sequence."""

import operator
import threading
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._arguments import INT32_MAX, integer
from attnkit._batch import BatchTable
from attnkit._devices import context_on, host_view


class DeviceBatch(NamedTuple):
    """A batch whose table is on the GPU, with the memory that holds it."""

    lengths: tuple[int, ...]
    sequences: int  # those with new tokens
    batch: _core.Batch
    memory: object
    stream: int = 0


class Cache:
    """One layer's state for a fixed number of sequences. Made by `Layer.new_cache`."""

    def __init__(self, layer: _core.Layer, sequences: int, tokens: int) -> None:
        sequences = integer("sequences", sequences, 1, INT32_MAX)
        self._tokens = integer("tokens", tokens, 1, 2**63 - 1)
        self._layer = layer
        context = context_on(layer.device)
        self._native = layer.new_cache(context, sequences)
        self._lengths = (0,) * sequences
        self._lock = threading.Lock()
        self._recent_plan: tuple[object, int] = (None, 0)
        self._recent_batch: DeviceBatch | None = None
        self._lasting_batches: dict[tuple[int, ...], DeviceBatch] = {}
        if layer.device.startswith("cuda"):
            # Placed now, so that a decode step never uploads and can always be captured.
            table = BatchTable((1,) * sequences)
            memory = context.allocate_bytes(table.values.nbytes)
            batch = table.upload(context, memory.tensor.address, layer.device)
            decode = DeviceBatch(table.lengths, sequences, batch, memory)
            self._lasting_batches[table.lengths] = decode

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence has had. CUDA graph replays are not counted."""
        return list(self._lengths)

    def reset(self, sequence: int | None = None) -> None:
        """Starts `sequence` afresh, or every sequence if it is left out."""
        chosen = range(len(self._lengths)) if sequence is None else [self._index(sequence)]
        context = context_on(self._layer.device)
        with self._lock:
            for pool in self._layer.pools(self._native).values():
                shape = pool.shape[1:]
                memory = np.zeros(shape, np.float64)  # large enough for any type
                zeros = _core.Tensor(memory.ctypes.data, pool.dtype, shape, "cpu")
                for index in chosen:
                    context.copy(pool.select(0, index), zeros)
            self._lengths = tuple(0 if i in chosen else n for i, n in enumerate(self._lengths))

    def state(self, sequence: int) -> dict[str, NDArray[np.float32]]:
        """A float32 copy of one sequence's state.

        "recurrent" is [value_heads, value_dim, key_dim]. "conv" is [width - 1, channels]: the
        latest inputs of the convolution, oldest first, with the channels of q, then k, then v.
        """
        index = self._index(sequence)
        context = context_on(self._layer.device)
        state = {}
        with self._lock:
            for name, pool in self._layer.pools(self._native).items():
                state[name] = np.empty(pool.shape[1:], np.float32)
                context.copy(host_view(state[name]), pool.select(0, index))
        if "conv_q" in state:
            state["conv"] = np.concatenate([state.pop(f"conv_{part}") for part in "qkv"], axis=1)
        return state

    def __repr__(self) -> str:
        return f"<attnkit.Cache sequences={len(self._lengths)} tokens={self._tokens}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cache cannot be copied or pickled")

    def _index(self, sequence: int) -> int:
        return integer("sequence", sequence, 0, len(self._lengths) - 1)

    def _workspace_bytes(self, context: _core.Context, tokens: int, sequences: int) -> int:
        """Remembers the latest answer, because asking takes longer than a decode step on a GPU."""
        question = (context, tokens, sequences)
        if self._recent_plan[0] != question:
            self._recent_plan = (question, self._layer.workspace_bytes(*question))
        return self._recent_plan[1]

    def _lengths_after(self, new: tuple[int, ...]) -> tuple[int, ...]:
        after = tuple(map(operator.add, self._lengths, new))
        if (longest := max(after)) > self._tokens:
            i = after.index(longest)
            raise ValueError(
                f"sequence {i} has {self._lengths[i]} tokens and cannot take {new[i]} more: "
                f"the cache was made with tokens={self._tokens}"
            )
        return after
