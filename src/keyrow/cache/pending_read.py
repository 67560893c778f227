"""The ids for which a `read` is waiting."""

import math

import numpy as np

from keyrow.cache.client import FAILED, FILLED, Answer
from keyrow.cache.fetch_queue import Entries, FetchQueue, keys_at, pick_keys
from keyrow.cache.pacing import backoff_s
from keyrow.storage.index import Index


class PendingRead:
    """Collects rows from every answer that arrives, whoever asked for it. The caller locks.

    The rows are its own, so a read may be larger than the cache, and eviction takes none away.
    """

    def __init__(
        self, ids: np.ndarray, keys: np.ndarray | None, dim: int, dtype: np.dtype, retries: int
    ) -> None:
        self._index = Index()
        self.places = self._index.insert(ids)
        self.unanswered = count = len(self._index)
        self._ids = self._index.ids_at(np.arange(count))
        self._keys = keys_at(keys, self.places, count)
        self.rows, self.found = np.zeros((count, dim), dtype), np.zeros(count, bool)
        self._answered, self._failures = np.zeros(count, bool), np.zeros(count, np.int32)
        self._retries = retries
        self.error: Exception | None = None
        self.not_before = -math.inf
        self.rewind()

    @property
    def is_over(self) -> bool:
        return not self.unanswered or self.error is not None

    @property
    def has_requests(self) -> bool:
        return len(self._to_ask) > 0 and not self.is_over

    def rewind(self) -> None:
        """Go through the unanswered ids again, since some will get no answer as things stand."""
        self._to_ask = np.flatnonzero(~self._answered)

    def take(self, queue: FetchQueue, count: int) -> Entries | None:
        """Put the next ids in flight. Those that already are need only be waited for."""
        while len(self._to_ask):
            places, self._to_ask = self._to_ask[:count], self._to_ask[count:]
            places = places[~self._answered[places]]
            if (entries := queue.claim(self._ids[places], pick_keys(self._keys, places))).size:
                return entries
        return None

    def hear(self, ids: np.ndarray, answer: Answer, now: float) -> None:
        places = self._index.find(ids)
        mine = np.flatnonzero(places >= 0)
        mine = mine[~self._answered[places[mine]]]
        places, outcomes = places[mine], answer.outcomes[mine]
        filled, failed = outcomes == FILLED, places[outcomes == FAILED]
        self.rows[places[filled]] = answer.rows[mine[filled]]
        self.found[places] = filled
        self._answered[places] = outcomes != FAILED
        self.unanswered -= len(places) - len(failed)
        if len(failed):
            self._failures[failed] += 1
            failures = int(self._failures[failed].max())
            if failures > self._retries:
                self.error = answer.error
            self.not_before = now + backoff_s(failures)
            self.rewind()
