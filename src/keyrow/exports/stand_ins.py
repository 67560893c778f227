"""What takes the place of the parts of a model that `copy.deepcopy` would get wrong."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from keyrow import torch_private
from keyrow.exports.references import attributes, identity_of, reachable


@dataclass(eq=False)
class Autocast:
    """A function that `torch.autocast` has decorated, in a form that a copy can look into."""

    context: torch.autocast
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with copy.copy(self.context):  # it notes what to restore, which differs between threads
            return self.function(*args, **kwargs)


def stand_ins(model: nn.Module, memo: dict[int, Any], replaced: dict[int, Any]) -> dict[int, Any]:
    """More entries for a memo. Each `Autocast` still has the function of the original."""
    found: dict[int, Any] = {}
    for part in _held_by(model, memo):
        if type(part) is FunctionType and (parts := torch_private.autocast_parts(part)):
            found[id(part)] = Autocast(*parts)
        elif issubclass(type(part), Tensor) and not part.is_leaf:  # torch would refuse it
            found[id(part)] = copy.deepcopy(part.detach(), memo)
        elif type(part) is MethodType and (new := replaced.get(id(part.__self__))) is not None:
            found[id(part)] = partial(_call_method, new, part.__name__)
    return found | copies_of(viewed_weights(model, memo), memo)


def viewed_weights(model: nn.Module, skipped: Iterable[int]) -> list[nn.Parameter]:
    """The weights of which the model also keeps a view, such as `weight.T` or `weight.detach()`."""
    viewed = {identity_of(part) for part in _held_by(model, skipped) if type(part) is Tensor}
    return [weight for weight in model.parameters() if identity_of(weight) in viewed]


def copies_of(weights: Iterable[nn.Parameter], memo: dict[int, Any]) -> dict[int, Any]:
    """Entries for `memo`. A weight's own copy takes new memory, and leaves its views behind."""
    return {id(w): nn.Parameter(copy.deepcopy(w.detach(), memo), False) for w in weights}


def _held_by(model: nn.Module, skipped: Iterable[int]) -> Iterator[Any]:
    seen = {*skipped, *map(id, model.modules())}
    for _, value in list(attributes(model, skipped)):
        yield from reachable(value, seen, through_functions=False)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A copied method would run the code of the old owner's class on the new owner."""
    return getattr(owner, name)(*args, **kwargs)
