"""A saved tree without its tensors, so that only those that are wanted are read."""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from keyrow.checkpoint import trees
from keyrow.disk.tensorfile import TensorReader


@dataclass(frozen=True)
class Unread:
    name: str
    shape: tuple[int, ...]


def read(reader: TensorReader, name: str) -> Any:
    """Like `trees.read`. Only the parts of sparse tensors are read, since it builds those."""
    unread: set[str] = set()

    def note(tagged: dict[str, Any]) -> Any:
        if "tensor" in tagged:
            unread.add(tagged["tensor"])
        unread.difference_update(tagged.get("sparse", ())[:2])
        return tagged.get("tensor")

    def read_or_mark(entry: str) -> Any:
        return Unread(entry, reader.entries[entry].shape) if entry in unread else reader.read(entry)

    json.loads(reader.read(name).numpy().tobytes(), object_hook=note)
    marking: Any = SimpleNamespace(entries=reader.entries, read=read_or_mark)
    return trees.read(marking, name)


def filled(reader: TensorReader, outline: Any) -> Any:
    if isinstance(outline, Unread):
        return reader.read(outline.name)
    if isinstance(outline, dict):
        return type(outline)({filled(reader, k): filled(reader, v) for k, v in outline.items()})
    if isinstance(outline, list | tuple):
        return type(outline)(filled(reader, item) for item in outline)
    return outline.clone() if getattr(outline, "is_sparse", False) else outline
