"""The five optimizers: the arguments, defaults and formulas of `torch.optim`, on touched rows."""

import math

from keyrow.arguments import real_number
from keyrow.errors import InvalidValueError
from keyrow.optim.base import Group, Modules, StateNames, TableOptimizer


def _check_numbers(group: Group, *names: str) -> None:
    for name in ("lr", "weight_decay", *names):
        real_number(group[name], name)


class SGD(TableOptimizer):
    """Stochastic gradient descent. A row's momentum moves only in steps that touch the row."""

    _RULE = "sgd"

    def __init__(
        self,
        module: Modules,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(module, shared | own)

    def _check(self, group: Group) -> None:
        _check_numbers(group, "momentum", "dampening")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise InvalidValueError("nesterov needs a momentum and no dampening")

    def _state_names(self, group: Group) -> StateNames:
        return ("sgd_momentum", None, None, "sgd_steps") if group["momentum"] else (None,) * 4

    def _settings(self, group: Group, steps: int) -> tuple[float, ...]:
        lr, undampened = float(group["lr"]), 1 - group["dampening"]
        return lr, group["weight_decay"], group["momentum"], undampened, group["nesterov"]


class Adagrad(TableOptimizer):
    """Adagrad, with a sum of squares for each element. `lr_decay` counts the table's steps."""

    _RULE = "adagrad"

    def __init__(
        self,
        module: Modules,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(module, {**shared, **own, "eps": eps})

    def _check(self, group: Group) -> None:
        _check_numbers(group, "lr_decay", "initial_accumulator_value", "eps")

    def _state_names(self, group: Group) -> StateNames:
        return "adagrad_sum", None, None, None

    def _settings(self, group: Group, steps: int) -> tuple[float, ...]:
        lr = float(group["lr"]) / (1 + steps * group["lr_decay"])
        return lr, group["weight_decay"], group["eps"], group["initial_accumulator_value"]


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, fed by the mean of g². Its state is 4 bytes a row."""

    _RULE = "rowwise_adagrad"

    def __init__(
        self,
        module: Modules,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-8,
        *,
        maximize: bool = False,
    ) -> None:
        settings = lr, lr_decay, weight_decay, initial_accumulator_value, eps
        super().__init__(module, *settings, maximize=maximize)

    def _state_names(self, group: Group) -> StateNames:
        return None, None, None, "rowwise_adagrad_sum"


class Adam(TableOptimizer):
    """Adam. The bias correction counts each row's own steps, so a rare id starts like any other."""

    _RULE = "adam"

    def __init__(
        self,
        module: Modules,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(module, {**shared, "betas": betas, "eps": eps, "amsgrad": amsgrad})

    def _check(self, group: Group) -> None:
        _check_numbers(group, "eps")
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise InvalidValueError(f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            real_number(beta, "each of betas", below=1)

    def _state_names(self, group: Group) -> StateNames:
        largest = "adam_max_square" if group["amsgrad"] else None
        return "adam_mean", "adam_square", largest, "adam_steps"

    def _settings(self, group: Group, steps: int) -> tuple[float, ...]:
        betas = [float(beta) for beta in group["betas"]]
        added_decay, shrink = self._decay(group)
        return (
            *(float(group["lr"]), added_decay, group["eps"], shrink),
            *(1 - beta for beta in betas),
            *(math.log(beta) if beta else -math.inf for beta in betas),
            group["amsgrad"],
        )

    def _decay(self, group: Group) -> tuple[float, float]:
        """The share of a row that is added to its gradient, and the factor on the row."""
        return group["weight_decay"], 1.0


class AdamW(Adam):
    """Adam whose weight decay shrinks the row directly, in the steps that touch it."""

    def __init__(
        self,
        module: Modules,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(module, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def _decay(self, group: Group) -> tuple[float, float]:
        return 0.0, 1 - float(group["lr"]) * group["weight_decay"]
