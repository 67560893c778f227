"""Deal ids out to the ranks that own them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keyrow.buffers import address_of
from keyrow.kernels.cpu import owners as kernels
from keyrow.pooling.bags import Bags

PARTITIONS = 65_536

_GRAIN = 1 << 15


class Dealt(NamedTuple):
    """Ids grouped by owner, each id's place among them, and each owner's part of every bag."""

    ids: np.ndarray
    places: np.ndarray
    lengths: np.ndarray | None


def owners_of(ids: np.ndarray, ranks: int) -> np.ndarray:
    """The rank that owns each of some contiguous int64 ids."""
    owners = np.empty(len(ids), np.int32)
    kernels.find_owners(len(ids), ids, PARTITIONS, ranks, owners, grain=_GRAIN)
    return owners


def deal_all(
    requests: Sequence[tuple[np.ndarray, Bags | None]], ranks: int, partitions: int = PARTITIONS
) -> tuple[list[Dealt], np.ndarray]:
    """Deal each `(ids, bags)`; also give how many ids each request has for each owner."""
    sizes = np.zeros((len(requests), ranks), np.int64)
    results, finding, grouping, first_size = [], [], [], address_of(sizes)
    for number, (ids, bags) in enumerate(requests):
        count = len(ids)
        lengths = None if bags is None else np.zeros(ranks * bags.count, np.int32)
        results.append(
            dealt := Dealt(np.empty(count, np.int64), np.empty(count, np.int32), lengths)
        )
        source, places = address_of(ids), address_of(dealt.places)
        finding.append((count, _GRAIN, source, partitions, ranks, places))
        job = count, count or 1, source, places, ranks, first_size + 8 * ranks * number
        parts = (0, 0, 0, 0)
        if bags is not None and lengths is not None:
            parts = bags.count, bags.offsets_address, bags.length, address_of(lengths)
        grouping.append((*job, address_of(dealt.ids), *parts))
    kernels.find_owners.launch(finding)
    kernels.group_by_owner.launch(grouping)
    return results, sizes
