"""Find the slots of ids in many tables at once, and insert the new ids while training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.errors import UsageError
from keyrow.kernels.cpu import index as index_kernels
from keyrow.pooling import engine_for
from keyrow.pooling.jobs import NewRows
from keyrow.storage.rollback import all_or_nothing
from keyrow.storage.storage import Placement, evict_all, place_all
from keyrow.tables import claims
from keyrow.tables.initial import Pretrained

if TYPE_CHECKING:
    from keyrow.tables.table import Table

_slots = Buffers()


class Lookup:
    """The slots of some ids in a table. `learning` says whether gradients go back to it."""

    __slots__ = (
        "_evictions",
        "_ids",
        "_layout",
        "_version",
        "address",
        "learning",
        "slots",
        "table",
    )

    def __init__(
        self, table: "Table", ids: Tensor, slots: np.ndarray, address: int, learning: bool
    ) -> None:
        self.table, self.slots, self.address, self.learning = table, slots, address, learning
        self._ids, self._version = ids, version_of(ids)
        self._layout, self._evictions = table._storage.layout, table._storage.evictions

    def at(self, positions: np.ndarray) -> "Lookup":
        """The same lookup for some of its ids."""
        ids, slots = self._ids[torch.from_numpy(positions)], self.slots[positions]
        part = Lookup(self.table, ids, slots, address_of(slots), self.learning)
        part._layout, part._evictions = self._layout, self._evictions
        return part

    def refresh(self) -> None:
        """Find the ids again if rows have left since, so that nothing lands on another id."""
        storage = self.table._storage
        # Evictions spare the rows of a learning lookup until the step, which changes the layout.
        if self._layout is storage.layout and (
            self.learning or self._evictions == storage.evictions
        ):
            return
        if version_of(self._ids) != self._version:
            raise UsageError(
                "rows left the table after a lookup whose ids were then changed in place, so its "
                "gradient cannot be matched to rows; pass a clone of the ids"
            )
        np.copyto(self.slots, storage.index.find(self._ids.numpy()), where=self.slots >= 0)
        self._evictions = storage.evictions
        if not storage.eviction:  # with eviction, these rows are not pinned and may leave any time
            self._layout = storage.layout


def version_of(tensor: Tensor) -> int:
    """How often a tensor was changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode, which does not count
        return 0


def refuse_during_backward() -> None:
    if torch._C._current_graph_task_id() != -1:
        raise UsageError(
            "a table was looked up during backward, which would count its ids twice; "
            "do the lookup outside the function that is activation-checkpointed"
        )


def read_init_sources(requests: Sequence[tuple["Table", Tensor]]) -> dict["Table", Pretrained]:
    """Do the part of `resolve` that waits for I/O, and that changes nothing if it fails."""
    answers: dict[Table, Pretrained] = {}
    for table, ids in requests:
        if (source := table._initial.source) is not None and table._is_learning():
            with claims.reading([table]):
                missing = ids.numpy()[table._storage.index.find(ids.numpy()) < 0]
            pretrained = answers.setdefault(table, Pretrained(source))
            pretrained.read(pretrained.unread(missing))
    return answers


def resolve(
    requests: Sequence[tuple["Table", Tensor]], answers: dict["Table", Pretrained] | None = None
) -> list[Lookup]:
    """Look up flat host ids in this process's rows. A table may come more than once.

    Args:
        answers: What `read_init_sources` gave, if that was called beforehand.
    """
    by_table: dict[Table, list[int]] = {}
    for number, (table, _) in enumerate(requests):
        by_table.setdefault(table, []).append(number)
    learning = {table: table._is_learning() for table in by_table}
    claim = claims.changing if any(learning.values()) else claims.reading
    answers = answers or {}
    while True:
        with claim(by_table):
            lookups, placements = _find(requests, by_table, learning)
            if not placements:
                return lookups
            if not (unread := _unread(placements, answers)):
                _grow(placements, answers)
                return lookups
        # Another thread may change the tables meanwhile, so the lookup then starts over.
        for pretrained, ids in unread:
            pretrained.read(ids)


def _find(
    requests: Sequence[tuple["Table", Tensor]],
    by_table: dict["Table", list[int]],
    learning: dict["Table", bool],
) -> tuple[list[Lookup], dict["Table", Placement]]:
    """The lookups as things stand, and what is left to do in the tables that must change."""
    # One array for all, in which each table's slots lie together.
    slots = _slots.array(sum([ids.numel() for _, ids in requests]), np.int32)
    base, end = address_of(slots), 0
    lookups: list[Lookup] = [None] * len(requests)  # type: ignore[list-item]
    jobs: list[tuple[int, ...]] = [()] * len(requests)
    for table, numbers in by_table.items():
        for number in numbers:
            ids = requests[number][1]
            start, end = end, end + ids.numel()
            address = base + 4 * start
            lookups[number] = Lookup(table, ids, slots[start:end], address, learning[table])
            jobs[number] = table._storage.index.find_job(end - start, ids.data_ptr(), address)
    missing = index_kernels.find.launch(jobs)

    placements = {}
    for table, numbers in by_table.items():
        if not learning[table]:
            continue
        if table._sharing is not None:
            table._refuse_change_if_shared()
        storage, absent = table._storage, sum([missing[number] for number in numbers])
        if absent or storage.eviction or storage.expiry:
            parts = [requests[number][1].numpy() for number in numbers]
            flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
            start = (lookups[numbers[0]].address - base) // 4
            placements[table] = Placement(storage, flat, slots[start : start + len(flat)], absent)
    return lookups, placements


def _unread(
    placements: dict["Table", Placement], answers: dict["Table", Pretrained]
) -> list[tuple[Pretrained, np.ndarray]]:
    unread = []
    for table, (_, ids, slots, missing) in placements.items():
        if missing and (source := table._initial.source) is not None:
            pretrained = answers.setdefault(table, Pretrained(source))
            if len(new := pretrained.unread(ids[slots < 0])):
                unread.append((pretrained, new))
    return unread


def _grow(placements: dict["Table", Placement], answers: dict["Table", Pretrained]) -> None:
    admissions = {t: t._admission for t, p in placements.items() if t._admission and p.missing}
    additions = [
        (storage, min(missing, storage.eviction.capacity) if storage.eviction else missing)
        for storage, _, _, missing in placements.values()
    ]
    additions += [(each.room, placements[table].missing) for table, each in admissions.items()]
    with all_or_nothing(additions):
        screened = {table: each.screen(placements[table]) for table, each in admissions.items()}
        placements |= {table: outcome[0] for table, outcome in screened.items()}
        added = place_all(list(placements.values()), pin=True)
        _initialise({t: new for t, new in zip(placements, added, strict=True) if len(new)}, answers)
        evict_all([placement.storage for placement in placements.values()])
        for table, admission in admissions.items():
            admission.settle(*screened[table])


def _initialise(added: dict["Table", np.ndarray], answers: dict["Table", Pretrained]) -> None:
    by_device: dict[torch.device, list[NewRows]] = {}
    for table, slots in added.items():
        rows, id_of_slot = table._storage.columns["rows"], table._storage.index.id_of_slot
        drawing = table._seed, table._initial.scale, table._initial.quantiles
        request = NewRows(rows, rows.width, slots, id_of_slot, *drawing)
        by_device.setdefault(rows.device, []).append(request)
    for device, requests in by_device.items():
        engine_for(device).initialise_rows(requests)
    for table in answers.keys() & added:
        answers[table].fill(table._storage, added[table])
