"""Dotted names, and the several that one part of a model may have."""

from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch
from typing import Any

from torch import nn

from keyrow.torch_private import COMPILED, COMPILED_CLASS, submodules_of

_WRAPPED_AS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    COMPILED_CLASS: COMPILED,
}


class Aliases:
    """Groups of names, each of one module, source or tensor."""

    def __init__(self, groups: Iterable[Sequence[str]]) -> None:
        self.groups = [list(group) for group in groups if len(group) > 1]
        self._group_of = {name: group for group in self.groups for name in group}

    def of(self, name: str) -> list[str]:
        """`name`, and then its others. A module's extra state has those of the module."""
        for prefix in prefixes_of(name):
            if group := self._group_of.get(prefix):
                return [name, *(moved(name, prefix, other) for other in group if other != prefix)]
        return [name]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def prefixes_of(name: str) -> list[str]:
    """In whole parts, from the name itself down to "", which stands for the model."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def moved(name: str, old: str, new: str) -> str:
    """`name` with another prefix."""
    return joined(new, name.removeprefix(old).removeprefix("."))


def the_table(name: str) -> str:
    """For messages. A table that is the whole model has no name."""
    return f"the table {name!r}" if name else "the table"


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:most])) + ", ..." * (len(names) > most)


def walk(part: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every module, source, parameter and buffer under each of its names, without wrappers."""
    while isinstance(part, nn.Module) and (inner := inner_name(part)):
        part = getattr(part, inner)
    yield path, part
    if not isinstance(part, nn.Module):
        return
    children = dict(submodules_of(part).items())
    # A module's own versions of these may take other arguments, or list more than it holds.
    for members in nn.Module.named_parameters, nn.Module.named_buffers:
        children.update(members(part, recurse=False, remove_duplicate=False))
    for name, child in parts_of_features(part).items():
        children.setdefault(name, child)
    for name, child in children.items():
        if child is not None:
            yield from walk(child, joined(path, name))


@singledispatch
def parts_of_features(module: object) -> dict[str, Any]:
    """The source and the transform of each feature of an `Embeddings`, by their attributes.

    To torch, it lists what features share under the first one's name only.
    """
    return {}


def inner_name(module: Any) -> str | None:
    """The attribute that holds what DDP or `torch.compile` has wrapped."""
    names = (_WRAPPED_AS.get(kind.__name__) for kind in type(module).__mro__)
    return next(filter(None, names), None)
