"""FlexAttention with Inkling's bias. Each call forms the table of biases that the kernel reads."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from peers.attention_data import caches, queries, random
from peers.cases import Case, Run
from peers.timing import Calls


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    q = queries(run, case)
    r = random(run, *q.shape[:3], case.profiles)
    profiles = random(run, case.profiles, case.extent, deviation=case.profiles**-0.5)
    attend = biased_attention(case, q, r, profiles)
    yield "without pages", [functools.partial(attend, k, v) for k, v in caches(run, case)]


def biased_attention(
    case: Case, q: Tensor, r: Tensor, profiles: Tensor
) -> Callable[[Tensor, Tensor], object]:
    past, length, extent, local = case.seen_past, case.lengths[0], case.extent, case.local
    table = q.new_empty(*q.shape[:3], extent)

    def add_bias(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        distance = past + row - key
        bias = table[batch, head, row, distance.clamp(0, extent - 1)]
        return score + torch.where(distance < extent, bias, 0.0)

    def visible(_batch: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        distance = past + row - key
        return (distance >= 0) & (distance < extent) if local else distance >= 0

    mask = create_block_mask(visible, None, None, length, past + length, device=q.device)
    # After a few recompilations torch would fall back to code that stores every score.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(k: Tensor, v: Tensor) -> object:
        torch.matmul(r, profiles, out=table)
        return compiled(
            q, k, v, score_mod=add_bias, block_mask=mask, scale=1 / case.dim, enable_gqa=True
        )

    return attend
