"""The parts of a training job under the names that a checkpoint knows them by.

Names leave out what DDP and `torch.compile` add, so a model loads with or without its wrappers.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer

from keyrow.data.loader import Loader
from keyrow.embeddings import Embeddings
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.lookups.feature import UNPOOLED
from keyrow.names import Aliases, inner_name, listed, the_table, walk
from keyrow.optim.base import TableOptimizer, routers_of
from keyrow.optim.combined import parts_of
from keyrow.sharding.rank_group import RankGroup
from keyrow.sharding.static import is_shard
from keyrow.sources.source import Source
from keyrow.tables.state import TableState, named_tables, state_of
from keyrow.torch_private import submodules_of

# These keep no state. Another wrapper, such as a Lookahead, may, and so is an optimizer of its own.
_TRAINERS_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


class TrainingJob:
    # What errors call that which the job is compared with, and what they advise.
    HOLDER, WAY_OUT = "checkpoint", "If the model has changed, use keyrow.warm_start."

    def __init__(self, model: nn.Module, optimizers: Any, loader: Loader | None) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
        self.model, self.loader = model, loader
        given = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
        for optimizer in given:
            if not isinstance(optimizer, Optimizer):
                raise InvalidTypeError(
                    f"optimizers must hold optimizers, not {type(optimizer).__name__}; "
                    "put a scheduler's state_dict() in extra"
                )
        self.optimizers = [_bare(part) for each in given for part in parts_of(_bare(each))]
        if loader is not None and not isinstance(loader, Loader):
            raise InvalidTypeError(f"loader must be a keyrow.Loader, not {type(loader).__name__}")
        self.tables = {self.plain(name): table for name, table in named_tables(model).items()}
        self.peers = RankGroup.holding(self.tables.values()) or RankGroup.of()

    def own_tables(self) -> dict[str, TableState]:
        """Those that this rank has to write. An unsharded table is the same on every rank."""
        is_first = self.peers.rank == 0
        return {n: t for n, t in self.tables.items() if t.distribution.is_sharded or is_first}

    def meet(self, purpose: str) -> None:
        """Refuse ranks that a signal or an exception has brought here from different calls."""
        for router in routers_of([*self.tables.values()]):
            router.meet(purpose)

    def refuse_pending(self, verb: str) -> None:
        for name, table in self.tables.items():
            table.refuse_pending(f"{the_table(name)} cannot be {verb}")

    def refuse_static_shards(self) -> None:
        """Dense state is saved by rank 0 alone, which would lose the other ranks' rows."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        if any(
            map(is_shard, [*self.model.parameters(), *(p for g in groups for p in g["params"])])
        ):
            raise UsageError(
                "the model or an optimizer holds a static shard of embedding_parallel_lookup, "
                "which differs from rank to rank; leave it out and save it on each rank, or use a "
                "keyrow.Table"
            )

    def contents(self) -> dict[str, Any]:
        """What a checkpoint says of the job as a whole."""
        return {
            "tables": {name: table.distribution.size for name, table in self.tables.items()},
            "optimizers": [self.describe(optimizer) for optimizer in self.optimizers],
            "loader": None if self.loader is None else self.loader.state_dict(),
            **self.names(),
        }

    def names(self) -> dict[str, Any]:
        """What a `Matcher` needs to know of the model, besides its tables."""
        return {"aliases": self.aliases.groups, "pooled": self.pooled_features()}

    def check_names(self, what: str, own: Collection[str], saved: Collection[str]) -> None:
        """Refuse names that only one side has."""
        for side, other, names in (
            ("model", self.HOLDER, set(own).difference(saved)),
            (self.HOLDER, "model", set(saved).difference(own)),
        ):
            if names:
                raise InvalidValueError(
                    f"the {side} has {what} that the {other} lacks: {listed(sorted(names))}. "
                    + self.WAY_OUT
                )

    def pooled_features(self) -> dict[str, list[str]]:
        """For each `Embeddings`, the features in the order of `concat()`."""
        return {
            self.plain(path): [name for name, f in part.features.items() if f.pool not in UNPOOLED]
            for path, part in self.model.named_modules()
            if isinstance(part, Embeddings)
        }

    def describe(self, optimizer: Optimizer) -> dict[str, Any]:
        """What tells an optimizer from the others: its class, and what it trains."""
        names = self.parameter_names
        groups = [
            [names.get(id(p), f"a tensor of shape {tuple(p.shape)}") for p in group["params"]]
            for group in optimizer.param_groups
        ]
        for_tables = isinstance(optimizer, TableOptimizer)
        return {"class": type(optimizer).__name__, "for_tables": for_tables, "trains": groups}

    def holds_read_only_source(self, name: str) -> bool:
        part = self.parts[name] if name in self.parts else self.part_at(name)
        return isinstance(part, Source) and not state_of(part)

    def part_at(self, name: str) -> Any:
        """What the model has under a plain name, or None."""
        part: Any = self.model
        for step in name.split("."):
            while inner := inner_name(part):
                part = getattr(part, inner)
            part = getattr(part, step, None) if step else part
        return part

    @cached_property
    def parts(self) -> dict[str, Any]:
        """The modules, sources, parameters and buffers, under every alias."""
        return dict(walk(self.model))

    @cached_property
    def aliases(self) -> Aliases:
        groups: dict[int, list[str]] = {}
        for name, part in self.parts.items():
            groups.setdefault(id(part), []).append(name)
        return Aliases(groups.values())

    @cached_property
    def parameter_names(self) -> dict[int, str]:
        return {id(p): self.plain(name) for name, p in self.model.named_parameters()}

    def plain(self, name: str) -> str:
        """A name in the model, without the wrappers."""
        module: Any = self.model
        kept = []
        for step in name.split("."):
            if step != inner_name(module):
                kept.append(step)
            children = {} if module is None else submodules_of(module)
            # Those of a TorchScript module have no `get`.
            module = children[step] if step in children else None  # noqa: SIM401
        return ".".join(kept)


def _bare(optimizer: Any) -> Optimizer:
    while any(kind.__name__ in _TRAINERS_WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer
