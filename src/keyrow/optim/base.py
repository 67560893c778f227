"""What all table optimizers share: owning tables, and one fused update in `step`."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from operator import methodcaller
from types import MappingProxyType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from keyrow import signals, torch_private
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.kernels.cpu import threads
from keyrow.lookups import gradients
from keyrow.optim.lightning_guard import Anchors
from keyrow.tables.state import TableState, any_on_disk, named_tables, tables_in
from keyrow.tables.state_dict_helpers import RefusedToHelpers

Modules = nn.Module | Iterable[nn.Module] | Iterable[dict[str, Any]]
Group = dict[str, Any]
# The names of a rule's three full-width columns and of its scalar one; None where unused.
StateNames = tuple[str | None, str | None, str | None, str | None]


class KeyrowOptimizer(torch.optim.Optimizer):
    """Refuses the ways in which trainers treat gradients that would miss those of tables."""

    # This makes GradScaler hand over its scale, which is the moment to refuse it.
    _takes_scale = torch_private.named(torch_private.TAKES_SCALE)(True)

    def __init__(self, groups: list[Group], defaults: Group) -> None:
        plain = type(self).step
        super().__init__(groups, defaults)
        self._bypass_wrapper(plain)

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = type(self).step
        super().__setstate__(state)
        self._bypass_wrapper(plain)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad_scale":
            raise UsageError(
                "GradScaler cannot unscale the gradients of keyrow tables; "
                "use torch.autocast with bfloat16, which needs no scaler"
            )
        super().__setattr__(name, value)

    def _bypass_wrapper(self, plain: Callable[..., Any]) -> None:
        """Torch wraps `step` for hooks and the profiler, which is a twentieth of a small step."""
        if (observed := type(self).step) is plain:
            return

        @functools.wraps(observed)  # with its attributes, by which torch knows not to wrap again
        def step(optimizer: KeyrowOptimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = torch_private.is_step_observed(optimizer)
            return (observed if is_observed else plain)(optimizer, *args, **kwargs)

        type(self).step = step  # type: ignore[method-assign, assignment]

    def _run(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()


class TableOptimizer(KeyrowOptimizer):
    """Trains every `Table` inside some modules. The state of a row lives in its table."""

    _RULE: ClassVar[str]
    _warned_of: frozenset[TableState] = frozenset()
    # For messages. A copy of the optimizer does without them.
    _paths: Mapping[TableState, str] = MappingProxyType({})
    state = RefusedToHelpers()

    def __init__(self, module: Modules, defaults: Group) -> None:
        self._check(defaults)
        self._tables: list[list[nn.Module]] = []
        several = isinstance(module, Iterable) and not isinstance(module, nn.Module | dict)
        given: list[Any] = list(module) if several else [module]  # type: ignore[arg-type]
        grouped = given and all(isinstance(group, dict) for group in given)
        self._constructed = False
        super().__init__(given if grouped else [{"params": given}], defaults)
        self._constructed = True
        self._claim_tables()

    def add_param_group(self, param_group: Group) -> None:
        """Train more tables, with settings of their own.

        Args:
            param_group: A module or a list of modules under "params", and any settings that differ
                from the optimizer's, as in `{"params": module, "lr": 0.1}`.
        """
        if "params" not in param_group:
            raise InvalidValueError('a parameter group needs its modules under the key "params"')
        tables = tables_in(modules := modules_of(param_group["params"]))
        if not tables:
            raise InvalidValueError(
                "there is no keyrow.Table in the module; torch.optim trains dense parameters"
            )
        if any(table in group for group in self._tables for table in tables.values()):
            raise InvalidValueError("a table is in more than one parameter group")
        if foreign := sorted((param_group.keys() - self.defaults.keys()) & _SETTINGS):
            raise InvalidTypeError(f"{type(self).__name__} has no setting {foreign[0]!r}")
        group = {**self.defaults, **param_group, "params": [table.anchor for table in tables]}
        self._check(group)
        self.param_groups.append(group)
        self._tables.append(list(tables.values()))
        self._paths = {**self._paths, **{t: n for m in modules for n, t in named_tables(m).items()}}
        if self._constructed:
            self._claim_tables()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Sum each id's recorded gradients, update its row once, and release the records.

        If a table is sharded, all ranks must call this.

        Args:
            closure: A function that computes the loss and calls backward. It runs first.

        Returns:
            What `closure` gave, or None.
        """
        loss = self._run(closure)
        rules = [
            gradients.Rule(
                tables,
                self._state_names(group),
                functools.partial(self._settings, group),
                -1.0 if group["maximize"] else 1.0,
            )
            for group, tables in zip(self.param_groups, self._grouped_states, strict=True)
        ]
        routers = routers_of(self._states)
        with threads.training(), signals.deferred() if routers else nullcontext():
            for router, sharded in routers.items():
                router.deliver_gradients(sharded)
            gradients.step(self._RULE, rules, [r for r in routers if any_on_disk(routers[r])])
        _warn_of_replicas(self._states)
        self._warn_of_eval_mode()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Release the recorded gradients without a step. `model.zero_grad()` does not do that.

        Args:
            set_to_none: It has no effect, since a table has no dense gradient to fill with zeros.
        """
        drop_gradients(self._states)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": self._tables, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_tables()

    def _warn_of_eval_mode(self) -> None:
        idle = [table for table in self._states if table.has_learnt is False]
        for table in self._states:
            table.has_learnt = None
        if idle and (fresh := [table for table in idle if table not in self._warned_of]):
            self._warned_of = self._warned_of.union(fresh)
            names = ", ".join(self._paths.get(table) or repr(table) for table in fresh)
            warnings.warn(
                f"this step did not train {names}, since every lookup was "
                "in eval mode. To train the rows of a model in eval mode, call table.train(); "
                "else look up under torch.no_grad(), or freeze with table.requires_grad_(False).",
                stacklevel=4,
            )

    def _check(self, group: Group) -> None:
        """Refuse settings that are out of range."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> StateNames:
        raise NotImplementedError

    def _settings(self, group: Group, steps: int) -> tuple[float, ...]:
        """The numbers that the rule takes, for a table that has made `steps` steps."""
        raise NotImplementedError

    def _columns(self) -> dict[TableState, set[str]]:
        groups = zip(self.param_groups, self._grouped_states, strict=True)
        return {t: set(filter(None, self._state_names(g))) for g, own in groups for t in own}

    def _claim_tables(self) -> None:
        self._grouped_states = [list(tables_in(group)) for group in self._tables]
        self._states = [table for group in self._grouped_states for table in group]
        for table in self._states:
            table.train_with(self)
        for group in self.param_groups:
            group["params"] = Anchors(group["params"])


