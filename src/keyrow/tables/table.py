"""The trainable table."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from keyrow.arguments import flag, one_of, whole_number
from keyrow.devices import device_named, on_host, send
from keyrow.errors import InvalidTypeError, InvalidValueError, KeyrowError, UsageError
from keyrow.ids import id_tensor
from keyrow.kernels.cpu.bags import SUM
from keyrow.pooling.bags import Bags, parse
from keyrow.pooling.jobs import Block
from keyrow.ragged import Ragged
from keyrow.sources.mapped import MappedTable
from keyrow.sources.source import Source, is_sharded
from keyrow.storage.admission import MOST_OCCURRENCES, Admission
from keyrow.storage.columns import column_on
from keyrow.storage.eviction import POLICIES
from keyrow.storage.index import MAX_ROWS
from keyrow.storage.storage import Storage
from keyrow.tables import claims, snapshot, state_dicts
from keyrow.tables.initial import Initial, Normal
from keyrow.tables.lookup import refuse_during_backward
from keyrow.tables.pooled import Request, plan, pool


class Table(nn.Module):
    """Float32 rows for any int64 ids, without collisions and without a vocabulary.

    A lookup in training mode with gradients enabled gives new ids a row. Any other lookup changes
    nothing, and gives zeros for them unless `fall_back` is set. An optimizer of `keyrow.optim`
    trains the rows.

    Args:
        dim: The width of a row.
        init: A bound a, for first values uniform in ±a; a `Normal`; or a `Source` of pretrained
            rows, in which case the ids that it lacks get the default.
        seed: With the id, it alone decides a random first row. None draws one from torch.
        capacity: The most rows to hold. Rows looked up since the last step are never evicted.
        evict: Which rows leave a full table: "lru" or "lfu".
        admit_after: An id gets its row in the lookup that brings its occurrences to this.
        ttl_steps: A row leaves after this many optimizer steps without a lookup.
        device: Where the rows live. The index is always on the host.
        max_waiting: How many ids `admit_after` counts at once; the longest unseen is forgotten.
        keep_on_host: Stay in host memory when the model moves to a GPU, for a table larger than
            the card. `Embeddings` then sends each batch's distinct rows over.
        fall_back: Outside training, an id that has no row reads the row of the source `init`. It
            is not added, and `ids`, `len`, `export` and checkpoints do not see it.

    >>> table = Table(4)
    >>> table(torch.tensor([[7, -1, 7]])).shape, len(table)
    (torch.Size([1, 3, 4]), 2)
    """

    # A tensor that `share_memory()` has moved. It is shared in just those copies that the table is.
    _sharing: Tensor | None = None

    def __init__(
        self,
        dim: int,
        *,
        init: float | Normal | Source = 0.01,
        seed: int | None = None,
        capacity: int | None = None,
        evict: str = "lru",
        admit_after: int = 1,
        ttl_steps: int | None = None,
        device: torch.device | str | int = "cpu",
        max_waiting: int = 1_000_000,
        keep_on_host: bool = False,
        fall_back: bool = False,
    ) -> None:
        super().__init__()
        device, self._keep_on_host = device_named(device), flag(keep_on_host, "keep_on_host")
        if keep_on_host and device.type != "cpu":
            raise InvalidValueError(f"keep_on_host=True needs device='cpu', not {str(device)!r}")
        self._dim = whole_number(dim, "dim")
        self._initial = Initial(init, self._dim, fall_back)
        self._limits = _checked_limits(capacity, evict, ttl_steps)
        admit_after = whole_number(admit_after, "admit_after", most=MOST_OCCURRENCES)
        max_waiting = whole_number(max_waiting, "max_waiting", most=MAX_ROWS // 2)
        self._admission = Admission(admit_after, max_waiting) if admit_after > 1 else None
        self._storage = Storage({"rows": column_on(device, self._dim)}, **self._limits)
        self._seed = _checked_seed(seed)
        # Stands for the rows in autograd and in optimizers. Real parameters would be overwritten by
        # DDP and could not grow.
        self._anchor = nn.Parameter(torch.empty(0, dtype=torch.float32, device=device))
        # Set by `keyrow.shard`.
        self._shard: Any = None
        self._forget_training()

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._dim

    @property
    def dtype(self) -> torch.dtype:
        """Always float32, whatever the module is cast to."""
        return torch.float32

    @property
    def device(self) -> torch.device:
        """Where the rows live."""
        return self._storage.columns["rows"].device

    @property
    def fall_back(self) -> bool:
        """Whether, outside training, an id that has no row reads the row of `init`."""
        return self._initial.fall_back

    def __len__(self) -> int:
        return len(self._storage)

    def __bool__(self) -> bool:
        """True even when empty, since code that walks a model asks `if module`."""
        return True

    def forward(self, ids: Tensor | Ragged) -> Any:
        """The rows of ids of any shape, as `(*shape, dim)`; for a `Ragged`, as a `Ragged`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._look_up)(ids)
        return self._look_up(ids)

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of the rows `(N, dim)`, zeros where not found, and the mask of the found.

        With `fall_back`, an id that only the source has is found too.
        """
        flat = id_tensor(ids).numpy()
        rows, found = self._read_own(flat)
        if self.fall_back:
            self._initial.fill_in(flat, rows, found)
        return rows, send(torch.from_numpy(found), rows.device)

    def write(self, ids: Tensor, rows: Tensor) -> None:
        """Set the rows of `ids`, adding the new ones whatever `admit_after` is.

        An id that was there keeps its optimizer state. Of an id's several rows the last wins. A
        full table evicts others to make room.
        """
        flat = id_tensor(ids)
        rows = _checked_rows(rows, (len(flat), self._dim))
        if self._shard and not bool(self._shard.owns(flat).all()):
            raise InvalidValueError(
                "some of the ids belong to another rank's shard, where no lookup would find them; "
                "write before keyrow.shard, or write only the ids that this rank owns"
            )
        self._refuse_change_if_shared()
        with claims.changing([self]):
            if self._admission:
                self._storage.check_fit(flat.numpy())
                self._admission.room.remove(flat.numpy())
            self._storage.write(flat.numpy(), rows)

    def remove(self, ids: Tensor) -> int:
        """Drop the rows of `ids` with their optimizer state, and count those that were there."""
        flat = id_tensor(ids).numpy()
        self._refuse_change_if_shared()
        with claims.changing([self]):
            if self._admission:
                self._admission.room.remove(flat)
            return self._storage.remove(flat)

    def ids(self) -> Tensor:
        """The ids that have a row, in no particular order, on the host."""
        with claims.reading([self]):
            index = self._storage.index
            return torch.from_numpy(index.ids_at(index.used_slots()))

    def export(self, path: str | os.PathLike[str], *, dtype: Any = None) -> MappedTable:
        """Write the rows as a `MappedTable`, which can take this table's place for serving.

        It holds the rows of one moment: threads that would change the table wait until it is done.
        """
        if self.fall_back:
            warnings.warn(
                "an export holds only the table's own rows, so the ids that fall back to init will "
                "read as zeros from it; serve with Table(dim, init=..., fall_back=True) instead, "
                "or write those rows to the table first",
                stacklevel=2,
            )
        with claims.freezing([self]):
            return MappedTable.create(path, self.ids(), self, dtype=dtype)

    def stats(self) -> dict[str, int]:
        """Counts: `rows`, `bytes` and `waiting` ids now; the others since the table was made."""
        storage, room = self._storage, self._admission and self._admission.room
        return {
            "rows": len(storage),
            "bytes": storage.nbytes + (room.nbytes if room else 0),
            "waiting": len(room) if room else 0,
            **{name: getattr(storage, name) for name in Storage.COUNTERS},
        }

    def extra_repr(self) -> str:
        settings = {"rows": len(self)}
        if self._limits["capacity"]:
            settings |= {"capacity": self._limits["capacity"], "evict": self._limits["evict"]}
        if self._limits["ttl_steps"]:
            settings["ttl_steps"] = self._limits["ttl_steps"]
        if self._admission:
            settings["admit_after"] = self._admission.occurrences
        if self.fall_back:
            settings["fall_back"] = True
        return ", ".join([str(self._dim), *(f"{k}={v!r}" for k, v in settings.items())])

    def _look_up(self, ids: Tensor | Ragged) -> Tensor | Ragged:
        refuse_during_backward()
        if isinstance(ids, Tensor) and not ids.is_nested:
            flat = id_tensor(on_host(ids).reshape(-1))
            [rows] = pool([plan([Request(self, flat, Bags(len(flat)), SUM)])])
            return rows if ids.dim() == 1 else rows.view(*ids.shape, self._dim)
        flat, bags = parse(ids, "ids")
        [rows] = pool([plan([Request(self, flat, bags.unpooled(), SUM)])])
        return Ragged._trusted(rows, send(bags.offsets_tensor(), rows.device))

    def _read_own(self, ids: np.ndarray) -> tuple[Tensor, np.ndarray]:
        with claims.reading([self]):
            slots = self._storage.index.find(ids)
            return self._storage.columns["rows"].gather(slots), slots >= 0

    def _refuse_change_if_shared(self) -> None:
        if self._sharing is not None and self._sharing.is_shared():
            raise UsageError(
                f"{self!r} is read-only since share_memory(): rows that grow cannot lie in shared "
                "memory, so no other process would see a change. To train in several processes, "
                "use keyrow.shard; to train in one, leave share_memory() out or use a deepcopy."
            )

    def _is_trainable(self) -> bool:
        return self._parameters["_anchor"].requires_grad  # type: ignore[union-attr]

    def _is_learning(self) -> bool:
        """Whether a lookup now would insert ids and take a gradient."""
        return self.training and torch.is_grad_enabled() and self._is_trainable()

    def _has_pending(self) -> bool:
        return bool(self._pending or (self._shard and self._shard.router.has_pending(self)))

    def _require_optimizer(self) -> None:
        if not self._optimizers:
            raise UsageError(
                f"a gradient reached {self!r}, but no keyrow optimizer trains it, and those of "
                "torch.optim cannot. Add one, such as keyrow.optim.Adagrad(model, lr=0.05), and "
                "call its step(); or freeze the table with requires_grad_(False)."
            )

    def _forget_training(self) -> None:
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # What backward has recorded, with the version that each gradient had then.
        self._pending: list[tuple[Block, int]] = []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        fn(probe := torch.empty(1, device="cpu"))
        if probe.is_shared():
            self._sharing = probe
        if self._keep_on_host:
            return self
        device = fn(torch.empty(0, device=self.device)).device
        if device == self.device:
            return super()._apply(fn, recurse)
        if self._has_pending():
            raise UsageError("a table with gradients pending cannot move; call step() first")
        with claims.changing([self]):
            self._storage.move_to(device)
            return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if not snapshot.left_out.get():
            destination.update({prefix + k: v for k, v in state_dicts.entries_of(self).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *outcome: Any) -> None:
        if snapshot.left_out.get():
            return
        *_, missing_keys, unexpected_keys, _ = outcome
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if not state_dicts.holds_a_table(own):
            missing_keys.append(prefix + state_dicts.HEADER)
            unexpected_keys.extend(prefix + key for key in own)
            return
        try:
            state_dicts.load(self, own)
        except KeyrowError as error:
            raise type(error)(f"cannot load {prefix.rstrip('.') or 'the table'}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        if self._shard:
            raise UsageError("a sharded table cannot be copied or pickled; use keyrow.save")
        state: dict[str, Any] = dict(super().__getstate__(), _optimizers=None, _pending=None)
        state["_storage"] = state_dicts.entries_of(self)
        if self._admission:
            state["_admission"] = self._admission.occurrences, self._admission.max_waiting
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_training()
        self._admission = state["_admission"] and Admission(*state["_admission"])
        self._storage = Storage({"rows": column_on(self._anchor.device, self._dim)})
        self._sharing = None
        state_dicts.load(self, state["_storage"])
        self._sharing = state.get("_sharing")


def tables_in(modules: Iterable[nn.Module]) -> list[Table]:
    """Every table inside the modules, once."""
    found = (part for module in modules for part in module.modules() if isinstance(part, Table))
    return list(dict.fromkeys(found))


def _refuse_averaging(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """`AveragedModel` sees only parameters and buffers, so its rows would stay as they are now."""
    if not isinstance(parent, AveragedModel) or child is None:
        return
    if any(table._is_trainable() for table in tables_in([child])):
        raise UsageError(
            "AveragedModel cannot average the rows of a keyrow.Table, and would keep those of this "
            "moment for ever. Give it only the dense layers, as in AveragedModel(model.head), or "
            "freeze the tables with requires_grad_(False)."
        )


register_module_module_registration_hook(_refuse_averaging)
is_sharded.register(Table, lambda table: bool(table._shard))


def _checked_limits(capacity: int | None, evict: str, ttl_steps: int | None) -> dict[str, Any]:
    if one_of(evict, "evict", POLICIES) != "lru" and capacity is None:
        raise InvalidValueError(f"evict={evict!r} has no effect without a capacity; give one")
    if capacity is not None:
        capacity = whole_number(capacity, "capacity", most=MAX_ROWS)
    if ttl_steps is not None:
        ttl_steps = whole_number(ttl_steps, "ttl_steps", most=2**31 - 1)
    return {"capacity": capacity, "evict": evict, "ttl_steps": ttl_steps}


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return (whole_number(seed, "seed", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def _checked_rows(rows: Any, shape: tuple[int, int]) -> Tensor:
    try:
        rows = torch.as_tensor(rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"rows must be a tensor of shape {shape}: {error}") from None
    if not rows.is_floating_point() or rows.layout != torch.strided or rows.is_meta:
        raise InvalidTypeError(f"rows must be a dense tensor of floats, not {rows.type()}")
    if rows.shape != shape:
        raise InvalidValueError(
            f"rows must have shape {shape}, a row for each id, not {tuple(rows.shape)}"
        )
    return rows
