"""Copy a model without copying its rows."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from keyrow.embeddings import Embeddings
from keyrow.sources.source import Source

M = TypeVar("M", bound=nn.Module)


def sources_in(model: nn.Module) -> Iterator[Source]:
    """The sources that are modules of the model, attributes of those, or parts of features."""
    for module in model.modules():
        held = [module, *vars(module).values()]
        if isinstance(module, Embeddings):
            held += [feature.source for feature in module.features.values()]
        # Asking for the method first is many times faster than the protocol's own check.
        yield from (part for part in held if hasattr(part, "read") and isinstance(part, Source))


def eval_copy(model: M, replacements: Iterable[tuple[Any, Any]]) -> M:
    """A deep copy in eval mode and without gradients, with each `(old, new)` part replaced.

    The old parts are not looked into. Any other source that is no module is shared.
    """
    memo = {id(source): source for source in sources_in(model) if not isinstance(source, nn.Module)}
    copied = copy.deepcopy(model, memo | {id(old): new for old, new in replacements})
    copied.eval()
    return copied.requires_grad_(False)
