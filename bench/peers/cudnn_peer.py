"""cuDNN's attention at Inkling's sizes but without its bias: the speed of plain attention."""

import functools
from collections.abc import Iterator

from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from peers.attention_data import caches, queries
from peers.cases import Case, Run
from peers.timing import Calls


def configurations(run: Run, case: Case) -> Iterator[tuple[str, Calls]]:
    q, copies = queries(run, case), caches(run, case)
    # In a short step every token sees the whole cache, as only the prefill's mask can be named.
    causal = case.phase == "prefill"
    layouts = {"grouped heads": q}
    if not causal:
        layouts["a group's heads as rows"] = q.view(case.sequences, case.kv_heads, -1, case.dim)

    def attend(rows: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                rows, k, v, is_causal=causal, scale=1 / case.dim, enable_gqa=True
            )

    usable = {
        note: rows
        for note, rows in layouts.items()
        if can_use_cudnn_attention(SDPAParams(rows, *copies[0], None, 0.0, causal, True), True)
    }
    if not usable:
        raise RuntimeError("torch offers no cuDNN attention for this case")
    for note, rows in usable.items():
        yield f"no bias or pages, {note}", [functools.partial(attend, rows, *kv) for kv in copies]
