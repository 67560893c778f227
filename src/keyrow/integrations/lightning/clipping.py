"""Lightning's clipping of an optimizer's gradients, with the rows among them."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from keyrow.arguments import one_of
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.optim import clip_grad_norm_, clip_grad_value_
from keyrow.optim.base import TableOptimizer
from keyrow.optim.combined import parts_of
from keyrow.tables.state import tables_in


def clip(
    model: nn.Module, optimizer: Optimizer, trainer: Trainer | None, bound: Any, algorithm: Any
) -> None:
    """A setting may come from the call or from the trainer. As in Lightning, 0 turns it off."""
    bound = _setting(trainer, "gradient_clip_val", bound) or 0
    algorithm = _setting(trainer, "gradient_clip_algorithm", algorithm) or "norm"
    one_of(algorithm, "gradient_clip_algorithm", ("norm", "value"))
    if not isinstance(bound, int | float):
        raise InvalidTypeError(f"gradient_clip_val must be a number, not {bound!r}")
    if bound and algorithm == "norm":
        clip_grad_norm_(_trained_by(optimizer, model), bound)
    elif bound:
        clip_grad_value_(_trained_by(optimizer, model), bound)


def _setting(trainer: Trainer | None, name: str, given: Any) -> Any:
    own, given = (
        value.lower() if isinstance(value, str) else value
        for value in (getattr(trainer, name, None), given)
    )
    if None not in (own, given) and own != given:
        raise InvalidValueError(
            f"{name} is {own!r} in the Trainer, but {given!r} in clip_gradients; set only one"
        )
    return own if given is None else given


def _trained_by(optimizer: Optimizer, model: nn.Module) -> list[nn.Module]:
    """A dense optimizer may hold a table's anchor, but does not train its rows."""
    tables = {state.anchor: table for state, table in tables_in([model]).items()}
    trained: list[nn.Module] = [dense := nn.ParameterList()]
    for part in parts_of(optimizer):
        parameters = [p for group in part.param_groups for p in group["params"]]
        if not isinstance(part, TableOptimizer):
            dense.extend(map(_as_parameter, parameters))
        elif all(anchor in tables for anchor in parameters):
            trained += map(tables.__getitem__, parameters)
        else:
            raise UsageError(
                f"{type(part).__name__} trains a table outside the module, which would be neither "
                "clipped nor saved; make the table a submodule"
            )
    return trained


def _as_parameter(tensor: Tensor) -> nn.Parameter:
    """A `ParameterList` would wrap a plain tensor without its gradient."""
    if isinstance(tensor, nn.Parameter):
        return tensor
    (parameter := nn.Parameter(tensor)).grad = tensor.grad
    return parameter
