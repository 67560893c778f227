"""Every private name of torch that keyrow uses, so that an upgrade can break only this module.

One of llvmlite's is here for the same reason. tests/test_torch_private.py has a test for each.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.autograd.graph import get_gradient_edge
from torch.utils import _pytree

T = TypeVar("T")

pytree = _pytree

LIBRARY_PATH = torch._C.__file__

_HELPERS = "torch.distributed.checkpoint.state_dict"
_BETWEEN_EXPORT_AND_HOOK = "keyrow.frozen.programs", "torch.nn.modules.module", "torch.fx."
_optimizers = sys.modules[torch.optim.Optimizer.__module__]

# The attribute that holds a module's submodules, and the one with what `torch.compile` has wrapped.
SUBMODULES, COMPILED = "_modules", "_orig_mod"
COMPILED_CLASS = "OptimizedModule"
# The last part of the key of what `get_extra_state` gives.
EXTRA_STATE = "_extra_state"

# For `named`: what `to` and its like call, and a module's own part of saving and of loading.
CONVERTING, SAVING, LOADING = "_apply", "_save_to_state_dict", "_load_from_state_dict"
# Tells `get_state_dict` and its like in which attribute an entry lies. Torch 2.7 is first to ask.
DETOURS = "_fqn_modifiers"
# Makes `GradScaler` hand its scale to an optimizer.
TAKES_SCALE = "_step_supports_amp_scaling"

parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
load_pre_hooks_of = attrgetter("_load_state_dict_pre_hooks")
# An optimizer's hooks, before and after.
state_dict_hooks_of = attrgetter(
    "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
)
load_state_dict_hooks_of = attrgetter(
    "_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"
)


class _Renamed:
    def __init__(self, name: str, member: Any) -> None:
        self._name, self._member = name, member

    def __set_name__(self, owner: type, own_name: str) -> None:
        delattr(owner, own_name)
        setattr(owner, self._name, self._member)


def named(name: str) -> Callable[[Any], Any]:
    """Put a member into its class under one of the names above, where torch looks for it."""
    return partial(_Renamed, name)


def convert(module: Any, function: Callable[[Tensor], Tensor], recurse: bool) -> Any:
    """Call `CONVERTING`, as a rule that of `super()`."""
    return module._apply(function, recurse)


def load_entries(module: Any, *arguments: Any) -> None:
    """Call `LOADING`, as a rule that of `super()`."""
    module._load_from_state_dict(*arguments)


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def llvm_lock() -> AbstractContextManager[None]:
    """What llvmlite holds during each call of LLVM."""
    from llvmlite.binding import ffi  # which only a process that runs kernels needs

    return ffi.lib._lock


def version_of(tensor: Tensor) -> int:
    """How often a tensor was changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode, which does not count
        return 0


def base_of(tensor: Tensor) -> Tensor | None:
    """What a view is a view of. The two count their changes together."""
    return tensor._base


def hook_count(tensor: Tensor) -> int:
    """How many hooks wait for a tensor's gradient."""
    return len(getattr(tensor, "_backward_hooks", None) or ())


def is_memory_shared(tensor: Tensor) -> bool:
    """Whether any other tensor lies in the same storage, apart from a view's own base."""
    storage = tensor.untyped_storage()  # which counts too
    return torch._C._storage_Use_Count(storage._cdata) > 2 + (tensor._base is not None)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a sparse tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


def uncompiled(module: Any) -> Any:
    """What `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, COMPILED, module)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_any_hooks(module: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Have a DDP around this module leave these of its parameters alone."""
    ignored = "_ddp_params_and_buffers_to_ignore"
    setattr(module, ignored, [*getattr(module, ignored, ()), *names])


def autocast_parts(function: FunctionType) -> tuple[torch.autocast, Callable[..., Any]] | None:
    """If `torch.autocast` has made this function as a decorator: itself, and what it wrapped."""
    if function.__code__.co_name != "decorate_autocast":
        return None
    captured = inspect.getclosurevars(function).nonlocals
    return captured["autocast_instance"], captured["func"]


