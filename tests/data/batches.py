"""Batches and ids as plain values, to compare."""

import numpy as np
import torch
import xxhash


def rows_of(batch):
    """Each record's row as plain values, which tell dtypes, -0.0 and the types of keys apart."""

    def cells(column):
        if isinstance(column, list):
            return list(map(repr, column))
        if isinstance(column, torch.Tensor):
            return [f"{column.dtype} {row}" for row in column.tolist()]
        weights = column.weights if column.weights is not None else column.values[:0]
        ends = column.offsets.tolist()
        return [
            f"{column.values.dtype} {bag} {weights.dtype} {weights[start:stop].tolist()}"
            for bag, start, stop in zip(column.tolist(), ends, ends[1:], strict=False)
        ]

    return [
        list(zip(batch, row, strict=True)) for row in zip(*map(cells, batch.values()), strict=True)
    ]


def hashed(text):
    return int(np.uint64(xxhash.xxh64_intdigest(text.encode())).view(np.int64))
