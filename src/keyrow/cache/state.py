"""All that a cache knows and is waiting to know. There are no threads, locks or clocks here."""

import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from keyrow.cache.client import ABSENT, FAILED, FILLED, MALFORMED, Answer
from keyrow.cache.expiring_rows import Shelf
from keyrow.cache.fetch_queue import Backlog, Batch, pick_keys
from keyrow.cache.pacing import Alarm, Pacer, backoff_s
from keyrow.cache.pending_read import Reading
from keyrow.cache.policy import EnrichmentPolicy
from keyrow.storage.columns import Column

_COUNTERS = "hits misses requested filled absent malformed timeouts errors dropped".split()  # noqa: SIM905
# Absences are kept apart, so that they never evict a row.
_FEWEST_ABSENCES_KEPT = 1 << 20


@dataclass(eq=False)
class Request:
    """A batch on its way to the store."""

    batch: Batch
    for_read: bool = False
    failures: int = 0


class Ledger:
    """Rows, absences and requests: what to ask for next, and what follows from each answer."""

    def __init__(
        self, dim: int, dtype: torch.dtype, capacity: int, policy: EnrichmentPolicy
    ) -> None:
        self._policy = policy
        self.rows = Shelf(capacity, policy.refresh_after_s, Column(dim, dtype))
        self.absences = Shelf(max(capacity, _FEWEST_ABSENCES_KEPT), policy.missing_ttl_s)
        self.counts = dict.fromkeys(_COUNTERS, 0)
        self._failing = Alarm(
            "A cache cannot get rows from its store, and will keep trying: %s. Lookups of those "
            "ids miss meanwhile; cache.stats() counts further failures."
        )
        self._malformed = Alarm(
            "A cache treats a malformed value as absent: %s. cache.stats() counts any others."
        )
        self.forget_requests()

    def forget_requests(self) -> None:
        self.pacer = Pacer(self._policy)
        self.backlog = Backlog(self._policy.max_queued, self.pacer.batch_size)
        self.readings: list[Reading] = []
        # Answers that came during a pause.
        self.held: list[tuple[Batch, Answer]] = []
        self._retries: list[tuple[float, int, Request]] = []
        self._tiebreak = itertools.count()

    def look_up(self, ids: np.ndarray, now: float) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
        """The rows, the mask of the found, and the positions of those that are missing or old."""
        slots, wanted = self.rows.find(ids, now)
        self.rows.touch(slots)
        found = slots >= 0
        hits = int(np.count_nonzero(found))
        self.counts["hits"] += hits
        self.counts["misses"] += len(ids) - hits
        return self.rows.gather(slots), found, wanted

    def not_absent(self, ids: np.ndarray, positions: np.ndarray, now: float) -> np.ndarray:
        """Those of the positions whose ids are not known to be absent."""
        if not len(self.absences) or not len(positions):
            return positions
        return positions[self.absences.find(ids[positions], now).wanted]

    def queue(
        self, ids: np.ndarray, keys: np.ndarray | None, positions: np.ndarray, now: float
    ) -> None:
        if len(positions := self.not_absent(ids, positions, now)):
            self.counts["dropped"] += self.backlog.add(ids[positions], pick_keys(keys, positions))

    def invalidate(self, ids: np.ndarray) -> None:
        self.rows.remove(ids)
        self.absences.remove(ids)
        self.backlog.cancel(ids)
        for reading in self.readings:
            reading.rewind()

    def next_request_at(self, now: float, background: bool, hurried: bool) -> float:
        """When `next_request` will have something to give, as things stand."""
        times = [reading.not_before for reading in self.readings if reading.has_requests]
        if background and (self.backlog.has_queue or self._retries):
            due = -math.inf if self.backlog.has_queue else self._retries[0][0]
            times.append(max(due, self.pacer.background_at(now, hurried)))
        return max(min(times, default=math.inf), self.pacer.allowed_at)

    def next_request(self, now: float, background: bool, hurried: bool) -> Request | None:
        """Reads come first, then retries, then the queue."""
        if now < self.pacer.allowed_at:
            return None
        request = self._for_a_read(now)
        if request is None and background and now >= self.pacer.background_at(now, hurried):
            request = self._from_the_backlog(now)
        if request:
            self.counts["requested"] += request.batch.size
            self.pacer.note_request(request.batch.size, now)
        return request

    def make_room(self, answer: Answer) -> None:
        """Do the slow part of filing an answer, while lookups go on."""
        if not answer.store_is_down:
            filled = int(np.count_nonzero(answer.outcomes == FILLED))
            self.rows.grow_index(filled)
            self.absences.grow_index(len(answer.outcomes) - filled)

    def settle(self, request: Request, answer: Answer, now: float, paused: bool) -> None:
        """Take in an answer. Only `file_held` and this, for a store that is up, change rows."""
        self._count(answer, now)
        batch, answer = _only(self.backlog.land(request.batch), request.batch, answer)
        for reading in self.readings:
            reading.hear(batch.ids, answer, now)
        if answer.error is not None:
            failed = answer.outcomes == FAILED
            self._retry_or_release(request, batch.pick(failed), now)
            batch, answer = _only(~failed, batch, answer)
        if batch.size and paused and not request.for_read:
            self.held.append((batch, answer))
        elif batch.size:
            self._file(batch, answer, now)

    def file_held(self, now: float) -> None:
        held, self.held = self.held, []
        for batch, answer in held:
            self._file(*_only(self.backlog.is_queued(batch), batch, answer), now)

    def _for_a_read(self, now: float) -> Request | None:
        for reading in list(self.readings):
            if reading.has_requests and now >= reading.not_before:
                # To the back of the line, so that a large read does not starve a small one.
                self.readings.remove(reading)
                self.readings.append(reading)
                if batch := reading.take(self.backlog, self.pacer.batch_size):
                    return Request(batch, for_read=True)
        return None

    def _from_the_backlog(self, now: float) -> Request | None:
        while self._retries and self._retries[0][0] <= now:
            request = heapq.heappop(self._retries)[2]
            if (batch := self.backlog.launch(request.batch)).size:
                return Request(batch, failures=request.failures)
        head = self.backlog.take()
        return Request(head) if head else None

    def _count(self, answer: Answer, now: float) -> None:
        if answer.store_is_down:
            self.pacer.note_failure(now)
        else:
            self.pacer.note_answer(now)
        if answer.error is not None:
            self.counts["timeouts" if isinstance(answer.error, TimeoutError) else "errors"] += 1
            self._failing.ring(str(answer.error).rstrip("."), now)
        if answer.complaint:
            self._malformed.ring(answer.complaint, now)

    def _retry_or_release(self, request: Request, failed: Batch, now: float) -> None:
        """A read makes its own retries. Released ids are asked for again on their next miss."""
        failures = request.failures + 1
        if request.for_read or failures > self._policy.retries:
            self.backlog.release(failed.slots)
        elif failed.size:
            retry = Request(failed, failures=failures)
            heapq.heappush(self._retries, (now + backoff_s(failures), next(self._tiebreak), retry))

    def _file(self, batch: Batch, answer: Answer, now: float) -> None:
        self.backlog.release(batch.slots)
        tally = np.bincount(answer.outcomes, minlength=FAILED).tolist()
        for name, outcome in (("filled", FILLED), ("absent", ABSENT), ("malformed", MALFORMED)):
            self.counts[name] += tally[outcome]
        ids, rows = batch.ids, answer.rows
        if tally[FILLED] < len(ids):
            filled = answer.outcomes == FILLED
            self.rows.remove(ids[~filled])
            self.absences.put(ids[~filled], now)
            ids, rows = ids[filled], rows[filled]
        if len(ids):
            self.rows.put(ids, now, rows)


def _only(mask: np.ndarray, batch: Batch, answer: Answer) -> tuple[Batch, Answer]:
    if mask.all():
        return batch, answer
    return batch.pick(mask), answer._replace(rows=answer.rows[mask], outcomes=answer.outcomes[mask])
