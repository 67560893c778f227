"""Draw ids uniformly from slots of which only some are in use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from keyrow.arguments import whole_number
from keyrow.errors import InvalidTypeError, InvalidValueError


def sample_ids(
    n: int,
    generator: torch.Generator | None,
    rows: int,
    extent: int,
    ids_in_use: Callable[[np.ndarray], np.ndarray],
) -> Tensor:
    """`n` ids on the host, with replacement, where `rows` of the slots below `extent` hold one.

    Args:
        ids_in_use: Gives the ids of some int32 slots, and leaves out the slots that hold none.
    """
    n = whole_number(n, "n", 0)
    if not isinstance(generator, torch.Generator | None):
        raise InvalidTypeError(f"generator must be a torch.Generator, not {generator!r}")
    if n and not rows:
        raise InvalidValueError("cannot sample from an empty table")

    def draw(below: int, count: int) -> np.ndarray:
        device = generator.device if generator else "cpu"
        drawn = torch.randint(below, (count,), generator=generator, device=device)
        return drawn.int().numpy(force=True)

    if n > rows:  # listing them all is then less work than drawing slots that may be unused
        return torch.from_numpy(ids_in_use(np.arange(extent, dtype=np.int32))[draw(rows, n)])
    ids = np.empty(0, np.int64)
    while len(ids) < n:
        ids = np.concatenate([ids, ids_in_use(draw(extent, -(-(n - len(ids)) * extent // rows)))])
    return torch.from_numpy(ids[:n])