def current_trace() -> object:
    """Stands for the export or the compilation that is under way in this thread."""
    return torch._guards.TracingContext.try_get()


def run_while_tracing(function: Callable[[], T]) -> Callable[[], T]:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def _does_dynamo_export() -> bool:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().export


def _is_export_traced() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return _does_dynamo_export()
    return _is_exporting_eagerly()


# Torch 2.6 lacks the public function, but outside Dynamo says that it compiles only in an export.
_is_exporting_eagerly = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
# Before 2.12, Dynamo takes the public function to be true, under `torch.compile` too.
is_exporting = _is_export_traced if torch.__version__ < "2.12" else _is_exporting_eagerly


def is_called_by_export() -> bool:
    """In a module's hook, whether `torch.export` itself has called that module."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_BETWEEN_EXPORT_AND_HOOK):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.export._trace"


def key_of(name: str) -> str:
    """A parameter's key in a `state_dict`, which lacks what activation checkpointing adds."""
    return name.replace("_checkpoint_wrapped_module.", "")


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, without the three calls for each argument that only `torch.func` needs."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call this when it has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_number() -> int:
    """Another for each call of `backward()`, and -1 outside one."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_number() != -1


def is_plain_backward() -> bool:
    """Whether the running backward is for the whole graph, and not only for some `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def will_accumulate(parameter: nn.Parameter) -> bool:
    """Whether the running backward, which is only for some inputs, is for this one."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)
    except RuntimeError:  # it is an input of `autograd.grad`, which accumulates nothing
        return False


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler wants to see the optimizer's steps."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        shared = _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks
        return bool(own or shared or profiler._is_profiler_enabled)
    except AttributeError:  # asking only saves time, and torch's own way is always right
        return True


def timeout_of(group: Any, device_type: str) -> Any:
    """How long a collective of a process group may take."""
    return group._get_backend(torch.device(device_type)).options._timeout


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP was applied to this module or to one around it."""
    return "_is_fsdp_managed_module" in vars(module)


def is_flattened_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP1 takes this module's parameters away, and leaves views of a flat one."""
    return vars(module).get("_fsdp_use_orig_params") is False


def state_dict_helper_call() -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of a running `get_state_dict`, `set_model_state_dict` or the like."""
    for frame in _helper_frames():
        if frame.f_code.co_name.startswith(("get_", "set_")):
            return frame.f_code.co_name, frame.f_locals
    return None


def is_first_look_of_helper() -> bool:
    """Whether the caller was called by the walk over the model with which those helpers start."""
    if not _may_helper_run() or sys._getframe(2).f_globals.get("__name__") != _HELPERS:
        return False
    return any(frame.f_code.co_name == "_verify_options" for frame in _helper_frames())


def do_helpers_take_detours() -> bool:
    """Whether those helpers ask a module for its `DETOURS`."""
    return hasattr(sys.modules[_HELPERS].StateDictOptions, "dsd_fqn_modifiers")


def helper_prefixes(model: nn.Module, path: str, parameter: str) -> tuple[str, str]:
    """What those helpers put before a module's entries: when they give them, and when they load."""
    names_of, name = sys.modules[_HELPERS]._get_fqns, f"{path}.{parameter}".lstrip(".")
    [plain] = names_of(model, name)
    [wrapped] = names_of(model, name, skip_ddp_prefix=False, skip_compiler_prefix=False)
    return plain.removesuffix(parameter), wrapped.removesuffix(parameter)


def make_up_state(optimizer: torch.optim.Optimizer) -> None:
    """Give an unused optimizer state, as those helpers do: by a step with a learning rate of 0."""
    sys.modules[_HELPERS]._init_optim_state(optimizer)


def _may_helper_run() -> bool:
    """A look at the stack would break a graph of `torch.compile`."""
    return not torch.compiler.is_compiling() and _HELPERS in sys.modules


def _helper_frames() -> Iterator[FrameType]:
    frame = sys._getframe() if _may_helper_run() else None
    while frame:
        if frame.f_globals.get("__name__") == _HELPERS:
            yield frame
        frame = frame.f_back
