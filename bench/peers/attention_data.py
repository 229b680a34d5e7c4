"""Inputs for the peers of Inkling's attention, whose caches are contiguous and have no pages."""

import torch
from torch import Tensor

from peers.cases import Case, Run


def random(run: Run, *shape: int, deviation: float = 1) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=run.device).mul_(deviation)


def queries(run: Run, case: Case) -> Tensor:
    """[sequences, heads, length, dim], so that scores have a deviation of 1."""
    shape = (case.sequences, case.heads, case.lengths[0], case.dim)
    return random(run, *shape, deviation=case.dim**0.5)


def caches(run: Run, case: Case) -> list[tuple[Tensor, Tensor]]:
    """Each copy's keys and values: [sequences, kv_heads, those that the call sees, dim]."""
    shape = (case.sequences, case.kv_heads, case.seen_past + case.lengths[0], case.dim)
    return [(random(run, *shape), random(run, *shape)) for _ in range(run.copies(case))]