# The names of the columns of state that an optimizer keeps in each of its tables.
columns_of = methodcaller("_columns")

_SETTINGS = {
    *("momentum", "dampening", "nesterov", "lr_decay", "initial_accumulator_value"),
    *("betas", "eps", "amsgrad"),
}


def modules_of(given: Any) -> list[nn.Module]:
    """A module, or an iterable of them, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, nn.Module)
    modules = list(given) if several else [given]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise InvalidTypeError(
                f"keyrow.optim takes modules, not {type(module).__name__}: "
                "pass the model itself, rather than model.parameters()"
            )
    return modules


def routers_of(tables: Sequence[TableState]) -> dict[Any, list[TableState]]:
    """The sharded tables, by the router that carries their traffic."""
    routers = {table.distribution.router: None for table in tables if table.distribution.router}
    return {own: [t for t in tables if t.distribution.router is own] for own in routers}


def drop_gradients(tables: Sequence[TableState]) -> None:
    for table in tables:
        table.pending, table.backwards_since_step = (), 0
        if table.distribution.gradients:
            table.distribution.gradients.clear()


def _warn_of_replicas(tables: Sequence[TableState]) -> None:
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if several and any(t.anchor.requires_grad for t in tables if not t.distribution.router):
        warnings.warn(
            "a keyrow table is trained on several ranks without being sharded, so each rank "
            "learns rows of its own; call keyrow.shard(model) before wrapping it in DDP",
            stacklevel=2,
        )
