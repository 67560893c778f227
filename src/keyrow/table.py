"""The trainable table."""

import os
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from keyrow import torch_private
from keyrow.arguments import flag, one_of, whole_number
from keyrow.devices import device_named
from keyrow.errors import InvalidValueError, KeyrowError
from keyrow.ids import id_tensor
from keyrow.lookups.table_call import TableCall
from keyrow.ragged import Ragged
from keyrow.sources.mapped import MappedTable
from keyrow.sources.sampling import sample_ids
from keyrow.sources.source import Source, fall_back_of, is_sharded
from keyrow.storage.admission import MOST_OCCURRENCES
from keyrow.storage.index import MAX_ROWS
from keyrow.storage.precision import STORED_DTYPES, name_of
from keyrow.storage.spill import Disk, HostMemory
from keyrow.tables import anchors, claims, pickles, snapshot, state_dict_helpers, state_dicts
from keyrow.tables.argument_checks import check_spill, checked_limits, checked_rows, checked_seed
from keyrow.tables.averaging import guard_averaging
from keyrow.tables.initial import Initial, Normal
from keyrow.tables.state import ANCHOR, TableState, state_of


class Table(nn.Module):
    """A trainable embedding table for any int64 ids, without collisions or a vocabulary.

    Use it where you would use `nn.Embedding`. It starts empty, and a lookup in training mode with
    gradients enabled gives each new id a row. Any other lookup changes nothing, and gives zeros for
    such ids unless `fall_back` is set. The rows are not parameters, so they need an optimizer from
    `keyrow.optim`.

    Args:
        dim: The width of a row.
        init: How a new row starts. A number a draws uniformly from ±a, and a `Normal` from that
            distribution. A `Source` gives pretrained rows, and ids that it lacks get the default.
        seed: A random first row depends only on this and on its id. None draws a seed from torch.
        capacity: The most rows to hold; by default there is no bound. A full table evicts rows to
            make room, but none that was looked up since the last optimizer step.
        evict: Which rows leave a full table: those used least recently ("lru") or least often
            ("lfu"). In a large table, each is the worst of 16 sampled rows.
        admit_after: An id gets its row when training has seen it this often, at most 32,767 times.
            Until then it reads as zeros.
        ttl_steps: A row leaves after this many optimizer steps without a lookup.
        device: Where the rows live. The index, which finds an id's row, is always on the host.
        max_waiting: How many ids `admit_after` counts at once. The longest unseen is forgotten.
        keep_on_host: Whether to stay in host memory when the model moves to a GPU, for a table
            larger than the card. `Embeddings` then sends each batch's distinct rows over.
        fall_back: Whether, outside training, an id that has no row reads its row in the source
            `init`. It is not added, so `ids`, `len`, `export` and checkpoints do not see it.
        stored_dtype: How rows lie in memory and in checkpoints: "float32", "bfloat16" or "float16".
            They are read, pooled and updated in float32, and an update rounds stochastically.
        spill: A `Disk` or a `HostMemory`, for the rows that do not fit the table's own memory. It
            changes no result.

    Example:
        >>> import torch, keyrow as kr
        >>> table = kr.Table(2)
        >>> table(torch.tensor([[7, -1, 7]])).shape, len(table)
        (torch.Size([1, 3, 2]), 2)
        >>> table.write([7], torch.tensor([[1.0, 2.0]]))
        >>> rows, found = table.read([7, 8])
        >>> rows.tolist(), found.tolist()
        ([[1.0, 2.0], [0.0, 0.0]], [True, False])
        >>> table.remove([-1, 8]), table.ids(), table.stats()["rows"]
        (1, tensor([7]), 1)
        >>> table.sample(3)
        tensor([7, 7, 7])
    """

    _any_entry = state_dict_helpers.AnyEntry()

    def __init__(
        self,
        dim: int,
        *,
        init: float | Normal | Source = 0.01,
        seed: int | None = None,
        capacity: int | None = None,
        evict: Literal["lru", "lfu"] = "lru",
        admit_after: int = 1,
        ttl_steps: int | None = None,
        device: torch.device | str | int = "cpu",
        max_waiting: int = 1_000_000,
        keep_on_host: bool = False,
        fall_back: bool = False,
        stored_dtype: str | torch.dtype = "float32",
        spill: Disk | HostMemory | None = None,
    ) -> None:
        super().__init__()
        device, self._keep_on_host = device_named(device), flag(keep_on_host, "keep_on_host")
        if keep_on_host and device.type != "cpu":
            raise InvalidValueError(f"keep_on_host=True needs device='cpu', not {str(device)!r}")
        dim = whole_number(dim, "dim")
        initial, limits = Initial(init, dim, fall_back), checked_limits(capacity, evict, ttl_steps)
        admit_after = whole_number(admit_after, "admit_after", most=MOST_OCCURRENCES)
        max_waiting = whole_number(max_waiting, "max_waiting", most=MAX_ROWS // 2)
        stored = STORED_DTYPES[one_of(name_of(stored_dtype), "stored_dtype", STORED_DTYPES)]
        check_spill(spill, keep_on_host)
        # Real parameters for the rows would be overwritten by DDP, and could not grow.
        self._anchor = nn.Parameter(torch.empty(0, dtype=torch.float32, device=device))
        waiting = (admit_after, max_waiting) if admit_after > 1 else None
        parameters = torch_private.parameters_of(self)
        self._table_state = TableState(
            dim, initial, checked_seed(seed), limits, waiting, parameters, stored, spill
        )
        self._call = TableCall(self._table_state)

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._table_state.dim

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the rows that lookups give: float32, whatever the module is cast to."""
        return self._table_state.dtype

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type in which the rows lie in memory and in checkpoints."""
        return self._table_state.stored_dtype

    @property
    def device(self) -> torch.device:
        """Where the rows live."""
        return self._table_state.device

    @property
    def fall_back(self) -> bool:
        """Whether, outside training, an id that has no row reads the row of `init`."""
        return self._table_state.initial.fall_back

    def __len__(self) -> int:
        """Count the ids that have a row. A sharded table counts those of this rank."""
        return len(self._table_state.storage)

    def __bool__(self) -> bool:
        """True even when empty, since code that walks a model asks `if module`."""
        return True

    def forward(self, ids: Tensor | Ragged, *, insert: bool = True) -> Any:
        """Look up the rows of ids, without pooling. Call it as `table(ids)`.

        Args:
            ids: An integer tensor of any shape, or bags: a `Ragged`, or a tuple `(values, lengths)`
                or `(values, lengths, weights)`.
            insert: With False, a training lookup trains the rows that exist and gives zeros for
                other ids, as sampled negatives need. Such a lookup does not count for admission,
                eviction, expiry or `stats`.

        Returns:
            For a tensor, float32 rows of shape `(*ids.shape, dim)`. For bags, a `Ragged` whose
            `(N, dim)` values are the rows, times their weights if there are any.

        Example:
            >>> import torch, keyrow as kr
            >>> table = kr.Table(4)
            >>> table(torch.tensor([7, 8]), insert=False).shape, len(table)
            (torch.Size([2, 4]), 0)
        """
        return self._call(ids, self.device, self.training, insert)

    if TYPE_CHECKING:

        @overload
        def __call__(self, ids: Tensor, *, insert: bool = True) -> Tensor: ...
        @overload
        def __call__(self, ids: Ragged, *, insert: bool = True) -> Ragged: ...
        def __call__(self, ids: Any, *, insert: bool = True) -> Any: ...

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Copy rows out, without a gradient and without changing the table.

        A sharded table reads only the rows of this rank.

        Args:
            ids: `(N,)` ids, as an integer tensor, or a list or array that `to_ids` takes.

        Returns:
            The `(N, dim)` float32 rows, with zeros where an id has none, and `(N,)` bools that say
            which were found. With `fall_back`, an id that only `init` has is found too.
        """
        return self._table_state.read(id_tensor(ids))

    def write(self, ids: Tensor, rows: Tensor) -> None:
        """Set the rows of some ids, and add the new ones whatever `admit_after` is.

        An id that was there keeps its optimizer state. A full table evicts others to make room.

        Args:
            ids: `(N,)` ids, as an integer tensor, or a list or array that `to_ids` takes.
            rows: `(N, dim)` floats. If an id comes several times, its last row wins.
        """
        flat = id_tensor(ids).numpy()
        self._table_state.write(flat, checked_rows(rows, (len(flat), self.dim)))

    def remove(self, ids: Tensor) -> int:
        """Drop rows with their optimizer state, and count those that were there.

        Args:
            ids: `(N,)` ids, as an integer tensor, or a list or array that `to_ids` takes.
        """
        return self._table_state.remove(id_tensor(ids).numpy())

    def ids(self) -> Tensor:
        """List the ids that have a row, in no set order, as `(len(table),)` int64 on the host."""
        return torch.from_numpy(self._table_state.ids())

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw ids that have a row, uniformly and with replacement, such as for negatives.

        It takes time in proportion to `n`, and changes nothing. An empty table is an error. On a
        sharded table every rank must call it, each with its own `n`, and draws from all ranks'
        rows.

        Args:
            n: How many ids to draw.
            generator: The source of random numbers; by default torch's own.

        Returns:
            `(n,)` int64 ids on the host.
        """
        return sample_ids(n, generator, self._table_state.sample)

    def export(self, path: str | os.PathLike[str], *, dtype: Any = None) -> MappedTable:
        """Write the rows as a `MappedTable`, which can take this table's place for serving.

        It holds the rows of one moment: threads that would change the table wait until it is done.

        Args:
            path: The folder to write. A mapped table that is there already is replaced.
            dtype: As for `MappedTable.create`. By default, the table's `stored_dtype`.

        Example:
            >>> import tempfile, keyrow as kr
            >>> table = kr.Table(2)
            >>> table.write([7], [[1.0, 2.0]])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     table.export(folder, dtype="float16").read([7])
            (tensor([[1., 2.]]), tensor([True]))
        """
        if self.fall_back:
            warnings.warn(
                "an export holds only the table's own rows, so the ids that fall back to init will "
                "read as zeros from it; serve with Table(dim, init=..., fall_back=True) instead, "
                "or write those rows to the table first",
                stacklevel=2,
            )
        with claims.freezing([self._table_state]):
            return MappedTable.create(path, self.ids(), self, dtype=dtype or self.stored_dtype)

    def stats(self) -> dict[str, int]:
        """Count what the table holds, and what has happened to it.

        Returns:
            The present `rows`, `bytes` and ids `waiting` for admission, and the `steps`, `inserts`,
            `evictions`, `expiries` and `refusals` so far. A refusal is a new id for which a full
            table had no room. With `spill` there are also the `resident` rows, and the `hits` and
            `misses` among the distinct rows of each training lookup since the table was made or
            loaded.
        """
        return self._table_state.stats()

    def extra_repr(self) -> str:
        """Describe the table for `print(model)`."""
        return self._table_state.describe()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == ANCHOR and "_table_state" in vars(self):
            anchors.before_replacing(self, self._table_state, value)
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """As in torch. The helpers of `torch.distributed.checkpoint` ask this before all else."""
        if torch_private.is_first_look_of_helper():
            state_dict_helpers.prepare(self, self._table_state)
        return super().named_children()

    @torch_private.named(torch_private.DETOURS)
    def _detours(self) -> dict[str, str]:
        return state_dict_helpers.Detours(self)

    @torch_private.named(torch_private.CONVERTING)
    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        fn(probe := torch.empty(1, device="cpu"))
        if probe.is_shared():
            self._table_state.sharing = probe
        if self._keep_on_host:
            return self
        if (device := fn(torch.empty(0, device=self.device)).device) != self.device:
            self._table_state.move_to(device)
        return torch_private.convert(super(), fn, recurse)

    @torch_private.named(torch_private.SAVING)
    def _save_entries(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not snapshot.left_out.get():
            entries = state_dicts.entries_of(self._table_state)
            destination.update({prefix + name: tensor for name, tensor in entries.items()})

    @torch_private.named(torch_private.LOADING)
    def _load_entries(self, state: dict[str, Any], prefix: str, *outcome: Any) -> None:
        if snapshot.left_out.get():
            return
        *_, missing_keys, unexpected_keys, _ = outcome
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if not state_dicts.holds_a_table(own):
            missing_keys.append(prefix + state_dicts.HEADER)
            unexpected_keys.extend(prefix + key for key in own if key != ANCHOR)
            return
        try:
            state_dicts.load(self._table_state, own)
        except KeyrowError as error:
            raise type(error)(f"cannot load {prefix.rstrip('.') or 'the table'}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        given = super().__getstate__()
        state = {k: v for k, v in given.items() if k not in ("_table_state", "_call")}
        return state | pickles.state_to_pickle(self._table_state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: state[name] for name in state if name not in pickles.KEYS})
        self._table_state = pickles.unpickled(state, torch_private.parameters_of(self))
        self._call = TableCall(self._table_state)


state_of.register(Table, attrgetter("_table_state"))
register_module_module_registration_hook(guard_averaging)
is_sharded.register(Table, attrgetter("_table_state.distribution.is_sharded"))
fall_back_of.register(Table, attrgetter("_table_state.initial.fall_back_source"))
