"""Keep only some of a table's rows in its own memory, and the others behind it.

Slots mean what they mean in any table, so the index, the policies and all that is saved know
nothing of this. A resident slot also has a *frame*, which is its place in memory.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import address_of
from keyrow.devices import send
from keyrow.kernels.cpu import frames as kernels
from keyrow.kernels.cpu.compiler import Job
from keyrow.storage.columns import AnyColumn, Column, ColumnSpec, copy_all
from keyrow.storage.file_columns import FileColumn
from keyrow.storage.spill import Spill, column_maker

_TRANSLATED_AT_ONCE = 1 << 14
_MOVED_BYTES = 32 << 20


class Residency:
    """Which slots have a frame. `kernels.cpu.frames` explains the arrays."""

    def __init__(self, spill: Spill) -> None:
        self.limit, self.new_backing = spill.resident, column_maker(spill)
        self.frame_of, self.slot_of = Column(1, torch.int32), Column(1, torch.int32)
        self.uses = Column(1, torch.int64)
        # The frames in use, and those for which the columns have room.
        self.count = self.room = 0
        self.hand = self.tick = self.hits = self.misses = 0
        # The slots of the last lookup, for as long as all are known to be resident and dirty.
        self.looked_up: np.ndarray | None = None

    def nbytes(self, extent: int) -> int:
        return 4 * extent + 12 * self.count

    def count_resident(self, free: np.ndarray) -> int:
        """The rows that have a frame, given the slots that hold no row."""
        in_use = np.count_nonzero(self.slot_of.flat(self.count) >= 0)
        return int(in_use - np.count_nonzero(self.frames_of(free) >= 0))

    def frames_of(self, slots: np.ndarray) -> np.ndarray:
        """Each slot's frame; -1 if it has none, or is negative."""
        frames = np.empty(len(slots), np.int32)
        kernels.translate.launch([self.translate_job(slots, frames)])
        return frames

    def translate_job(self, slots: np.ndarray, frames: np.ndarray) -> Job:
        places = address_of(slots), self.frame_of.address, address_of(frames)
        return len(slots), _TRANSLATED_AT_ONCE, *places

    def vacate_job(self, frames: np.ndarray) -> Job:
        """The job for `kernels.vacate`, once the frames have been written back."""
        work = len(frames), max(len(frames), 1), address_of(frames)
        return *work, self.frame_of.address, self.slot_of.address, self.uses.address

    def make_room(self, columns: Sequence["SpilledColumn"], count: int) -> None:
        if count > self.room:
            room = max(count, min(self.room * 3 // 2, self.limit))
            for column in self.slot_of, self.uses, *(column.resident for column in columns):
                column.resize(room)
            self.room = room

    def trim(self, columns: Sequence["SpilledColumn"], count: int) -> None:
        """Spill all but the first `count` frames."""
        step, self.looked_up = max(_MOVED_BYTES // columns[0].row_bytes, 1), None
        while self.count > count:
            first = max(self.count - step, count)
            frames = np.arange(first, self.count, dtype=np.int32)
            is_dirty = self.uses.flat(self.count)[first:] & kernels.DIRTY
            dirty_slots = np.where(is_dirty, self.slot_of.flat(self.count)[first:], -1)
            write_back([(columns, frames, dirty_slots)])
            kernels.vacate.launch([self.vacate_job(frames)])
            self.count, self.hand = first, self.hand * (self.hand < first)
        if count <= self.limit:  # above it, the next step may well need the room again
            self.room = count
            for column in columns:
                column.resident.resize(count)


class SpilledColumn:
    """An `AnyColumn` by slot, of which kernels see only the `resident` part, by frame."""

    device = torch.device("cpu")

    def __init__(self, spec: ColumnSpec, device: torch.device, residency: Residency) -> None:
        self.resident, self.backing = (
            spec.empty(device),
            residency.new_backing(spec.width, spec.dtype),
        )
        self.width, self.dtype, self.row_bytes = spec.width, spec.dtype, self.backing.row_bytes
        self._residency = residency
        self.resident.resize(residency.room)

    @property
    def address(self) -> int:
        return self.resident.address

    def nbytes(self, extent: int) -> int:
        """In memory, which a file is not."""
        in_file = isinstance(self.backing, FileColumn)
        return self.row_bytes * (self._residency.count + (0 if in_file else extent))

    def reserve(self, count: int) -> None:
        self._residency.frame_of.reserve(count)
        self.backing.reserve(count)

    def gather(self, slots: np.ndarray, out: Tensor | None = None) -> Tensor:
        frames, spilled = self._places_of(slots)
        return _filled_in(self.backing.gather(spilled, out), self.resident, frames)

    def gather_on_device(self, slots: np.ndarray) -> Tensor:
        frames, spilled = self._places_of(slots)
        return _filled_in(self.resident.gather(frames), self.backing, spilled)

    def scatter(self, slots: np.ndarray, values: Tensor, *, distinct: bool = False) -> None:
        frames, spilled = self._places_of(slots)
        self.backing.scatter(spilled, values, distinct=distinct)
        if len(at := np.flatnonzero(frames >= 0)):
            self._residency.uses.flat(self._residency.count)[frames[at]] |= kernels.DIRTY
            values = values.detach()[send(torch.from_numpy(at), values.device)]
            self.resident.scatter(frames[at], values, distinct=distinct)

    def clear(self, slots: np.ndarray) -> None:
        zeros = torch.zeros(len(slots), self.width, dtype=self.dtype, device="cpu")
        self.scatter(slots, zeros, distinct=True)

    def _places_of(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's frame, and its place in `backing`. At least one of the two is -1."""
        frames = self._residency.frames_of(slots)
        return frames, np.where(frames < 0, slots, np.int32(-1))


def spilled_among(columns: Iterable[object]) -> list[SpilledColumn]:
    return [column for column in columns if isinstance(column, SpilledColumn)]


def write_back(parts: Sequence[tuple[Sequence[SpilledColumn], np.ndarray, np.ndarray]]) -> None:
    """For each `(columns, frames, slots)`, spill the frames whose slots are not -1."""
    copy_all(
        (column.resident, frames, column.backing, slots)
        for columns, frames, slots in parts
        if slots.max(initial=-1) >= 0
        for column in columns
    )


def _filled_in(rows: Tensor, column: AnyColumn, places: np.ndarray) -> Tensor:
    """`rows`, with the column's where `places` is not -1."""
    if len(at := np.flatnonzero(places >= 0)):
        found = send(column.gather(places[at]), rows.device)
        rows.index_copy_(0, send(torch.from_numpy(at), rows.device), found)
    return rows
