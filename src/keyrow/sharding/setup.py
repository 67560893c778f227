"""Turn the tables of a model into shards."""

import itertools
import weakref
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from keyrow import signals, torch_private
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.names import the_table
from keyrow.sharding.all_to_all import AllToAll
from keyrow.sharding.cargo import Cargo
from keyrow.sharding.placement import TO_PLACE_ANEW, Owners, Placement, check_placement, owners_for
from keyrow.sharding.rank_group import RankGroup
from keyrow.sharding.requester import deal
from keyrow.sharding.router import Router
from keyrow.sharding.sent_ahead import SentAhead
from keyrow.storage.precision import name_of
from keyrow.storage.storage import Storage
from keyrow.tables import claims
from keyrow.tables.distribution import Distribution, describe_place
from keyrow.tables.state import TableState, named_tables, tables_in

Model = TypeVar("Model", bound=nn.Module)

_MOVED_BYTES = 64 << 20
_WIRE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Team:
    """What keyrow keeps for a group of ranks, on a process group of its own."""

    def __init__(self, given: RankGroup) -> None:
        on_gpus = "nccl" in dist.get_backend_config(given.group)
        timeout = torch_private.timeout_of(given.group, "cuda" if on_gpus else "cpu")
        own = dist.new_group(
            dist.get_process_group_ranks(given.group),
            timeout=timeout,
            # Ids always travel between hosts, where the index is.
            backend="cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            use_local_synchronization=given.size < dist.get_world_size(),
        )
        self.peers = RankGroup(own)
        self.table_numbers, self.static_lookups = itertools.count(), itertools.count()
        self.channel = AllToAll(self.peers, timeout.total_seconds())
        self.routers = {dtype: Router(self.channel, dtype) for dtype in _WIRE_DTYPES.values()}


_teams: "weakref.WeakKeyDictionary[Any, Team]" = weakref.WeakKeyDictionary()


