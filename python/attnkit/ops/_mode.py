"""How the operations of a thread run."""

from collections.abc import Iterator
from contextlib import contextmanager

from attnkit import _core
from attnkit._arguments import boolean


@contextmanager
def mode(*, batch_invariant: bool = False, validate: bool = False) -> Iterator[None]:
    """Sets both options for the operations that this thread calls within a `with` block.

    Args:
        batch_invariant: gives a sequence the same bits alone and in any batch.
        validate: calls write nothing. They raise what they would raise, and also check a batch's
            contents on a GPU, for which they wait.
    """
    before = _core.exchange_mode(
        boolean("batch_invariant", batch_invariant), boolean("validate", validate)
    )
    try:
        yield
    finally:
        _core.exchange_mode(*before)
