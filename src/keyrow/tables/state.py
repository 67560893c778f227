"""All that a table is, apart from being a module."""

import weakref
from collections.abc import Iterable, Mapping
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keyrow.devices import send_remembered
from keyrow.errors import InvalidValueError, UsageError
from keyrow.kernels.cpu.records import AS_OUTPUT, STORED_AS
from keyrow.sources.sampling import Draw
from keyrow.storage.admission import Admission
from keyrow.storage.columns import ColumnSpec, First
from keyrow.storage.precision import name_of
from keyrow.storage.spill import Disk, Spill
from keyrow.storage.storage import Storage
from keyrow.tables import claims
from keyrow.tables.distribution import Distribution
from keyrow.tables.initial import Initial, fill_in

ANCHOR = "_anchor"


class TableState:
    """A table's index, columns, policies and record of changes. It is a `Source` too.

    The methods take the claims that they need, and ids are flat int64 arrays on the host. `storage`
    is for the lookups and the snapshots, which work on it under a claim of their own.

    Args:
        limits: The arguments `capacity`, `evict` and `ttl_steps` of `Storage`.
        waiting: The arguments of `Admission`, if ids have to wait for a row.
        parameters: The module's, in which torch may replace the anchor.
    """

    dtype = torch.float32

    def __init__(
        self,
        dim: int,
        initial: Initial,
        seed: int,
        limits: Mapping[str, Any],
        waiting: tuple[int, int] | None,
        parameters: Mapping[str, Any],
        stored_dtype: torch.dtype = torch.float32,
        spill: Spill | None = None,
    ) -> None:
        self.stored_dtype, self.spill = stored_dtype, spill
        self.stored = STORED_AS.get(stored_dtype, AS_OUTPUT)
        self.dim, self.initial, self.seed, self.limits = dim, initial, seed, limits
        self.waiting, self.parameters, self.device = waiting, parameters, parameters[ANCHOR].device
        self.storage, self.admission = self.new_storage({}), self.new_admission()
        self.distribution = Distribution()
        # Moves on with the device and the distribution, on which the plans of lookups depend.
        self.whereabouts = object()
        # What backward has recorded: `(gradients, the number of this table's record in them)`.
        self.pending: tuple[tuple[Any, int], ...] = ()
        self.last_backward, self.backwards_since_step = -1, 0
        # Whether any lookup with gradients since the last step was in training mode; None for none.
        self.has_learnt: bool | None = None
        self.optimizers: set[weakref.ref[torch.optim.Optimizer]] = set()
        # A tensor in shared memory, if `share_memory()` has made the table read-only.
        self.sharing: Tensor | None = None

    @property
    def anchor(self) -> nn.Parameter:
        """Stands for the rows in autograd and in optimizers. It is empty, and has no gradient."""
        return self.parameters[ANCHOR]

    @property
    def counts_occurrences(self) -> bool:
        """Whether it matters how often a lookup brings an id."""
        return bool(self.waiting) or self.limits["evict"] == "lfu"

    @property
    def has_pending(self) -> bool:
        """Whether gradients wait for a step, here or on their way to the owners."""
        return bool(self.pending or self.distribution.gradients)

    def __repr__(self) -> str:
        return f"Table({self.describe()})"

    def describe(self) -> str:
        limits, settings = self.limits, dict[str, Any](rows=len(self.storage))
        if limits["capacity"]:
            settings |= {"capacity": limits["capacity"], "evict": limits["evict"]}
        if limits["ttl_steps"]:
            settings["ttl_steps"] = limits["ttl_steps"]
        if self.waiting:
            settings["admit_after"] = self.waiting[0]
        if self.initial.fall_back:
            settings["fall_back"] = True
        if self.stored:
            settings["stored_dtype"] = name_of(self.stored_dtype)
        if self.spill:
            settings["spill"] = self.spill
        return ", ".join([str(self.dim), *(f"{k}={v!r}" for k, v in settings.items())])

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks that share the table."""
        return {
            "dim": self.dim,
            "stored_dtype": self.stored_dtype,
            "spill": self.spill and type(self.spill).__name__,
            **self.limits,
            "admit_after": self.waiting[0] if self.waiting else 1,
            "init": (self.initial.scale, self.initial.kind),
            "fall_back": self.initial.fall_back,
            "device": self.device.type,
            "requires_grad": self.anchor.requires_grad,
            "optimizer state": list(self.storage.row_widths())[1:],
            "sharded": self.distribution.is_sharded,
        }

    def stats(self) -> dict[str, int]:
        storage, room = self.storage, self.admission and self.admission.room
        counts = {
            "rows": len(storage),
            "bytes": storage.nbytes + (room.nbytes if room else 0),
            "waiting": len(room) if room else 0,
            **{name: getattr(storage, name) for name in Storage.COUNTERS},
        }
        if not (residency := storage.residency):
            return counts
        with claims.reading([self]):
            resident = residency.count_resident(storage.index.free_slots())
        return counts | {"resident": resident, "hits": residency.hits, "misses": residency.misses}

    def ids(self) -> np.ndarray:
        with claims.reading([self]):
            return self.storage.index.ids()

    def sample(self, draw: Draw) -> np.ndarray:
        """The ids at some positions of `ids()`; if sharded, of all ranks' `ids()` end to end."""
        with claims.reading([self]):
            index, router = self.storage.index, self.distribution.router
            return router.sample(self, draw) if router else index.nth_ids(draw(len(index)))

    def read_own(self, ids: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """A copy of the rows, and the mask of the found. Nothing falls back."""
        with claims.reading([self]):
            slots = self.storage.index.find(ids)
            return self.storage.read(slots), slots >= 0

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, found = self.read_own(ids.numpy())
        if (source := self.initial.fall_back_source) is not None:
            self.refuse_source_elsewhere()
            fill_in(source, ids.numpy(), rows, found)
        return rows, send_remembered(torch.from_numpy(found), rows.device)

    def refuse_source_elsewhere(self) -> None:
        """Only this rank's shard of an `init` table can be read, so the two must lie alike."""
        source = state_of(self.initial.source)
        while source:
            if source.distribution.router and (
                places := self.distribution.against(source.distribution)
            ):
                raise UsageError(
                    f"{self!r} lies {places[0]}, but its init table lies {places[1]}, so this rank "
                    "would not find all first rows. Give both the same group and placement, or "
                    "leave the init table out of keyrow.shard."
                )
            source = state_of(source.initial.fall_back_source)

    def write(self, ids: np.ndarray, rows: Tensor) -> None:
        assert rows.shape == (len(ids), self.dim), "the kernels check no bounds"
        self.refuse_change_if_shared()
        if self.distribution.is_sharded and not self.distribution.owns(ids).all():
            raise InvalidValueError(
                "some of the ids belong to another rank's shard, where no lookup would find them; "
                "write before keyrow.shard, or write only the ids that this rank owns"
            )
        with claims.changing([self]):
            if self.admission:
                self.storage.check_fit(ids)
                self.admission.room.remove(ids)
            self.storage.write(ids, rows)

    def remove(self, ids: np.ndarray) -> int:
        self.refuse_change_if_shared()
        with claims.changing([self]):
            if self.admission:
                self.admission.room.remove(ids)
            return self.storage.remove(ids)

    def start_version(self, version: str, since: str | None) -> tuple[np.ndarray, ...] | None:
        """Name this moment; give the ids changed and removed since another, if that is known."""
        with claims.changing([self]):
            index, changes = self.storage.index, self.storage.track_changes()
            nothing = np.empty(0, np.int64)
            found = (index.used_slots(), nothing) if since is None else changes.since(since, index)
            if found is None:
                return None
            changes.mark(version)
            return index.ids_at(found[0]), found[1]

    def new_storage(self, widths: Mapping[str, int]) -> Storage:
        """An empty storage for this table, with the optimizer's columns among `widths`."""
        state = [ColumnSpec(name, width) for name, width in widths.items() if name != "rows"]
        rows = ColumnSpec("rows", self.dim, self.stored_dtype, First.DRAWN)
        return Storage([rows, *state], self.device, spill=self.spill, **self.limits)

    def new_admission(self) -> Admission | None:
        return Admission(*self.waiting) if self.waiting else None

    def replace(self, storage: Storage, admission: Admission | None, seed: int) -> None:
        """Take other contents. This cannot fail."""
        with claims.changing([self]):
            self.storage, self.admission, self.seed = storage, admission, seed

    def distribute(self, distribution: Distribution) -> None:
        self.distribution, self.whereabouts = distribution, object()

    def move_to(self, device: torch.device) -> None:
        with claims.changing([self]):
            self.refuse_pending("the table cannot move")
            self.storage.move_to(device)
            self.device, self.whereabouts = device, object()

    def train_with(self, optimizer: torch.optim.Optimizer) -> None:
        """Note an optimizer that will apply the table's gradients, for as long as it lives."""
        self.optimizers.add(weakref.ref(optimizer, self.optimizers.discard))

    def require_optimizer(self) -> None:
        if not self.optimizers:
            raise UsageError(
                f"a gradient reached {self!r}, but no keyrow optimizer trains it, and those of "
                "torch.optim cannot. Add one, such as keyrow.optim.Adagrad(model, lr=0.05), and "
                "call its step(); or freeze the table with requires_grad_(False)."
            )

    def refuse_pending(self, refusal: str) -> None:
        if self.has_pending:
            raise UsageError(
                f"{refusal} in the middle of a step, with gradients pending. Call step() or "
                "zero_grad() first, and let a signal handler only set a flag that the loop looks "
                "at after each step."
            )

    def refuse_change_if_shared(self) -> None:
        if self.sharing is not None:
            raise UsageError(
                f"{self!r} is read-only since share_memory(), or its passing to a spawned child. "
                "Rows that grow cannot lie in shared memory, so no other process would see a "
                "change. Load before share_memory(); to train in several processes, build the "
                "model in each and use keyrow.shard; to train in one, use a deepcopy."
            )


@singledispatch
def state_of(part: object) -> TableState | None:
    """The state of a `Table`, which is none of its public names; None for anything else."""
    return None


def tables_in(modules: Iterable[nn.Module]) -> dict[TableState, nn.Module]:
    """Every table inside the modules, once, by its state."""
    parts = (part for module in modules for part in module.modules())
    return {state: part for part in parts if (state := state_of(part))}


def any_on_disk(tables: Iterable[TableState]) -> bool:
    """Such a table may fail on one rank alone, whose disk is full."""
    return Disk in [type(table.spill) for table in tables]


def named_tables(model: nn.Module) -> dict[str, TableState]:
    return {name: state for name, part in model.named_modules() if (state := state_of(part))}