def shard(
    model: Model,
    group: "dist.ProcessGroup | None" = None,
    *,
    placement: Placement = "by_id",
    wire_dtype: torch.dtype | str | None = None,
) -> Model:
    """Spread every `Table` inside `model` over the ranks of `group`, in place, and give `model`.

    Every rank calls this, after building the model and before wrapping it in DDP. Tables adopt
    rank 0's seeds, and rows that they hold already move to their owners; where several ranks hold
    an id, the lowest one's row is kept. Such rows count as new for eviction and expiry, so load a
    checkpoint afterwards. With one process, no table changes. A table that is already sharded
    stays as it is.

    Args:
        model: Any module, a `Table` itself too. Its dense parameters stay as they are.
        group: The process group whose ranks share the tables; by default, all ranks.
        placement: Which rank owns an id. "by_id" spreads each table over all ranks. "by_table"
            deals whole tables to the ranks, so that each has about the same sum of width times
            features; a table goes with the one that is its `init`. A mapping gives "by_id" or a
            rank of `group` for the name of a table, or of a module around it. The tables that it
            leaves out are spread by id. `capacity` is for each rank under any placement.
        wire_dtype: With `torch.bfloat16`, rows and their gradients are rounded to it on their way,
            which halves their bytes. Tables keep their own precision, and lookups still give
            float32 of the same shapes. None is `torch.float32`.

    Returns:
        `model` itself.

    Raises:
        InvalidValueError: If the ranks differ in their tables or arguments, `placement` names a
            table or a rank that is not there, or the rows do not fit their owner's `capacity`.
        UsageError: If a table has gradients pending, or is already sharded in another way.

    Example:
        In one process, as here, the arguments are only checked.

        >>> import keyrow as kr
        >>> model = torch.nn.ModuleDict({"users": kr.Table(8), "ads": kr.Table(8)})
        >>> model = kr.shard(model, placement={"users": 1}, wire_dtype=torch.bfloat16)
        >>> model["users"](torch.tensor([7, 8, 9])).shape
        torch.Size([3, 8])
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    given = RankGroup.of(group)
    _hide_from_ddp(model)
    tables, owners = named_tables(model), Owners()

    def plan() -> dict[str, dict[str, Any]]:
        check_options(placement, wire_dtype)
        owners.update(owners_for(model, placement, given.size))
        return {} if given.size == 1 else _describe(tables, team_for(given), owners, wire_dtype)

    if given.size == 1:
        plan()
        return model
    with signals.deferred():
        team = team_for(given)
        peers = team.peers
        _refuse_differences(peers.agree(plan))
        router = team.routers[_wire_dtype_of(wire_dtype)]
        fresh = [table for table in tables.values() if not table.distribution.is_sharded]
        states = peers.gather([(table.seed, len(table.storage)) for table in fresh])
        for table, *by_rank in zip(fresh, *states, strict=True):
            number = next(team.table_numbers)
            place = Distribution(
                router, peers.rank, peers.size, number, owners.get(table), sent_ahead=SentAhead()
            )
            with claims.changing([table]):
                most_rows = max(rows for _, rows in by_rank)
                storage = _moved(table, place, team, most_rows) if most_rows else table.storage
                table.replace(storage, table.admission, by_rank[0][0])
                table.distribute(place)
                _dismiss_others(table)
    return model


def check_options(placement: Any = "by_id", wire_dtype: Any = None) -> None:
    """Refuse the arguments of `shard` that are wrong for any model."""
    check_placement(placement)
    _wire_dtype_of(wire_dtype)


def team_for(peers: RankGroup) -> Team:
    """Collective, the first time."""
    if peers.group not in _teams:
        _teams[peers.group] = Team(peers)
    return _teams[peers.group]


def _wire_dtype_of(given: Any) -> torch.dtype:
    if (name := "float32" if given is None else name_of(given)) not in _WIRE_DTYPES:
        reason = ", in which small gradients would become zero" * (name == "float16")
        raise InvalidValueError(
            f"wire_dtype must be None, torch.float32 or torch.bfloat16, not {given!r}{reason}"
        )
    return _WIRE_DTYPES[name]


def _describe(
    tables: dict[str, TableState], team: Team, owners: Owners, wire_dtype: Any
) -> dict[str, dict[str, Any]]:
    """What must be the same on all ranks."""
    described = {}
    for name, table in tables.items():
        table.refuse_pending(f"{the_table(name)} cannot be sharded")
        owner, wire, settings = owners.get(table), _wire_dtype_of(wire_dtype), table.settings()
        if router := table.distribution.router:
            if router.peers is not team.peers:
                raise UsageError(f"{the_table(name)} is already sharded over another group")
            place = table.distribution.owner
            if owners.get(table, place) != place or (wire_dtype and wire != router.wire_dtype):
                raise UsageError(
                    f"{the_table(name)} is already sharded {describe_place(place)}, with "
                    f"wire_dtype={router.wire_dtype}. {TO_PLACE_ANEW}"
                )
            del settings["optimizer state"]  # a shard gets it with its first gradient
        described[name] = settings | {"placement": describe_place(owner), "wire_dtype": wire}
    return described


def _refuse_differences(descriptions: list[dict[str, dict[str, Any]]]) -> None:
    first = descriptions[0]
    for rank, other in enumerate(descriptions):
        if list(other) != list(first):
            raise InvalidValueError(
                f"the ranks have different tables: {list(first)} on rank 0, but {list(other)} on "
                f"rank {rank}"
            )
        for name, settings in first.items():
            for setting, value in settings.items():
                if other[name].get(setting, value) != value:
                    raise InvalidValueError(
                        f"{the_table(name)} has {setting}={value!r} on rank 0, but "
                        f"{setting}={other[name][setting]!r} on rank {rank}"
                    )


def _moved(table: TableState, place: Distribution, team: Team, most_rows: int) -> Storage:
    """Fill new storage from one rank after another, in pieces. An id's first row stays."""
    peers, old = team.peers, table.storage
    new = table.new_storage(old.row_widths())
    columns = {name: new.columns[name] for name in old.row_widths()}
    new.steps, slots = old.steps, old.index.used_slots()
    words = np.array([2, *(column.width for column in columns.values())])[:, None]
    step = max(_MOVED_BYTES // (4 * int(words.sum())), 1)
    for sender, start in itertools.product(range(peers.size), range(0, most_rows, step)):
        piece = slots[start : start + step if sender == peers.rank else 0]
        [dealt], sizes = deal([(place.owner, old.index.ids_at(piece), None)], peers.size)
        piece = old.index.find(dealt.ids)
        parts = [dealt.ids, *(old.columns[name].gather(piece).float().cpu() for name in columns)]
        counts = np.concatenate(team.channel.announce(sender, sizes.T).words)
        cargo = Cargo(dict(enumerate(parts)), words * sizes)
        arrived, starts = team.channel.exchange(cargo, words * counts, torch.device("cpu"))
        ids, *values = (
            arrived[at:][: width * counts[sender]].view(-1, width)
            for at, width in zip(starts, words[:, 0].tolist(), strict=True)
        )
        flat = ids.numpy().view(np.int64).ravel()
        unseen = new.index.find(flat) < 0
        places = np.full(len(flat), -1, np.int32)
        places[unseen] = new.write(flat[unseen], values[0][torch.from_numpy(unseen)])
        for column, rows in zip(columns.values(), values, strict=True):
            column.scatter(places, rows)
    if any(peers.gather(new.evictions)):
        raise InvalidValueError(f"the ranks hold more rows than fit {table!r}; raise capacity")
    return new


def _dismiss_others(table: TableState) -> None:
    """Only its owner counts an id that waits, or a checkpoint would hold the id on each rank."""
    if table.admission:
        ids = table.admission.room.index.ids()
        has_row = table.storage.index.find(ids) >= 0
        table.admission.room.remove(ids[has_row | ~table.distribution.owns(ids)])


def _hide_from_ddp(model: nn.Module) -> None:
    """DDP would wait for the anchor of a table that a step does not use.

    It refuses a module without any parameter, though, so one that has only tables keeps them.
    """
    for module in model.modules():
        anchors = {id(table.anchor) for table in tables_in([module])}
        named = list(module.named_parameters(remove_duplicate=False))
        if anchors and any(p.requires_grad and id(p) not in anchors for _, p in named):
            hidden = [name for name, parameter in named if id(parameter) in anchors]
            torch_private.hide_from_ddp(module, hidden)
