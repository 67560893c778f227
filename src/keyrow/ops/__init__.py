"""Segment, scatter and id ops under the names that RecIS and TorchEasyRec give them.

Each is also the `torch.library` op `torch.ops.keyrow.<name>`, and compiles without a graph break.
"""

from keyrow.ops.ids import ids_encode, ids_partition, jagged_segment_ids, merge_offsets, unique
from keyrow.ops.scatter import (
    scatter_logsumexp,
    scatter_max,
    scatter_mean,
    scatter_softmax,
    scatter_sum,
)
from keyrow.ops.segment import (
    ragged_embedding_segment_reduce,
    segment_sum_sparse,
    sparse_embedding_segment_reduce,
    weight_norm_sparse,
)

__all__ = [
    "ids_encode",
    "ids_partition",
    "jagged_segment_ids",
    "merge_offsets",
    "ragged_embedding_segment_reduce",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_softmax",
    "scatter_sum",
    "segment_sum_sparse",
    "sparse_embedding_segment_reduce",
    "unique",
    "weight_norm_sparse",
]
