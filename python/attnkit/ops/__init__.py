"""The operations between a layer's projections, for engines that keep their own matrices and pools.

They work in place on torch tensors or NumPy arrays, with any strides that the C++ operation of the
same name takes. They queue on torch's current stream, and record no gradients.
"""

from attnkit.ops._attention import inkling_prepare, paged_attention
from attnkit.ops._batch import Batch
from attnkit.ops._delta import (
    causal_conv,
    commit,
    delta_mixer,
    delta_rule,
    fold,
    gated_norm,
    ring_shape,
)
from attnkit.ops._mode import mode
from attnkit.ops._sparse import (
    index_scores,
    merge_attention,
    mla_prepare_keys,
    mla_prepare_queries,
    select,
    sparse_attention,
    top_k,
)

__all__ = [
    "Batch",
    "causal_conv",
    "commit",
    "delta_mixer",
    "delta_rule",
    "fold",
    "gated_norm",
    "index_scores",
    "inkling_prepare",
    "merge_attention",
    "mla_prepare_keys",
    "mla_prepare_queries",
    "mode",
    "paged_attention",
    "ring_shape",
    "select",
    "sparse_attention",
    "top_k",
]
