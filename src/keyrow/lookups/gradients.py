"""The gradients that backward records in tables, and what a step and clipping do with them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import address_of
from keyrow.errors import UsageError
from keyrow.kernels.cpu.records import SETTINGS, UPDATE, joined
from keyrow.lookups.lookup import Group, Lookup, Member
from keyrow.pooling import engine_for
from keyrow.pooling.distinct import distinct_all
from keyrow.pooling.matrices import allocate
from keyrow.storage.columns import AnyColumn, ColumnSpec
from keyrow.storage.rollback import all_or_nothing
from keyrow.storage.storage import Storage, end_step_all, expire_all
from keyrow.storage.swapping import STEP, bring_in_all
from keyrow.tables import claims
from keyrow.tables.missing_steps import count_backward
from keyrow.tables.state import ANCHOR, TableState
from keyrow.torch_private import is_memory_shared, version_of

if TYPE_CHECKING:
    from keyrow.sharding.router import Router

_STATE_FIELDS = "first_state", "second_state", "third_state", "scalars"


class Gradients:
    """The gradients of some members of a lookup. The records point into `matrices`."""

    __slots__ = ("lookup", "matrices", "records", "versions")

    def __init__(self, lookup: Lookup, records: np.ndarray, matrices: list[Tensor]) -> None:
        self.lookup, self.records, self.matrices = lookup, records, matrices
        self.versions = list(map(version_of, matrices))

    def record(self, numbers: Sequence[int]) -> None:
        """Leave the gradients of these members with their tables, until a step."""
        tables = self.lookup.group.tables
        for orphan in [tables[number] for number in numbers if not tables[number].optimizers]:
            orphan.require_optimizer()
        for number in numbers:
            tables[number].pending += ((self, number),)
        count_backward([tables[number] for number in numbers])

    def copy_what_is_shared(self, readers: Sequence[Sequence[int]]) -> None:
        """Copy each of the first matrices, for the records that read it, if its memory is shared.

        It may have become the `.grad` of a parameter, which clipping and accumulation change.
        """
        for place, (matrix, numbers) in enumerate(zip(self.matrices, readers, strict=False)):
            if is_memory_shared(matrix) and version_of(matrix) == self.versions[place]:
                copy = self.matrices[place] = matrix.clone(memory_format=torch.contiguous_format)
                self.records["matrix"][numbers] = copy.data_ptr()
                self.records["stride"][numbers] = copy.stride(0)
                self.versions[place] = version_of(copy)


class Rule(NamedTuple):
    """How to update some tables.

    Args:
        state: The names of the rule's three full-width columns and of its scalar one, or None.
        settings: The rule's numbers, for a table that has made so many steps.
    """

    tables: Sequence[TableState]
    state: tuple[str | None, ...]
    settings: Callable[[int], Sequence[float]]
    sign: float


def step(name: str, rules: Sequence[Rule], routers: Sequence["Router"] = ()) -> None:
    """Apply the rule `name` of `kernels.cpu.rules` to all that is pending, and count a step.

    The ranks of `routers` all make the step, or none does if one cannot bring its rows in.
    """
    tables = [table for rule in rules for table in rule.tables]
    trained = [table for table in tables if table.parameters[ANCHOR].requires_grad]
    with claims.changing(tables if len(trained) == len(tables) else _changing(tables, trained)):
        # An index is slower in the middle of a move, which must end even if no new ids come.
        for index in [table.storage.index for table in trained if table.storage.index.is_moving]:
            index.reserve(0)
        new_columns: dict[Storage, dict[str, AnyColumn]] = {}
        with ExitStack() as agreements:
            for router in routers:
                agreements.enter_context(router.failing_together())
            if idle := [table for table in trained if table.spill and not table.pending]:
                # Their bounds may have given way to lookups that no gradient followed.
                bring_in_all([t.storage.demand(np.empty(0, np.int32)) for t in idle], STEP)
            work = [_updates(r, own, new_columns) for r in rules for own in _by_device(r.tables)]
        ageing = [table.storage for table in trained if table.storage.expiry]
        # Rows change last, and for each rule and device in one launch: that cannot be taken back.
        with all_or_nothing([(storage, 0) for storage in ageing]):
            if ageing:
                expire_all(ageing)
            for gradients, updates, like, _ in _merged(work):
                engine_for(like.device).apply(name, gradients, updates, like)
        for storage, columns in new_columns.items():
            storage.adopt(columns)
        for table in tables:
            table.pending, table.backwards_since_step = (), 0
        end_step_all([table.storage for table in trained])


def norm_terms(tables: Sequence[TableState], power: float) -> list[Tensor]:
    """Terms of the norm of the pending gradients, as `Engine.norms` gives them on each device."""
    terms = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    settings = np.full(SETTINGS, power, np.float32)
    with claims.reading(tables):
        for own in _by_device(tables):
            gradients, updates, like = _gather(own)
            updates["settings"] = address_of(settings)
            terms.append(engine_for(like.device).norms(gradients, updates, like))
    return terms


def scale(tables: Sequence[TableState], factor: float) -> None:
    for table in tables:
        for gradients, number in table.pending:
            gradients.records["scale"][number] *= factor


def clamp(tables: Sequence[TableState], bound: float) -> None:
    """Replace what is pending with each row's sum, clamped to ±`bound`."""
    with claims.changing([table for table in tables if table.pending]):
        for own in _by_device(tables):
            ids, sums, memory = _sums_by_row(own)
            memory.clamp_(-bound, bound)
            # Rows that a lookup without inserts has found may still be evicted before the step.
            inserts = all(each.lookup.group.inserts for t in own for each, _ in t.pending)
            lookup = Lookup(Group([Member(table, learns=True) for table in own], inserts), ids)
            lookup.find()
            records = lookup.records()
            records["matrix"], records["stride"] = sums, records["width"]
            clamped = Gradients(lookup, records, [memory])
            for number, table in enumerate(own):
                table.pending = ((clamped, number),)


