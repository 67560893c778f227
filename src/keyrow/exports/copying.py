"""Copy a model without copying its rows."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from keyrow.checkpoint.names import inner_name, joined
from keyrow.embeddings import Embeddings, attribute_name
from keyrow.sources.source import Source
from keyrow.tables.state import state_of

M = TypeVar("M", bound=nn.Module)


def sources_in(model: nn.Module) -> Iterator[Source]:
    """The sources that are modules of the model, attributes of those, or parts of features."""
    return (source for _, source in named_sources(model))


def named_sources(model: nn.Module) -> Iterator[tuple[str, Source]]:
    """Those sources with their paths, also from an attribute's list, tuple or dict. Some repeat."""
    for path, module in model.named_modules(remove_duplicate=False):
        held: list[tuple[str, Any]] = [("", module)]
        own_state = state_of(module)  # a table's inside, which is a source too
        for name, value in vars(module).items():
            held.append((name, value))
            if name != "_modules" and isinstance(value, dict | list | tuple):
                held += [(name, v) for v in (value.values() if isinstance(value, dict) else value)]
        if isinstance(module, Embeddings):
            held += [(attribute_name("source", n), f.source) for n, f in module.features.items()]
        # Asking for the method first is many times faster than the protocol's own check.
        for name, part in held:
            if hasattr(part, "read") and isinstance(part, Source) and part is not own_state:
                yield joined(path, name), part


def eval_copy(model: M, replacements: Iterable[tuple[Any, Any]], *, unwrap: bool = False) -> M:
    """A deep copy in eval mode and without gradients, with each `(old, new)` part replaced.

    The old parts are not looked into. Any other source that is no module is shared. With `unwrap`,
    what DDP or `torch.compile` has wrapped takes the wrapper's place.
    """
    memo = {id(source): source for source in sources_in(model) if not isinstance(source, nn.Module)}
    memo |= {id(old): new for old, new in replacements}
    for module in reversed(list(model.modules())) if unwrap else ():  # inner wrappers first
        if inner := inner_name(module):
            memo[id(module)] = copy.deepcopy(getattr(module, inner), memo)
    copied = copy.deepcopy(model, memo)
    copied.eval()
    return copied.requires_grad_(False)
