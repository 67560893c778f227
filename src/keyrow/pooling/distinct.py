"""Dedupe ids on the host, and sort entries by group."""

from collections.abc import Sequence

import numpy as np

from keyrow.buffers import Buffers, address_of
from keyrow.kernels.cpu import unique as kernels

_tables, _results = Buffers(keep=2), Buffers(keep=16)


def distinct_all(arrays: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each contiguous int64 array, its distinct values and the int32 `reverse` into them."""
    places = [kernels.places_for(len(ids)) for ids in arrays]
    scratch = _tables.array(sum(places), np.int32)
    results = [
        (_results.array(len(ids), np.int64), _results.array(len(ids), np.int32)) for ids in arrays
    ]
    jobs, table = [], address_of(scratch)
    for ids, size, outputs in zip(arrays, places, results, strict=True):
        work = len(ids), max(len(ids), 1), address_of(ids), table, size
        jobs.append((*work, address_of(outputs[0]), address_of(outputs[1])))
        table += 4 * size
    counts = kernels.dedupe.launch(jobs)
    return [(ids[:count], reverse) for (ids, reverse), count in zip(results, counts, strict=True)]


def with_counts(reverse: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`reverse` as int64, and how often it names each of the `count` distinct values."""
    wide, counts = _results.array(len(reverse), np.int64), _results.array(count, np.int64)
    counts.fill(0)
    kernels.tally(len(reverse), reverse, wide, counts)
    return wide, counts


def sorted_by_group(index: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of int64 group numbers that are in range, and the groups' offsets in it."""
    order, offsets = np.empty(len(index), np.int64), np.zeros(group_count + 2, np.int64)
    kernels.sort_by_group(len(index), index, group_count, order, offsets)
    return order, offsets[:-1]
