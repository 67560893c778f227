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
from keyrow.pooling.owners import deal_all
from keyrow.sharding.rank_group import RankGroup
from keyrow.sharding.router import Router
from keyrow.storage.storage import Storage
from keyrow.tables import claims
from keyrow.tables.distribution import Distribution
from keyrow.tables.state import TableState, named_tables, tables_in

Model = TypeVar("Model", bound=nn.Module)

_MOVED_BYTES = 64 << 20
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"

_routers: "weakref.WeakKeyDictionary[Any, tuple[Router, itertools.count[int]]]" = (
    weakref.WeakKeyDictionary()
)


def shard(model: Model, group: "dist.ProcessGroup | None" = None) -> Model:
    """Spread every `Table` inside `model` over the ranks of `group`, in place, and give `model`.

    Every rank calls this, after building the model and before wrapping it in DDP. Tables adopt
    rank 0's seeds, and rows that they hold already move to their owners; where several ranks hold
    an id, the lowest one's row is kept. With one process, no table changes.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    given = RankGroup.of(group)
    _hide_from_ddp(model)
    if given.size == 1:
        return model
    tables = named_tables(model)
    with signals.deferred():
        router, numbers = router_for(given)
        _refuse_differences(router.peers.agree(lambda: _describe(tables, router)))
        peers = router.peers
        fresh = [table for table in tables.values() if not table.distribution.is_sharded]
        states = peers.gather([(table.seed, len(table.storage)) for table in fresh])
        for table, *by_rank in zip(fresh, *states, strict=True):
            with claims.changing([table]):
                most_rows = max(rows for _, rows in by_rank)
                storage = _moved_to_owners(table, router, most_rows) if most_rows else table.storage
                table.replace(storage, table.admission, by_rank[0][0])
                table.distribute(Distribution(router, peers.rank, peers.size, next(numbers)))
    return model


def router_for(peers: RankGroup) -> tuple[Router, "itertools.count[int]"]:
    """The router of a user's group, on a group of its own, and the next numbers for its tables."""
    if peers.group not in _routers:
        on_gpus = "nccl" in dist.get_backend_config(peers.group)
        timeout = torch_private.timeout_of(peers.group, "cuda" if on_gpus else "cpu")
        own = dist.new_group(
            dist.get_process_group_ranks(peers.group),
            timeout=timeout,
            # Ids always travel between hosts, where the index is.
            backend="cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            use_local_synchronization=peers.size < dist.get_world_size(),
        )
        _routers[peers.group] = Router(RankGroup(own), timeout.total_seconds()), itertools.count()
    return _routers[peers.group]


def _describe(tables: dict[str, TableState], router: Router) -> dict[str, dict[str, Any]]:
    for name, table in tables.items():
        if table.distribution.router not in (None, router):
            raise UsageError(f"the table {name!r} is already sharded over another group")
        table.refuse_pending(f"the table {name!r} cannot be sharded")
    return {name: table.settings() for name, table in tables.items()}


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
                if other[name][setting] != value:
                    raise InvalidValueError(
                        f"the table {name!r} has {setting}={value!r} on rank 0, but "
                        f"{setting}={other[name][setting]!r} on rank {rank}"
                    )


def _moved_to_owners(table: TableState, router: Router, most_rows: int) -> Storage:
    """Fill new storage from one rank after another, in pieces. An id's first row stays."""
    peers, old = router.peers, table.storage
    new = table.new_storage(old.row_widths())
    columns = {name: new.columns[name] for name in old.row_widths()}
    new.steps, slots = old.steps, old.index.used_slots()
    words = np.array([2, *(column.width for column in columns.values())])[:, None]
    step = max(_MOVED_BYTES // (4 * int(words.sum())), 1)
    for sender, start in itertools.product(range(peers.size), range(0, most_rows, step)):
        piece = slots[start : start + step if sender == peers.rank else 0]
        [dealt], sizes = deal_all([(old.index.ids_at(piece), None)], peers.size)
        piece = old.index.find(dealt.ids)
        parts = [dealt.ids, *(old.columns[name].gather(piece).float().cpu() for name in columns)]
        counts = np.concatenate(router.channel.announce(sender, sizes.T))
        arrived, starts = router.channel.exchange(
            dict(enumerate(parts)), words * sizes, words * counts, torch.device("cpu")
        )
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


def _hide_from_ddp(model: nn.Module) -> None:
    """DDP would wait for the anchor of a table that a step does not use.

    It refuses a module without any parameter, though, so one that has only tables keeps them.
    """
    for module in model.modules():
        anchors = {id(table.anchor) for table in tables_in([module])}
        named = list(module.named_parameters(remove_duplicate=False))
        if anchors and any(p.requires_grad and id(p) not in anchors for _, p in named):
            hidden = [name for name, parameter in named if id(parameter) in anchors]
            setattr(module, _DDP_IGNORES, [*getattr(module, _DDP_IGNORES, ()), *hidden])
