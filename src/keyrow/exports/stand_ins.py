"""What takes the place of the parts of a model that `copy.deepcopy` would get wrong."""

import copy
from collections.abc import Callable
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
    seen, found = {*memo, *map(id, model.modules())}, dict[int, Any]()
    weights = set(map(identity_of, model.parameters()))
    for _, value in list(attributes(model, memo)):
        for part in reachable(value, seen, through_functions=False):
            if type(part) is FunctionType and (parts := torch_private.autocast_parts(part)):
                found[id(part)] = Autocast(*parts)
            elif issubclass(type(part), Tensor) and not part.is_leaf:  # torch would refuse it
                if identity_of(part) not in weights:  # or the copy would not follow its weight
                    found[id(part)] = part.detach().clone()
            elif type(part) is MethodType and (new := replaced.get(id(part.__self__))) is not None:
                found[id(part)] = partial(_call_method, new, part.__name__)
    return found


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A copied method would run the code of the old owner's class on the new owner."""
    return getattr(owner, name)(*args, **kwargs)
