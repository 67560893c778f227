"""The owning side of a sharded lookup. `requester.py` describes the styles."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from keyrow.kernels.cpu.bags import SUM
from keyrow.pooling import engine_for
from keyrow.pooling.bags import Bags
from keyrow.pooling.jobs import Block, Pooling
from keyrow.sharding.requester import ROWS
from keyrow.tables import claims
from keyrow.tables.initial import Pretrained
from keyrow.tables.lookup import read_init_sources, resolve
from keyrow.tables.pooled import pooling_over, pooling_with_fall_back
from keyrow.tables.table import Table


@dataclass(slots=True)
class Service:
    """What all ranks sent for one request in one style, end to end in rank order."""

    request: int
    style: int
    table: Table
    ids: np.ndarray
    tallies: np.ndarray | None
    weights: np.ndarray | None
    bags_by_rank: np.ndarray
    pooling: Pooling = field(init=False)

    @property
    def bag_count(self) -> int:
        return len(self.ids if self.tallies is None else self.tallies)

    @property
    def falls_back(self) -> bool:
        return self.table.fall_back and not self.table._is_learning()

    def pooling_for(self, ranks: np.ndarray) -> Pooling:
        """The pooling of the bags that came from the ranks in a mask."""
        if ranks.all() or not self.bags_by_rank[~ranks].any():
            return self.pooling
        kept = entries = ranks.repeat(self.bags_by_rank)
        if self.style != ROWS:
            entries = kept.repeat(self.tallies)  # type: ignore[arg-type]
        lookup = self.pooling.lookup.at(np.flatnonzero(entries))
        return pooling_over(lookup, self.bags(int(kept.sum()), kept, entries), SUM)

    def bags(
        self,
        count: int,
        kept: np.ndarray | slice = slice(None),
        entries: np.ndarray | slice = slice(None),
    ) -> Bags:
        if self.style == ROWS or self.tallies is None:
            return Bags(count)
        offsets = np.zeros(count + 1, np.int64)
        np.cumsum(self.tallies[kept], out=offsets[1:])
        weights = None if self.weights is None else torch.from_numpy(self.weights[entries])
        return Bags(count, offsets=offsets, weights=weights).to(self.table.device)


def reads_source(table: Table) -> bool:
    """Whether a lookup now may have to ask the table's `init` source."""
    return table._initial.source is not None and (table.fall_back or table._is_learning())


def read_sources(services: Sequence[Service]) -> dict[Table, Pretrained]:
    """Do all the I/O of `look_up`. That settles the services which fall back."""
    for service in services:
        if service.falls_back:
            ids, bags = torch.from_numpy(service.ids), service.bags(service.bag_count)
            service.pooling = pooling_with_fall_back(service.table, ids, bags, SUM)
    return read_init_sources([(s.table, torch.from_numpy(s.ids)) for s in services])


def look_up(services: Sequence[Service], answers: dict[Table, Pretrained]) -> None:
    """Find, count and insert the ids, as one lookup of the whole job would."""
    services = [service for service in services if not service.falls_back]
    counted = [s.tallies if s.style == ROWS else None for s in services]
    occurrences = [
        (
            service.table,
            torch.from_numpy(service.ids if counts is None else service.ids.repeat(counts)),
        )
        for service, counts in zip(services, counted, strict=True)
    ]
    lookups = resolve(occurrences, answers)
    for service, counts, lookup in zip(services, counted, lookups, strict=True):
        if counts is not None:
            lookup = lookup.at(counts.cumsum() - counts)
        service.pooling = pooling_over(lookup, service.bags(service.bag_count), SUM)


def answer(services: Sequence[Service], device: torch.device) -> list[Tensor]:
    """A row for each bag of each service."""
    engine, blocks, start = engine_for(device), [], 0
    sizes = [service.pooling.bags.count * service.pooling.width for service in services]
    words = engine.empty(sum(sizes), 1, torch.float32, device)
    with claims.reading([service.table for service in services]):
        for service, size in zip(services, sizes, strict=True):
            pooling = service.pooling
            if pooling.lookup:
                pooling.lookup.refresh()
            shape = pooling.bags.count, pooling.width
            blocks.append(Block(pooling, words.as_strided(shape, (pooling.width, 1), start)))
            start += size
        engine.pool(blocks)
    return [block.matrix for block in blocks]
