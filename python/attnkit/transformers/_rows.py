"""From the padded [batch, length] blocks of transformers to the rows of a ragged batch."""

from typing import NamedTuple

import torch


class Rows(NamedTuple):
    """The real tokens come first, in order. Finding them does not wait for the device."""

    offsets: torch.Tensor
    slots: torch.Tensor
    order: torch.Tensor | None  # each row's place in the block, if there is padding

    @staticmethod
    def of(block: torch.Tensor, mask: torch.Tensor | None) -> "Rows":
        """`mask` is [batch, length], and zero at padding."""
        sequences, length = block.shape[:2]
        counting = torch.arange(sequences + 1, dtype=torch.int32, device=block.device)
        if mask is None:
            return Rows(counting if length == 1 else counting * length, counting[:-1], None)
        real = mask.to(block.device, torch.bool).expand(sequences, length)
        offsets = torch.nn.functional.pad(real.sum(1).cumsum(0).int(), (1, 0))
        return Rows(offsets, counting[:-1], (~real).flatten().byte().argsort(stable=True))

    def pack(self, block: torch.Tensor) -> torch.Tensor:
        rows = block.flatten(0, 1)
        return rows if self.order is None else rows.index_select(0, self.order)

    def unpack(self, rows: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
        if self.order is not None:
            rows = torch.empty_like(rows).index_copy_(0, self.order, rows)
        return rows.view(block.shape[0], block.shape[1], rows.shape[1])
