"""One request to a store: spell the keys, fetch every part of the row, and decode."""

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keyrow.cache.policy import EnrichmentPolicy
from keyrow.errors import StoreError, StoreTimeoutError
from keyrow.payloads.codec import advice, decode, numpy_dtype
from keyrow.payloads.payload import Payload
from keyrow.stores.keys import Address, KeyTemplate
from keyrow.stores.store import PartialAnswerError, Store, store_error

# What became of an id. A row of several parts has the greatest of their outcomes.
FILLED, ABSENT, MALFORMED, FAILED = range(4)


class Answer(NamedTuple):
    """An outcome for each id. Only FILLED rows mean anything."""

    rows: np.ndarray
    outcomes: np.ndarray
    # Why some ids FAILED, and whether the store as a whole is to blame.
    error: Exception | None = None
    store_is_down: bool = False
    # About the first value that was MALFORMED.
    complaint: str | None = None


class Client:
    """Asks one store for the rows of one list of payloads. Safe to share between threads."""

    def __init__(self, store: Store, payloads: Sequence[Payload], policy: EnrichmentPolicy) -> None:
        template = KeyTemplate.of(store)
        self.needs_keys = template.needs_keys
        self.dim, self.dtype = sum(part.dim for part in payloads), numpy_dtype(payloads[0])
        self.timeout_s = policy.timeout_ms / 1000
        self._store, self._client_id = store, policy.client_id
        self._parts = [(part, Address(template, part)) for part in payloads]
        self.forget_connection()
        for part in payloads:
            decode([b""], part)  # compiles now what would otherwise eat into a deadline

    def forget_connection(self) -> None:
        self._opened, self._opening = False, threading.Lock()

    def ask(self, ids: np.ndarray, keys: np.ndarray | None) -> Answer:
        try:
            return self._ask(ids, keys)
        except Exception as error:
            return self.failure(len(ids), store_error(self._store, error))

    def failure(self, count: int, error: Exception | None = None) -> Answer:
        """The answer of a store that is down; by default, of one that took too long."""
        rows = np.broadcast_to(np.zeros(1, self.dtype), (count, self.dim))
        return Answer(rows, np.full(count, FAILED, np.int8), error or self._timeout(), True)

    def _timeout(self) -> StoreTimeoutError:
        return StoreTimeoutError(
            f"the {type(self._store).__name__} did not answer within "
            f"timeout_ms={self.timeout_s * 1000:g}"
        )

    def _ask(self, ids: np.ndarray, keys: np.ndarray | None) -> Answer:
        deadline = time.monotonic() + self.timeout_s
        self._open()
        fetched: dict[object, tuple[list[str], list[Any], list[int]]] = {}
        blocks, outcomes = [], np.zeros(len(ids), np.int8)
        error = complaint = None
        for payload, address in self._parts:
            if address.identity not in fetched:  # parts cut from one list share a fetch
                spelled = address.spell(ids, keys)
                try:
                    fetched[address.identity] = spelled, self._fetch(spelled, address, deadline), []
                except PartialAnswerError as partial:
                    fetched[address.identity] = spelled, partial.values, partial.failed
                    error = partial.cause
            spelled, values, failed = fetched[address.identity]
            rows, own = self._decode(values, failed, payload)
            if complaint is None and (own == MALFORMED).any():
                first = int((own == MALFORMED).argmax())
                complaint = f"the {len(values[first])} bytes at {spelled[first]!r} are no {payload}"
                complaint += advice(bytes(values[first]), payload)
            blocks.append(rows)
            np.maximum(outcomes, own, out=outcomes)
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
        return Answer(rows, outcomes, error, complaint=complaint)

    def _open(self) -> None:
        if not self._opened:
            with self._opening:
                if not self._opened and hasattr(self._store, "open"):
                    self._store.open(self._client_id)
                self._opened = True

    def _fetch(self, keys: list[str], address: Address, deadline: float) -> list[Any]:
        count, patience = len(keys), deadline - time.monotonic()
        values = self._store.fetch(keys, address.field, patience) if patience > 0 else None
        # A late answer is not trusted: a store may spell "I gave up" as None.
        if time.monotonic() >= deadline:
            raise self._timeout()
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} answers" if isinstance(values, list | tuple) else "no list"
            raise StoreError(
                f"{type(self._store).__name__}.fetch gave {got} for {count} keys; it must give a "
                "list with one answer for each key, None where there is no value"
            )
        return list(values)

    def _decode(
        self, values: list[Any], failed: list[int], payload: Payload
    ) -> tuple[np.ndarray, np.ndarray]:
        for position in failed:
            values[position] = None
        kinds, absent = set(map(type, values)), None
        if kinds != {bytes}:
            for kind in kinds - {type(None)}:
                if not issubclass(kind, bytes | bytearray | memoryview):
                    raise StoreError(
                        f"{type(self._store).__name__}.fetch gave a {kind.__name__}; "
                        "each answer must be bytes or None"
                    )
            absent = np.array([value is None for value in values])
            values = [b"" if value is None else bytes(value) for value in values]
        rows, valid = decode(values, payload)
        outcomes = np.where(valid, np.int8(FILLED), np.int8(MALFORMED))
        if absent is not None:
            outcomes[absent] = ABSENT
            outcomes[failed] = FAILED
        return rows, outcomes
