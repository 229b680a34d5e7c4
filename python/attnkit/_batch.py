"""The lengths of a call, in the form that the library reads."""

from itertools import accumulate

import numpy as np

from attnkit import _core
from attnkit._devices import host_view


class BatchTable:
    """The offsets of the sequences that have new tokens, followed by their slots."""

    def __init__(self, lengths: tuple[int, ...]) -> None:
        slots = [slot for slot, length in enumerate(lengths) if length]
        offsets = accumulate(filter(None, lengths), initial=0)
        self.lengths = lengths
        self.sequences = len(slots)
        self.values = np.array([*offsets, *slots], dtype=np.int32)

    def batch_at(self, address: int, device: str) -> _core.Batch:
        """The batch that reads a copy of `values` at `address`."""
        return _core.Batch(address, self.sequences, max(self.lengths), device)

    def upload(self, context: _core.Context, address: int, device: str) -> _core.Batch:
        """Copies `values` to `address`, and waits for that."""
        context.copy(
            _core.Tensor(address, "int32", self.values.shape, device), host_view(self.values)
        )
        return self.batch_at(address, device)
