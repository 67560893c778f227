"""Turn the tables of a model into shards."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from keyrow import signals
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.pooling.owners import deal_all, owners_of
from keyrow.sharding.rank_group import RankGroup
from keyrow.sharding.router import Router
from keyrow.storage.columns import column_on
from keyrow.storage.storage import Storage
from keyrow.tables import claims
from keyrow.tables.table import Table

_MOVED_BYTES = 64 << 20
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"

_routers: "weakref.WeakKeyDictionary[Any, tuple[Router, itertools.count[int]]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Shard:
    """A table's place among the ranks. `number` names it alike on all of them."""

    router: Router
    number: int

    @property
    def peers(self) -> RankGroup:
        return self.router.peers

    def owns(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(
            owners_of(ids.contiguous().numpy(), self.peers.size) == self.peers.rank
        )


def shard(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> nn.Module:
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
    tables = {name: part for name, part in model.named_modules() if isinstance(part, Table)}
    with signals.deferred():
        router, numbers = router_for(given)
        _refuse_differences(router.peers.agree(lambda: _describe(tables, router)))
        fresh = [table for table in tables.values() if not table._shard]
        states = router.peers.gather([(table._seed, len(table)) for table in fresh])
        for table, *by_rank in zip(fresh, *states, strict=True):
            with claims.changing([table]):
                if most_rows := max(rows for _, rows in by_rank):
                    table._storage = _moved_to_owners(table, router, most_rows)
                table._seed, table._shard = by_rank[0][0], Shard(router, next(numbers))
    return model


def router_for(peers: RankGroup) -> tuple[Router, "itertools.count[int]"]:
    """The router of a user's group, on a group of its own, and the next numbers for its tables."""
    if peers.group not in _routers:
        on_gpus = "nccl" in dist.get_backend_config(peers.group)
        timeout = peers.group._get_backend(
            torch.device("cuda" if on_gpus else "cpu")
        ).options._timeout
        own = dist.new_group(
            dist.get_process_group_ranks(peers.group),
            timeout=timeout,
            # Ids always travel between hosts, where the index is.
            backend="cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            use_local_synchronization=peers.size < dist.get_world_size(),
        )
        _routers[peers.group] = Router(RankGroup(own), timeout.total_seconds()), itertools.count()
    return _routers[peers.group]


def _describe(tables: dict[str, Table], router: Router) -> dict[str, dict[str, Any]]:
    for name, table in tables.items():
        if table._shard and table._shard.router is not router:
            raise UsageError(f"the table {name!r} is already sharded over another group")
        if table._has_pending():
            raise UsageError(f"the table {name!r} has gradients pending; call step() first")
    return {
        name: {
            "dim": table.dim,
            **table._limits,
            "admit_after": table._admission.occurrences if table._admission else 1,
            "init": (table._initial.scale, table._initial.kind),
            "fall_back": table.fall_back,
            "device": table.device.type,
            "requires_grad": table._is_trainable(),
            "optimizer state": list(table._storage.columns)[1:],
            "sharded": bool(table._shard),
        }
        for name, table in tables.items()
    }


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


def _moved_to_owners(table: Table, router: Router, most_rows: int) -> Storage:
    """Fill new storage from one rank after another, in pieces. An id's first row stays."""
    peers, old = router.peers, table._storage
    columns = {name: column_on(table.device, c.width) for name, c in old.columns.items()}
    new = Storage(columns, **table._limits)
    new.steps, slots = old.steps, old.index.used_slots()
    words = np.array([2, *(column.width for column in columns.values())])[:, None]
    step = max(_MOVED_BYTES // (4 * int(words.sum())), 1)
    for sender, start in itertools.product(range(peers.size), range(0, most_rows, step)):
        piece = slots[start : start + step if sender == peers.rank else 0]
        [dealt], sizes = deal_all([(old.index.ids_at(piece), None)], peers.size)
        piece = old.index.find(dealt.ids)
        parts = [dealt.ids, *(column.gather(piece).cpu() for column in old.columns.values())]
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
        anchors = {id(t._anchor) for t in module.modules() if isinstance(t, Table)}
        named = list(module.named_parameters(remove_duplicate=False))
        if anchors and any(p.requires_grad and id(p) not in anchors for _, p in named):
            hidden = [name for name, parameter in named if id(parameter) in anchors]
            setattr(module, _DDP_IGNORES, [*getattr(module, _DDP_IGNORES, ()), *hidden])
