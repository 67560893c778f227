"""Refuse `AveragedModel`, which sees only parameters, and so would keep its first rows for ever."""

from functools import partial

from torch import nn
from torch.optim.swa_utils import AveragedModel

from keyrow.errors import UsageError
from keyrow.tables.state import tables_in


def _refuse_averaging(model: nn.Module) -> None:
    if any(table.anchor.requires_grad for table in tables_in([model])):
        raise UsageError(
            "AveragedModel cannot average the rows of a keyrow.Table, and would keep its first "
            "ones for ever. Give it only the dense layers, as in AveragedModel(model.head), "
            "or keep the tables frozen with requires_grad_(False)."
        )


def _update_average(average: AveragedModel, model: nn.Module) -> None:
    _refuse_averaging(model)
    type(average).update_parameters(average, model)


def guard_averaging(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """The hook that torch calls whenever a module is given a submodule."""
    if isinstance(parent, AveragedModel) and child is not None and tables_in([child]):
        _refuse_averaging(child)
        vars(parent)["update_parameters"] = partial(_update_average, parent)
