"""Bring spilled rows in, for many tables at once, and push others out to make room.

Whoever is about to hand rows to a kernel does this first, under a claim to change the table. So no
frame has to stay pinned from a lookup to its step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keyrow.buffers import address_of
from keyrow.kernels.cpu import frames as kernels
from keyrow.storage.columns import copy_all
from keyrow.storage.residency import Residency, SpilledColumn, write_back


class Purpose(NamedTuple):
    """Why rows are brought in."""

    is_counted: bool = False  # as hits and misses, and as uses that keep them resident
    changes_rows: bool = False
    exceeds_limit: bool = True


# A lookup that learns is taken for the start of a step.
LOOKUP, STEP = Purpose(is_counted=True, changes_rows=True), Purpose(changes_rows=True)
REREAD, PREFETCH = Purpose(), Purpose(exceeds_limit=False)


class Demand(NamedTuple):
    """Slots of one table's columns, which may repeat or be negative, and must not change."""

    residency: Residency
    columns: Sequence[SpilledColumn]
    slots: np.ndarray


class _Swap(NamedTuple):
    """The `missed` slots get `frames`. The first of those are victims, with `dirty_slots`."""

    residency: Residency
    columns: Sequence[SpilledColumn]
    missed: np.ndarray
    frames: np.ndarray
    dirty_slots: np.ndarray


def bring_in_all(demands: Sequence[Demand], purpose: Purpose) -> None:
    """Give all the slots a frame. After a failure, every row is still where it is looked for."""
    demands, swaps = [d for d in demands if not (purpose is STEP and _is_ready(d))], []
    for demand, (hits, missed) in zip(demands, _survey(demands, purpose), strict=True):
        residency, columns, _ = demand
        bound = max(residency.limit, hits + len(missed))
        if purpose is STEP and residency.count > bound:  # it has given way to an earlier step
            residency.trim(columns, bound)
            [(hits, missed)] = _survey([demand], purpose)
        if purpose.is_counted:
            residency.hits, residency.misses = residency.hits + hits, residency.misses + len(missed)
        if not purpose.exceeds_limit:
            bound, missed = residency.limit, missed[: max(residency.limit - hits, 0)]
        if len(missed):
            added = min(max(bound - residency.count, 0), len(missed))
            residency.make_room(columns, residency.count + added)
            victims = len(missed) - added
            frames = np.arange(residency.count - victims, residency.count + added, dtype=np.int32)
            swaps.append(_Swap(residency, columns, missed, frames, np.empty(victims, np.int32)))
    if swaps:
        _choose_victims(swaps)
        _swap(swaps, purpose)
    for residency, _, slots in demands if purpose is LOOKUP else ():
        residency.looked_up = slots


def slots_to_move(residency: Residency, slots: np.ndarray) -> np.ndarray:
    """Those that would be read, and likely written, to bring distinct slots in. Nothing changes."""
    frames, count = residency.frames_of(slots), residency.count
    missed, hits = slots[(slots >= 0) & (frames < 0)], frames[frames >= 0]
    if (victims := len(missed) - max(residency.limit - count, 0)) <= 0:
        return missed
    coldest = np.empty(min(victims + len(hits), count), np.int32)
    kernels.list_coldest(len(coldest), residency.uses.address, count, residency.hand, coldest)
    coldest = coldest[~np.isin(coldest, hits)][:victims]
    dirty = coldest[residency.uses.flat(count)[coldest] & kernels.DIRTY > 0]
    return np.concatenate([missed, residency.slot_of.flat(count)[dirty]])


def _is_ready(demand: Demand) -> bool:
    """A step usually wants just what its lookup has brought in."""
    residency, last = demand.residency, demand.residency.looked_up
    return (
        residency.count <= residency.limit
        and last is not None
        and np.array_equal(last, demand.slots)
    )


def _word(residency: Residency, purpose: Purpose) -> int:
    return residency.tick << kernels.TICK_SHIFT | kernels.DIRTY * purpose.changes_rows


def _survey(demands: Sequence[Demand], purpose: Purpose) -> list[tuple[int, np.ndarray]]:
    """For each demand, how many distinct slots have a frame, and the others."""
    counts, jobs = np.zeros((len(demands), 2), np.int64), []
    missed = [np.empty(len(demand.slots), np.int32) for demand in demands]
    for (residency, _, slots), own, counted in zip(demands, missed, counts, strict=True):
        residency.tick, residency.looked_up = residency.tick + 1, None
        work = len(slots), max(len(slots), 1), address_of(slots)
        arrays = residency.frame_of.address, residency.uses.address
        marks = _word(residency, purpose), purpose.is_counted
        jobs.append((*work, *arrays, *marks, address_of(own), address_of(counted)))
    kernels.survey.launch(jobs)
    return [
        (hits, own[:misses]) for own, (hits, misses) in zip(missed, counts.tolist(), strict=True)
    ]


def _choose_victims(swaps: Sequence[_Swap]) -> None:
    full = [swap for swap in swaps if len(swap.dirty_slots)]
    jobs: list[Any] = [
        (
            *(len(dirty), len(dirty), r.uses.address, r.slot_of.address, r.count, r.hand, r.tick),
            *(address_of(frames), address_of(dirty)),
        )
        for r, _, _, frames, dirty in full
    ]
    for swap, hand in zip(full, kernels.choose_victims.launch(jobs), strict=True):
        swap.residency.hand = hand


def _swap(swaps: Sequence[_Swap], purpose: Purpose) -> None:
    write_back([(s.columns, s.frames[: len(s.dirty_slots)], s.dirty_slots) for s in swaps])
    jobs = [swap.residency.vacate_job(swap.frames) for swap in swaps]
    kernels.vacate.launch(jobs)
    copy_all((c.backing, s.missed, c.resident, s.frames) for s in swaps for c in s.columns)
    tenants = [(address_of(swap.missed), _word(swap.residency, purpose)) for swap in swaps]
    kernels.occupy.launch([job + tenant for job, tenant in zip(jobs, tenants, strict=True)])
    for residency, _, _, frames, dirty_slots in swaps:
        residency.count += len(frames) - len(dirty_slots)
