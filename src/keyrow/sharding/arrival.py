"""Put the rows that came back from their owners into the graph, and note their gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from keyrow.lookups.autograd import takes_gradient
from keyrow.tables.missing_steps import count_backward
from keyrow.tables.state import TableState


class Ticket:
    """A lookup that learns, as its asking rank remembers it. It lives as long as its graph."""

    def __init__(self, number: int, tables: list[TableState], shapes: np.ndarray) -> None:
        self.number, self.tables, self.shapes = number, tables, shapes


# By the number of the lookup, and of the request within it.
NotedGradients = dict[tuple[int, int], tuple[Ticket, Tensor]]


class Arrival(torch.autograd.Function):
    """Ties the rows that came back to their tables' anchors, and notes their gradients."""

    @staticmethod
    def forward(ctx: Any, ticket: Ticket, rows: list[Tensor], *anchors: Any) -> Any:
        ctx.ticket = ticket
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(own for own, a in zip(rows, anchors, strict=True) if a is None)
        )
        return tuple(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ticket, reached = ctx.ticket, []
        for request, (table, gradient) in enumerate(zip(ticket.tables, gradients, strict=True)):
            if gradient is not None and takes_gradient(table):
                table.require_optimizer()
                key, noted = (ticket.number, request), table.distribution.gradients
                gradient = gradient if gradient.data_ptr() else gradient.clone()  # see `sgn`
                total = gradient + noted[key][1] if key in noted else gradient
                noted[key] = ticket, total.contiguous()  # it is sent from its address
                reached.append(table)
        count_backward(reached)
        return (None,) * (2 + len(gradients))