def _sums_by_row(tables: list[TableState]) -> tuple[list[Tensor], np.ndarray, Tensor]:
    """For each table, the ids that have a gradient and their sums' address; and that memory."""
    gradients, updates, like = _gather(tables)
    parts = [[each.lookup.batch.slots_of(n) for each, n in table.pending] for table in tables]
    # With the -1 of the ids without a row in front, every other place is one too high.
    found = distinct_all([np.concatenate([[-1], *own], dtype=np.int64).clip(-1) for own in parts])
    ids, places = [], []
    for table, own, (slots, reverse) in zip(tables, parts, found, strict=True):
        ids.append(torch.from_numpy(table.storage.index.ids_at(slots[1:])))
        places += np.split(reverse[1:] - 1, np.cumsum(list(map(len, own)))[:-1])
    gradients["slots"], updates["extent"] = list(map(address_of, places)), list(map(len, ids))
    engine = engine_for(like.device)
    memory, sums = allocate(engine, updates["extent"] * updates["width"], like)
    updates["rows"] = sums
    engine.row_gradients(gradients, updates, memory)
    return ids, sums, memory


class _Work(NamedTuple):
    gradients: np.ndarray
    updates: np.ndarray
    like: Tensor
    settings: object


def _changing(tables: list[TableState], trained: list[TableState]) -> list[TableState]:
    """A step need not wait for the export of a frozen table."""
    return [*trained, *[table for table in tables if table.pending]]


def _by_device(tables: Sequence[TableState]) -> list[list[TableState]]:
    """The tables that have gradients pending."""
    tables = [table for table in tables if table.pending]
    devices = {table.device for table in tables}
    return [[table for table in tables if table.device == device] for device in devices]


