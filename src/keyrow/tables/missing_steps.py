"""Warn of an optimizer that never steps, since pending gradients hold their memory until then."""

import warnings
from collections.abc import Iterable

from keyrow.tables.state import TableState
from keyrow.torch_private import backward_number, is_in_backward

# More than anyone accumulates for a recommender, and reached before memory runs out.
MOST_BACKWARDS = 300


def count_backward(tables: Iterable[TableState]) -> None:
    """Note that the running backward has left gradients with these tables."""
    if not is_in_backward():  # an owner gets the gradients of other ranks in a step or a clipping
        return
    number, unstepped = backward_number(), []
    for table in tables:
        if table.last_backward != number:
            table.last_backward = number
            table.backwards_since_step += 1
            if table.backwards_since_step == MOST_BACKWARDS:
                unstepped.append(table)
    if unstepped:
        others = f" and {len(unstepped) - 1} more" if unstepped[1:] else ""
        warnings.warn(
            f"{MOST_BACKWARDS} backward passes have reached {unstepped[0]!r}{others} without a "
            "step of a keyrow optimizer, so the rows do not learn, and the pending gradients take "
            "ever more memory. Call its step() too, or use keyrow.optim.Combined.",
            stacklevel=2,
        )
