"""Lightning's own clipping reads the `.grad` of an optimizer's parameters, and rows have none."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from keyrow.errors import UsageError


class Anchors(list[nn.Parameter]):
    """The "params" of a group of tables.

    Lightning walks them in `Precision.main_params` just to clip them, whichever way it was asked
    to and whatever wraps the optimizer. It offers no hook there, so only the caller's name tells.
    """

    def __iter__(self) -> Iterator[nn.Parameter]:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_lightning = "lightning" in caller.f_globals.get("__name__", "")
        is_clipping = is_lightning and caller.f_code.co_name == "main_params"
        if is_clipping and any(anchor.requires_grad for anchor in super().__iter__()):
            raise UsageError(
                "Lightning's own gradient clipping would miss the rows of keyrow's tables. Derive "
                "the module from keyrow.integrations.lightning.Module, or clip with "
                "keyrow.optim.clip_grad_norm_ or clip_grad_value_."
            )
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)