def _gather(tables: Sequence[TableState]) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """The tables' gradients with slots that are valid now, an update for each, and a matrix."""
    triples = [(each, n, u) for u, table in enumerate(tables) for each, n in table.pending]
    sources = list({each: None for each, _, _ in triples})
    for each in sources:
        if list(map(version_of, each.matrices)) != each.versions:
            raise UsageError(
                "a tensor that was passed to backward() was changed in place before step() had "
                "read it; pass a clone, or call zero_grad() to drop these gradients"
            )
        each.lookup.refresh(n for source, n, _ in triples if source is each)
    starts = dict(
        zip(sources, accumulate([len(s.records) for s in sources], initial=0), strict=False)
    )
    records = joined(*[s.records for s in sources]) if sources[1:] else sources[0].records
    gradients = records.take([starts[each] + number for each, number, _ in triples])
    gradients["update"] = [update for _, _, update in triples]
    updates = np.zeros(len(tables), UPDATE)
    updates["width"] = [table.dim for table in tables]
    updates["extent"] = [table.storage.index.extent for table in tables]
    return gradients, updates, sources[0].matrices[0]


def _updates(
    rule: Rule, tables: list[TableState], new_columns: dict[Storage, dict[str, AnyColumn]]
) -> _Work:
    """`new_columns` gets the columns that a storage will have, if the rule is new to it."""
    for shared in [table for table in tables if table.sharing is not None]:
        shared.refuse_change_if_shared()
    gradients, updates, like = _gather(tables)
    gradients["scale"] *= rule.sign
    if unusual := {number: t for number, t in enumerate(tables) if t.stored or t.spill}:
        _describe_storage(unusual, updates)
    storages, names, revision = [t.storage for t in tables], set(filter(None, rule.state)), object()
    for table in [table for table in tables if table.storage.state_names != names]:
        widths = zip(rule.state, (table.dim, table.dim, table.dim, 1), strict=True)
        specs = [ColumnSpec(name, width) for name, width in widths if name]
        new_columns[table.storage] = table.storage.columns_with(specs)
    columns = [new_columns[s] if s in new_columns else s.columns for s in storages]  # noqa: SIM401
    for field, name in ("rows", "rows"), *zip(_STATE_FIELDS, rule.state, strict=True):
        if name:
            updates[field] = [own[name].address for own in columns]
    updates["stamps"] = [s.changes.stamps.address if s.changes else 0 for s in storages]
    updates["stamp"] = [s.changes.period if s.changes else 0 for s in storages]
    settings = {steps: np.zeros(SETTINGS, np.float32) for steps in {s.steps for s in storages}}
    for steps, numbers in settings.items():
        given = rule.settings(steps)
        numbers[: len(given)] = given
    addresses = {steps: address_of(numbers) for steps, numbers in settings.items()}
    updates["settings"] = [addresses[storage.steps] for storage in storages]
    for storage in storages:
        storage.revision = revision
    return _Work(gradients, updates, like, settings)


def _describe_storage(tables: dict[int, TableState], updates: np.ndarray) -> None:
    """For tables by the numbers of their updates, which have half rows or spill."""
    demands = []
    for table in [table for table in tables.values() if table.spill]:
        parts = [each.lookup.batch.slots_of(number) for each, number in table.pending]
        demands.append(table.storage.demand(np.concatenate(parts) if parts[1:] else parts[0]))
    if demands:
        bring_in_all(demands, STEP)
    own, storages = list(tables), [table.storage for table in tables.values()]
    updates["stored"][own] = [table.stored for table in tables.values()]
    updates["seed"][own] = [table.seed for table in tables.values()]
    updates["step"][own] = [storage.steps for storage in storages]
    updates["ids"][own] = [storage.index.id_of_slot.address for storage in storages]
    updates["frames"][own] = [s.residency.frame_of.address if s.residency else 0 for s in storages]


def _merged(work: list[_Work]) -> list[_Work]:
    """One launch for each device, whatever the number of rules."""
    merged: dict[torch.device, _Work] = {}
    for own in work:
        if before := merged.get(own.like.device):
            own.gradients["update"] += len(before.updates)
            own = own._replace(
                gradients=joined(before.gradients, own.gradients),
                updates=np.concatenate([before.updates, own.updates]),
            )
        merged[own.like.device] = own
    return list(merged.values())
