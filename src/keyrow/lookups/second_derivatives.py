"""Make gradients that came from kernels refuse to be differentiated again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyrow.errors import UsageError


def refusing_second_derivative(
    gradients: Sequence[Tensor | None], *causes: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients, tied to all that they depend on by a node whose backward raises.

    Torch's `once_differentiable` leaves them constants unless an incoming gradient is in a graph.
    """
    if all(gradient is None for gradient in gradients):
        return tuple(gradients)
    return _Refusal.apply(gradients, *causes)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradients: Sequence[Tensor | None], *__: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(*_: Any) -> None:
        raise UsageError(
            "a lookup has no second derivative with respect to its weights or its transform. Take "
            "the rows with pool=None and no transform, and do the rest in torch; a second "
            "derivative with respect to the lookup's result works."
        )
