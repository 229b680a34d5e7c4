"""Runs a layer on several ranks: torch.distributed or MPI processes, or threads."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from attnkit import _core
from attnkit._arguments import INT32_MAX, boolean, integer, positive
from attnkit._core import integer_list
from attnkit._devices import context_on

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["Group", "Pieces", "Ranks", "mpi", "threads"]


class Group:
    """One rank's end of a group of ranks. Made by `threads` or `mpi`."""

    def __init__(self, native: _core.Communicator) -> None:
        self._native = native

    @property
    def rank(self) -> int:
        """This rank's number in the group, from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """How many ranks the group has."""
        return self._native.size


def threads(count: int, *, timeout: float = 60.0) -> list[Group]:
    """An end for each of `count` threads. A rank waits `timeout` seconds for the others."""
    ends = _core.thread_communicators(
        integer("count", count, 1, INT32_MAX), positive("timeout", timeout)
    )
    return [Group(end) for end in ends]


def mpi(group: int = 0, *, timeout: float = 60.0) -> Group:
    """All of MPI's processes make this call, and those with the same `group` form one."""
    number = integer("group", group, 0, INT32_MAX)
    return Group(_core.mpi_communicator(number, positive("timeout", timeout)))


class Ranks:
    """The groups that a rank belongs to, for `load_layer`. Layers may share them.

    All ranks make the same calls in the same order. An error in a step makes the groups fail.

    Args:
        tensor: shares out the heads.
        prefill: shares out a prefill's tokens, for KDA, GDN and sparse MLA; see `Layer.cut`.
        decode: shares out the positions in sparse MLA's caches.
        interleave: the decode ranks take turns at holding this many positions.
        partial_output: leaves the sum over the tensor ranks to the caller.
    """

    def __init__(
        self,
        *,
        tensor: Group | ProcessGroup | None = None,
        prefill: Group | ProcessGroup | None = None,
        decode: Group | ProcessGroup | None = None,
        interleave: int = 1,
        partial_output: bool = False,
    ) -> None:
        process_group = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", Group)
        self._groups = {"tensor": tensor, "prefill": prefill, "decode": decode}
        for name, group in self._groups.items():
            if not isinstance(group, Group | process_group | None):
                raise ValueError(
                    f"{name} must be a torch.distributed process group, or come from "
                    f"attnkit.parallel.threads or mpi, got {type(group).__name__}"
                )
        self._interleave = integer("interleave", interleave, 1, INT32_MAX)
        self._partial_output = boolean("partial_output", partial_output)
        self._by_device: dict[str, _core.Ranks] = {}

    def _native(self, device: str) -> _core.Ranks:
        if device not in self._by_device:
            tensor, prefill, decode = (_end_of(group, device) for group in self._groups.values())
            self._by_device[device] = _core.Ranks(tensor, prefill, decode, self._interleave)
        return self._by_device[device]

    def _abort(self, error: BaseException) -> None:
        """Or the other ranks would pair their call with this rank's next one."""
        for group in self._groups.values():
            if isinstance(group, Group):
                _core.Ranks(group._native, None, None, 1).abort(ascii(error))
            elif group is not None:
                from attnkit import _distributed

                _distributed.abort(group, error)

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abort(error)
            raise

    @contextlib.contextmanager
    def _agreeing(self, device: str) -> Iterator[None]:
        """For work that exchanges nothing. If it fails on one rank, all raise and can go on."""
        native = self._native(device)
        with self._aborting():
            context = context_on(device, False)
        try:
            yield
        except Exception as error:
            with contextlib.suppress(ValueError):  # the echo of this one
                native.agree(context, ascii(error))
            raise
        native.agree(context, "")


_ALONE = Ranks()


def _end_of(group: Group | ProcessGroup | None, device: str) -> _core.Communicator | None:
    if group is None:
        return None
    if isinstance(group, Group):
        return group._native
    from attnkit import _distributed

    return _distributed.communicator(group, device)


class Pieces:
    """How one call's rows are shared among the prefill ranks. Made by `Layer.cut`.

    It serves every layer of the same kind and ranks.
    """

    def __init__(
        self,
        context: _core.Context,
        layer: _core.Layer,
        lengths: Iterable[SupportsIndex],
        cuts: Mapping[int, Iterable[SupportsIndex]] | None,
        ranks: Ranks,
    ) -> None:
        with ranks._agreeing(layer.device):
            if not isinstance(cuts, Mapping | None):
                raise ValueError(f"cuts must map sequences to lists of lengths, got {cuts!r}")
            checked = {
                integer("a key of cuts", sequence, 0, INT32_MAX): integer_list("a cut", cut)
                for sequence, cut in (cuts or {}).items()
            }
            lengths = integer_list("lengths", lengths)
        self._native = _core.Pieces(context, layer, lengths, checked)
        self._rows = np.frombuffer(self._native.rows, np.int32)

    @property
    def rows(self) -> NDArray[np.int64]:
        """The rows of the whole call that this rank holds, in the order that it takes them."""
        return self._rows.astype(np.int64)
