"""Several optimizers as one, for trainers that take only one."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from functools import reduce
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from keyrow import torch_private
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.optim.base import Group, KeyrowOptimizer
from keyrow.tables.state_dict_helpers import refuse_optimizer

StateDict = dict[str, Any]

# The key under which a `state_dict` keeps whatever else the parts put in theirs.
_OTHER = "other_state"


class Combined(KeyrowOptimizer):
    """One optimizer that steps several in their order, for a trainer that takes only one.

    Its `param_groups` and `state` are the parts' own, so a scheduler on it reaches all of them.
    Checkpoints treat `Combined(a, b)` as `[a, b]`.

    Args:
        *optimizers: Optimizers from `keyrow.optim` and `torch.optim`. No two may train the same
            table or parameter, and none may need a closure, as `LBFGS` does.

    Example:
        >>> import torch, keyrow as kr
        >>> model = torch.nn.Sequential(kr.Table(4), torch.nn.Linear(4, 1))
        >>> rows, dense = kr.optim.Adagrad(model, lr=0.05), torch.optim.Adam(model.parameters())
        >>> both = kr.optim.Combined(rows, dense)
        >>> model(torch.tensor([7, 8])).sum().backward()
        >>> both.step()
        >>> both.zero_grad()
        >>> both.load_state_dict(both.state_dict())
        >>> [group["lr"] for group in both.param_groups]
        [0.05, 0.001]
    """

    _parts: tuple[Optimizer, ...]

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers:
            raise InvalidValueError("Combined needs at least one optimizer")
        parts = tuple(part for each in map(_checked, optimizers) for part in parts_of(each))
        _refuse_overlap(parts)
        # Schedulers take a default for a setting that every group has.
        defaults = {
            name: value
            for name, value in parts[0].defaults.items()
            if all(name in part.defaults for part in parts)
        }
        # Torch's constructor would make groups and state of its own.
        self.__setstate__({"_parts": parts, "defaults": defaults})

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The parts. A `Combined` among them is replaced by its own."""
        return self._parts

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """The groups of all parts, in order."""
        return _JointGroups(group for part in self._parts for group in part.param_groups)

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        """The state of all parts, by parameter."""
        refuse_optimizer(self)
        return _JointState(self._parts)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each part.

        Args:
            closure: A function that computes the loss and calls backward. It runs first, once.

        Returns:
            What `closure` gave, or None.
        """
        loss = self._run(closure)
        for part in self._parts:
            part.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of every part.

        Args:
            set_to_none: Whether dense gradients become None, rather than zeros.
        """
        for part in self._parts:
            part.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Raise a `UsageError`, since only one of the `optimizers` can take a group.

        Args:
            param_group: It is never used.
        """
        _refuse_change()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state"):
            _refuse_change()
        super().__setattr__(name, value)

    def state_dict(self) -> StateDict:
        """Give the parts' state in torch's form, with parameters numbered on from part to part.

        The state of a table's rows is not in it, but in the `state_dict` of the table.
        """
        before, after = torch_private.state_dict_hooks_of(self)
        for hook in before.values():
            hook(self)
        joint: StateDict = {"state": {}, "param_groups": []}
        others, first = [], 0
        for part in self._parts:
            others.append(own := dict(part.state_dict()))
            state, groups = _shifted(own.pop("state"), own.pop("param_groups"), first)
            joint["state"] |= state
            joint["param_groups"] += groups
            first += sum(len(group["params"]) for group in groups)
        return self._hooked(after, joint | ({_OTHER: others} if any(others) else {}))

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Give each part its share of a saved state.

        Args:
            state_dict: What `state_dict()` gave, for parts with groups of the same sizes.
        """
        before, after = torch_private.load_state_dict_hooks_of(self)
        joint = self._hooked(before, dict(state_dict))
        groups, others = joint["param_groups"], joint.get(_OTHER, [{}] * len(self._parts))
        saved, own = ([len(g["params"]) for g in each] for each in (groups, self.param_groups))
        if saved != own or len(others) != len(self._parts):
            raise InvalidValueError(
                f"the state_dict has groups of {saved} parameters, but this optimizer has {own}"
            )
        for part, other in zip(self._parts, others, strict=True):
            share, groups = groups[: len(part.param_groups)], groups[len(part.param_groups) :]
            keys = {key for group in share for key in group["params"]}
            state = {key: value for key, value in joint["state"].items() if key in keys}
            part.load_state_dict({**other, "state": state, "param_groups": share})
        for hook in after.values():
            hook(self)

    def _hooked(self, hooks: dict[int, Callable[..., Any]], state: StateDict) -> StateDict:
        return reduce(lambda given, hook: hook(self, given) or given, hooks.values(), state)

    def __getstate__(self) -> dict[str, Any]:
        return {"_parts": self._parts, "defaults": self.defaults}

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self._parts))})"


def parts_of(optimizer: Optimizer) -> tuple[Optimizer, ...]:
    """The parts of a `Combined`, also inside a trainer's wrapper; else the optimizer itself."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return inner.optimizers if isinstance(inner, Combined) else (optimizer,)


def _refuse_change(*_: Any) -> NoReturn:
    raise UsageError(
        "a Combined has no groups or state of its own to add to or replace; change one of the "
        "parts, which are in `optimizers`"
    )


class _JointGroups(list[Group]):
    """The groups may be changed, but a change to this list would reach no part."""

    append = extend = insert = pop = remove = clear = __setitem__ = __delitem__ = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)


class _JointState(MutableMapping[Tensor, Any]):
    def __init__(self, parts: tuple[Optimizer, ...]) -> None:
        self._parts = parts

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._home_of(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._home_of(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home_of(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in part.state for part in self._parts)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(dict.fromkeys(key for part in self._parts for key in part.state))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def _home_of(self, parameter: Tensor) -> MutableMapping[Tensor, Any]:
        holding = [part for part in self._parts if parameter in part.state]
        for part in holding or [p for p in self._parts if parameter in set(_parameters_of(p))]:
            return part.state
        raise KeyError(parameter)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"Combined takes optimizers, as in Combined(a, b), not {type(optimizer).__name__}"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InvalidValueError(
            f"{type(optimizer).__name__} evaluates its closure several times in a step, which "
            "would add to the other parts' gradients; step it apart from them"
        )
    return optimizer


def _refuse_overlap(parts: tuple[Optimizer, ...]) -> None:
    """A table's anchor is also among `model.parameters()`, where it does nothing."""
    owners: dict[Tensor, int] = {}
    for number, part in enumerate(parts):
        for parameter in _parameters_of(part):
            is_trained = isinstance(part, KeyrowOptimizer) or parameter.size() != (0,)
            if is_trained and (other := owners.setdefault(parameter, number)) != number:
                raise InvalidValueError(
                    f"the optimizers {other} and {number}, {type(parts[other]).__name__} and "
                    f"{type(part).__name__}, train the same parameter or table; give each to one"
                )


def _shifted(state: dict[int, Any], groups: list[Group], by: int) -> tuple[Any, list[Group]]:
    return (
        {number + by: value for number, value in state.items()},
        [group | {"params": [number + by for number in group["params"]]} for group in groups],
    )
