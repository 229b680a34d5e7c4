"""What one call asks of a cache's sequences."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

from attnkit import _core
from attnkit._arguments import integer_list

SavePoint = tuple[int, int, int]


@dataclass(slots=True)
class Request:
    lengths: tuple[int, ...]
    saves: tuple[SavePoint, ...] = ()
    parents: tuple[int, ...] | None = None  # of drafts; empty for chains
    pieces: _core.Pieces | None = None

    @property
    def plain(self) -> bool:
        """Whether the lengths say it all."""
        return not self.saves and self.parents is None and self.pieces is None

    def plan(self, pool: _core.Pool, for_graph: bool = False) -> _core.Plan:
        if self.pieces is not None:
            return pool.plan_pieces(self.pieces)
        if self.parents is None:
            return pool.plan(self.lengths, for_graph, self.saves)
        return pool.plan_drafts(self.lengths, self.parents)

    def run(
        self,
        pool: _core.Pool,
        context: _core.Context,
        x: _core.Tensor,
        y: _core.Tensor,
        selection: _core.Selection,
    ) -> None:
        if self.pieces is not None:
            pool.forward_pieces(context, self.pieces, x, y, selection)
        elif self.parents is None:
            pool.forward(context, self.lengths, x, y, selection, self.saves)
        else:
            pool.verify(context, self.lengths, self.parents, x, y, selection)


def save_points(save: Iterable[Iterable[SupportsIndex]] | None) -> tuple[SavePoint, ...]:
    if save is None:
        return ()
    if not isinstance(save, Iterable):
        raise ValueError(f"save must be a list of (sequence, tokens, into), got {save!r}")
    points = []
    for entry in save:
        values = integer_list("an entry of save", entry)
        if len(values) != len(("sequence", "tokens", "into")):
            raise ValueError(f"an entry of save must be (sequence, tokens, into), got {entry!r}")
        points.append((values[0], values[1], values[2]))
    return tuple(points)
