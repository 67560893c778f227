"""Load the state of a torch optimizer, which FSDP2 or ZeRO may spread over the ranks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from keyrow.checkpoint.job import TrainingJob
from keyrow.checkpoint.optimizer_twins import is_by_position
from keyrow.errors import UsageError
from keyrow.sharding import dtensors
from keyrow.torch_private import key_of, pytree


def load(
    job: TrainingJob,
    optimizer: Optimizer,
    saved: dict[str, Any],
    dense: Mapping[str, Any],
    undo: ExitStack,
) -> None:
    """Torch garbles strings in the state, and casts its tensors to their parameter's dtype."""
    for name in "state", "param_groups":  # loading replaces these, and leaves the old ones be
        undo.callback(setattr, optimizer, name, getattr(optimizer, name))
    if not is_by_position(saved):
        optimizer.load_state_dict(saved)
        return
    states = dict(saved["state"])
    for parameter, number in _numbered(optimizer, saved):
        if isinstance(parameter, dtensors.kind()) and number in states:
            place = partial(_placed, parameter)
            states[number] = pytree.tree_map_only(Tensor, place, states[number])
    if is_zero_redundancy(optimizer):
        _load_zero_redundancy(optimizer, saved | {"state": states}, undo)
        return
    optimizer.load_state_dict(saved | {"state": states})
    for parameter, number in _numbered(optimizer, saved):
        if parameter in optimizer.state and number in states:
            # The cast is right for a model that has changed its dtype.
            name = key_of(job.parameter_names.get(id(parameter), ""))
            was = dense.get(name, parameter) if name else None  # a warm start leaves some weights
            is_cast = getattr(was, "dtype", None) != parameter.dtype
            loaded = optimizer.state[parameter]
            optimizer.state[parameter] = _as_saved(loaded, states[number], is_cast)


def refuse_local_state(job: TrainingJob, optimizer: Optimizer) -> None:
    """A plain tensor beside a sharded parameter may differ by rank, and nothing says how."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, dtensors.kind()) and any(
            map(_is_whole, pytree.tree_leaves(state))
        ):
            raise UsageError(
                f"{type(optimizer).__name__} keeps plain tensors for the sharded parameter "
                f"{job.parameter_names.get(id(parameter), '')!r}, so the ranks' parts of its state "
                "cannot be joined; leave it out, and save its state_dict() on each rank"
            )


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def _load_zero_redundancy(optimizer: Any, saved: dict[str, Any], undo: ExitStack) -> None:
    """It keeps this rank's share in an inner optimizer, which it changes in place."""
    inner = optimizer.optim
    undo.callback(setattr, inner, "state", inner.state)
    undo.callback(setattr, inner, "param_groups", inner.param_groups)
    inner.state, inner.param_groups = copy(inner.state), list(map(dict, inner.param_groups))
    inner.state.clear()
    optimizer.load_state_dict(saved)
    optimizer.state.clear()  # an unused second copy, with None for the other ranks' shares


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Tensor, Any]]:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        yield from zip(group["params"], saved_group["params"], strict=False)


def _is_whole(value: Any) -> bool:
    """Scalars, such as the count of steps, stay plain beside any parameter."""
    return isinstance(value, Tensor) and value.dim() > 0 and not isinstance(value, dtensors.kind())


def _placed(parameter: Tensor, state: Tensor) -> Tensor:
    if not _is_whole(state):
        return state
    if state.shape != parameter.shape:  # such as the factors of a second moment
        return dtensors.replicated_beside(state, parameter)
    return dtensors.placed_like(state, parameter)


def _as_saved(loaded: Any, saved: Any, is_cast: bool) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if is_cast or loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(loaded) is dict and isinstance(saved, dict):
        return type(saved)({k: _as_saved(v, saved.get(k), is_cast) for k, v in loaded.items()})
    if type(loaded) is type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(_as_saved(a, b, is_cast) for a, b in zip(loaded, saved, strict=True))
    return saved if isinstance(loaded, str) and isinstance(saved, str) else loaded
