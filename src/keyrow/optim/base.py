"""What all table optimizers share: owning tables, and one fused update in `step`."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from keyrow import signals
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.optim.pending import gradients_of, modules_of, routers_of
from keyrow.pooling import engine_for
from keyrow.pooling.jobs import Update
from keyrow.storage.columns import AnyColumn, column_on
from keyrow.storage.rollback import all_or_nothing
from keyrow.storage.storage import Storage, end_step_all, expire_all
from keyrow.tables import claims
from keyrow.tables.table import Table, tables_in

Modules = nn.Module | Iterable[nn.Module] | Iterable[dict[str, Any]]
Group = dict[str, Any]
Columns = dict[str, AnyColumn]
# The names of a rule's three full-width columns and of its scalar one; None where unused.
StateNames = tuple[str | None, str | None, str | None, str | None]


class TableOptimizer(torch.optim.Optimizer):
    """Trains every `Table` inside some modules. The state of a row lives in its table."""

    _RULE: ClassVar[str]
    # This makes GradScaler hand over its scale, which is the moment to refuse it.
    _step_supports_amp_scaling = True

    def __init__(self, module: Modules, defaults: Group) -> None:
        self._check(defaults)
        self._tables: list[list[Table]] = []
        several = isinstance(module, Iterable) and not isinstance(module, nn.Module | dict)
        given: list[Any] = list(module) if several else [module]  # type: ignore[arg-type]
        grouped = given and all(isinstance(group, dict) for group in given)
        self._constructed = False
        super().__init__(given if grouped else [{"params": given}], defaults)
        self._constructed = True
        self._claim_tables()

    def add_param_group(self, param_group: Group) -> None:
        """Add `{"params": module or modules, ...}`, with settings of its own."""
        if "params" not in param_group:
            raise InvalidValueError('a parameter group needs its modules under the key "params"')
        tables = tables_in(modules_of(param_group["params"]))
        if not tables:
            raise InvalidValueError(
                "there is no keyrow.Table in the module; torch.optim trains dense parameters"
            )
        if any(table in group for group in self._tables for table in tables):
            raise InvalidValueError("a table is in more than one parameter group")
        if foreign := sorted((param_group.keys() - self.defaults.keys()) & _SETTINGS):
            raise InvalidTypeError(f"{type(self).__name__} has no setting {foreign[0]!r}")
        group = {**self.defaults, **param_group, "params": [table._anchor for table in tables]}
        self._check(group)
        self.param_groups.append(group)
        self._tables.append(tables)
        if self._constructed:
            self._claim_tables()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Sum each id's recorded gradients, update its row once, and release the records."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        tables = [table for group in self._tables for table in group]
        trained = [table for table in tables if table._is_trainable()]
        routers = routers_of(tables)
        with signals.deferred() if routers else nullcontext():
            for router, sharded in routers.items():
                router.deliver_gradients(sharded)
            with claims.changing(tables):
                self._apply_gradients(trained)
                for table in tables:
                    table._pending.clear()
                end_step_all([table._storage for table in trained])
        _warn_of_replicas(trained)
        return loss

    def _patch_step_function(self) -> None:
        """Torch wraps `step` for hooks and the profiler, which is a twentieth of a small step."""
        plain = type(self).step
        if getattr(plain, "hooked", False):
            return
        observed = self.profile_hook_step(plain)

        @functools.wraps(plain)
        def step(optimizer: TableOptimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                optimizer._optimizer_step_pre_hooks
                or optimizer._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or profiler._is_profiler_enabled
            )
            return (observed if is_observed else plain)(optimizer, *args, **kwargs)

        step.hooked = True  # type: ignore[attr-defined]
        type(self).step = step  # type: ignore[method-assign, assignment]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Release the recorded gradients. There are no dense ones to zero instead."""
        tables = [table for group in self._tables for table in group]
        for router, sharded in routers_of(tables).items():
            router.drop_gradients(sharded)
        for table in tables:
            table._pending.clear()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad_scale":
            raise UsageError(
                "GradScaler cannot unscale the gradients of keyrow tables; "
                "use torch.autocast with bfloat16, which needs no scaler"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": self._tables, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_tables()

    def _check(self, group: Group) -> None:
        """Refuse settings that are out of range."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> StateNames:
        raise NotImplementedError

    def _settings(self, group: Group, steps: int) -> tuple[float, ...]:
        """The numbers that the rule takes, for a table that has made `steps` steps."""
        raise NotImplementedError

    def _claim_tables(self) -> None:
        for group in self._tables:
            for table in group:
                table._optimizers.add(self)

    def _apply_gradients(self, trained: Sequence[Table]) -> None:
        """Rows change last, in one launch on the CPU, since that cannot be taken back."""
        updates, new_columns = self._updates()
        ageing = [table._storage for table in trained if table._storage.expiry]
        with all_or_nothing([(storage, 0) for storage in ageing]):
            if ageing:
                expire_all(ageing)
            for device, own in updates.items():
                engine_for(device).apply(self._RULE, own)
        for storage, columns in new_columns.items():
            if storage.changes and storage.columns.keys() - columns.keys():
                storage.changes.saves.clear()  # an increment cannot say that a column was dropped
            storage.columns = columns

    def _updates(self) -> tuple[dict[torch.device, list[Update]], dict[Storage, Columns]]:
        """What to run on each device, and the columns that some storages will then have."""
        updates: dict[torch.device, list[Update]] = {}
        new_columns = {}
        for group, tables in zip(self.param_groups, self._tables, strict=True):
            names, sign = self._state_names(group), -1.0 if group["maximize"] else 1.0
            wanted = {"rows", *filter(None, names)}
            settings: dict[int, tuple[float, ...]] = {}
            for table in tables:
                if not table._pending:
                    continue
                if table._sharing is not None:
                    table._refuse_change_if_shared()
                storage = table._storage
                if storage.steps not in settings:
                    settings[storage.steps] = self._settings(group, storage.steps)
                columns, gradients = storage.columns, gradients_of(table)
                if columns.keys() != wanted:
                    columns = new_columns[storage] = _with_state(storage, names)
                rows, state = columns["rows"], [*map(columns.get, names)]  # type: ignore[arg-type]
                update = Update(
                    gradients, rows, storage.index.extent, state, settings[storage.steps], sign
                )
                storage.revision = object()
                if storage.changes:
                    update.stamps, update.stamp = storage.changes.stamps, storage.changes.period
                updates.setdefault(rows.device, []).append(update)
        return updates, new_columns


_SETTINGS = {
    *("momentum", "dampening", "nesterov", "lr_decay", "initial_accumulator_value"),
    *("betas", "eps", "amsgrad"),
}


def _with_state(storage: Storage, names: StateNames) -> Columns:
    """A rule's columns appear with its first step, and replace those of another rule."""
    rows = storage.columns["rows"]
    columns = {name: c for name, c in storage.columns.items() if name in ("rows", *names)}
    for name, width in zip(names, (rows.width, rows.width, rows.width, 1), strict=True):
        if name is not None and name not in columns:
            columns[name] = column_on(rows.device, width)
            columns[name].reserve(storage.index.extent)
    return columns


def _warn_of_replicas(tables: Sequence[Table]) -> None:
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if several and not all(table._shard for table in tables):
        warnings.warn(
            "a keyrow table is trained on several ranks without being sharded, so each rank "
            "learns rows of its own; call keyrow.shard(model) before wrapping it in DDP",
            stacklevel=2,
        )
