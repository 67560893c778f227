"""From ids and original keys to the keys of a store."""

from collections.abc import Iterable
from string import Formatter
from typing import Any

import numpy as np

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import to_ids
from keyrow.payloads.payload import Payload

DEFAULT_TEMPLATE = "{id}"


class KeyTemplate:
    """A store's `key`: text with `{id}` or `{key}`, and perhaps `{group}`."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidTypeError(f"key must be a string such as 'item:{{id}}', not {text!r}")
        try:
            self.pieces = list(Formatter().parse(text))
            self.names = {name for _, name, _, _ in self.pieces if name is not None}
            if self.names - {"id", "key", "group"}:
                raise ValueError("it may name only {id}, {key} and {group}")
            if not self.names & {"id", "key"}:
                raise ValueError("it needs {id} or {key}, or all rows would share one key")
            if any(cast or (spec and name != "id") for _, name, spec, cast in self.pieces):
                raise ValueError("only {id} takes a format, as in {id:08d}")
            text.format(id=0, key="", group="")
        except (ValueError, LookupError) as error:
            raise InvalidValueError(
                f"key={text!r} is not a template: {error}. Write a literal brace twice."
            ) from None
        self.text = text
        self.needs_keys = "key" in self.names

    @classmethod
    def of(cls, store: object) -> "KeyTemplate":
        return cls(getattr(store, "key", DEFAULT_TEMPLATE))


class Address:
    """Where a payload's values are: how their keys are spelled, and their field."""

    def __init__(self, template: KeyTemplate, payload: Payload) -> None:
        if payload.group is None and "group" in template.names:
            raise InvalidValueError(
                f"the store's key {template.text!r} has a {{group}}; give the Payload a group="
            )
        if payload.group is not None and "group" not in template.names:
            raise InvalidValueError(
                f"the Payload has group={payload.group!r}, but the store's key "
                f"{template.text!r} has no {{group}} to put it in"
            )
        self.field = None if payload.field is None else str(payload.field)
        self._literals, self._blanks = [""], []
        for literal, name, spec, _ in template.pieces:
            self._literals[-1] += literal + (str(payload.group) if name == "group" else "")
            if name in ("id", "key"):
                self._blanks.append((name, spec or ""))
                self._literals.append("")
        self.identity = (*self._literals, self.field)

    def spell(self, ids: np.ndarray, keys: np.ndarray | None) -> list[str]:
        """The store's key for each id. `keys` come from `original_keys`."""
        if self._blanks == [("id", "")]:  # the usual case, in half the time
            before, after = self._literals
            return [f"{before}{key}{after}" for key in ids.tolist()]
        spelled = [self._literals[0]] * len(ids)
        for (name, spec), after in zip(self._blanks, self._literals[1:], strict=True):
            values = (keys if name == "key" and keys is not None else ids).tolist()
            if spec:
                values = [format(value, spec) for value in values]
            spelled = [f"{a}{b}{after}" for a, b in zip(spelled, values, strict=True)]
        return spelled


def original_keys(keys: Any) -> np.ndarray:
    """The argument `keys` as an object array of integers and strings, to go into templates."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidTypeError(f"keys must be a list with a key for each id, not {keys!r}")
    for method in ("to_pylist", "tolist"):
        if hasattr(keys, method):
            keys = getattr(keys, method)()
            break
    values = list(keys)
    if not set(map(type, values)) <= {int, str}:
        values = [_plain_key(position, key) for position, key in enumerate(values)]
    return np.fromiter(values, object, len(values))


def key_bytes(key: str) -> bytes:
    """A key as stores hold it. An original key that was not UTF-8 gets its own bytes back."""
    return key.encode("utf-8", "surrogateescape")


def _plain_key(position: int, key: Any) -> int | str:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, bytes | bytearray):
        return key.decode("utf-8", "surrogateescape")
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    # The id rule gives null the id of the empty string, and a whole float that of its integer.
    if key is None or type(key).__name__ == "NAType":
        return ""
    if isinstance(key, float | np.floating):
        return "" if np.isnan(key) else int(to_ids([key]))
    raise InvalidTypeError(
        f"keys[{position}] has the type {type(key).__name__}, "
        "but keys are integers, strings or bytes"
    )
