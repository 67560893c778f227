"""The state that torch manages: the model without its tables, and the optimizers' own."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from keyrow import torch_private
from keyrow.checkpoint.job import TrainingJob, check_names
from keyrow.errors import InvalidValueError, UsageError
from keyrow.tables import snapshot

State = Mapping[str, Any]


def state_of(job: TrainingJob) -> dict[str, Any]:
    """The model's `state_dict`, without tables and under plain names."""
    with _without_tables():
        return {job.plain(name): value for name, value in job.model.state_dict().items()}


def refuse_unloadable(job: TrainingJob) -> None:
    """`load_state_dict` fails on a module that has only one half of extra state."""
    for name, module in job.model.named_modules():
        gets, sets = _overrides(module, "get_extra_state"), _overrides(module, "set_extra_state")
        if gets != sets and not _loads_its_own_way(module):
            raise UsageError(
                f"the module {name or type(module).__name__!r} has only one of get_extra_state "
                "and set_extra_state, so it could not be loaded; define both"
            )


def check(job: TrainingJob, saved: State) -> None:
    """Refuse other names or shapes than the model's."""
    own = state_of(job)
    check_names("weights", own, saved)
    for name, value in own.items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            continue
        shape = getattr(saved[name], "shape", None)
        if shape != value.shape and not _may_resize(job, name):
            raise InvalidValueError(
                f"{name} has shape {tuple(value.shape)} in the model, but "
                f"{shape and tuple(shape)} in the checkpoint"
            )


def load(
    job: TrainingJob, saved: State, optimizer_states: list[dict[str, Any]], undo: ExitStack
) -> None:
    """Load the optimizers, and the weights in `saved`. Closing `undo` puts back what they had.

    Torch runs the user's hooks meanwhile, and stops wherever one of them raises.
    """
    undo.callback(_put_back, job, {**saved, **_copy_of(state_of(job))})
    _load_model(job, saved)
    for optimizer, state in zip(job.optimizers, optimizer_states, strict=True):
        for name in "state", "param_groups":  # loading replaces these, and leaves the old ones be
            undo.callback(setattr, optimizer, name, getattr(optimizer, name))
        _load_optimizer(job, optimizer, state, saved)


def _load_model(job: TrainingJob, saved: State) -> None:
    with _without_tables():
        for own in filter(_is_expanded, job.model.state_dict(keep_vars=True).values()):
            own.data = own.data.contiguous()  # nothing can be copied into it otherwise
        state = job.model.state_dict()  # for its keys, and the modules' versions
        for name in list(state):
            if job.plain(name) in saved:
                state[name] = saved[job.plain(name)]
            else:
                del state[name]
        try:
            # `check` has compared the names, and a `state_dict` may leave frozen weights out.
            job.model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            raise InvalidValueError(str(error)) from None


def _load_optimizer(
    job: TrainingJob, optimizer: Optimizer, saved: dict[str, Any], dense: State
) -> None:
    """Torch garbles strings in the state, and casts its tensors to their parameter's dtype."""
    optimizer.load_state_dict(saved)
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            if parameter in optimizer.state and number in saved["state"]:
                # The cast is right for a model that has changed its dtype.
                was = dense.get(job.parameter_names.get(id(parameter), ""))
                is_cast = getattr(was, "dtype", None) != parameter.dtype
                loaded = optimizer.state[parameter]
                optimizer.state[parameter] = _as_saved(loaded, saved["state"][number], is_cast)


def _as_saved(loaded: Any, saved: Any, is_cast: bool) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if is_cast or loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(loaded) is dict and isinstance(saved, dict):
        return type(saved)({k: _as_saved(v, saved.get(k), is_cast) for k, v in loaded.items()})
    if type(loaded) is type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(_as_saved(a, b, is_cast) for a, b in zip(loaded, saved, strict=True))
    return saved if isinstance(loaded, str) and isinstance(saved, str) else loaded


def _copy_of(state: State) -> dict[str, Any]:
    """On the host, where there is room for it. Lazy and meta tensors have nothing to copy."""
    return {
        name: torch_private.pytree.tree_map_only(Tensor, _copy, value)
        for name, value in state.items()
        if not nn.parameter.is_lazy(value) and not getattr(value, "is_meta", False)
    }


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _put_back(job: TrainingJob, before: State) -> None:
    with suppress(Exception):  # the same hook may raise again, but only after all that came before
        _load_model(job, before)


def _may_resize(job: TrainingJob, name: str) -> bool:
    """Extra state has any shape, and so have the buffers of some modules, such as observers."""
    path, _, last = name.rpartition(".")
    module = job.part_at(path)
    is_buffer = isinstance(module, nn.Module) and last in torch_private.buffers_of(module)
    return last == "_extra_state" or (is_buffer and _loads_its_own_way(module))


def _loads_its_own_way(module: nn.Module) -> bool:
    return _overrides(module, "_load_from_state_dict") or bool(
        torch_private.load_pre_hooks_of(module)
    )


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _is_expanded(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_sparse:
        return False
    return 0 in value.stride() and not value.is_contiguous()


@contextmanager
def _without_tables() -> Iterator[None]:
    token = snapshot.left_out.set(True)
    try:
        yield
    finally:
        snapshot.left_out.reset(token)
