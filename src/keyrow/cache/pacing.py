"""When the next request may start. Times are those of `time.monotonic`."""

import logging
import math

from keyrow.cache.policy import EnrichmentPolicy

logger = logging.getLogger("keyrow.enrich")

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 1.0
# While a model is looking rows up, background fills take this share of one core.
_SHARE_OF_A_CORE = 0.25
_TRAINING_IDLE_S = 1.0
_LONGEST_REST_S = 0.25
_QUIET_S = 60.0


def backoff_s(failures: int) -> float:
    """The pause after this many failures in a row."""
    return min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF_S)


class Pacer:
    """The rate limit, the probing of a store that is down, and the giving way to training."""

    def __init__(self, policy: EnrichmentPolicy) -> None:
        self._rate = float(policy.max_ids_per_second or math.inf)
        # A tenth of a second's allowance at most, so that a slow rate is also a smooth one.
        self.batch_size = max(1, int(min(policy.batch_size, self._rate / 10)))
        self.failures = 0
        self.allowed_at = self.answered_at = self.looked_up_at = -math.inf
        self._probe_at = self._rested_at = -math.inf

    @property
    def held_until(self) -> float:
        """How long the rate limit holds requests back."""
        return self.allowed_at if self._rate < math.inf else -math.inf

    def background_at(self, now: float, hurried: bool) -> float:
        """When a background request may start; `hurried` if a thread is waiting for it."""
        training = not hurried and now < self.looked_up_at + _TRAINING_IDLE_S
        return max(self.allowed_at, self._probe_at, self._rested_at if training else -math.inf)

    def note_request(self, count: int, now: float) -> None:
        self.allowed_at = now + count / self._rate

    def note_work(self, started: float, cpu_s: float) -> None:
        due = max(self._rested_at, started) + cpu_s / _SHARE_OF_A_CORE
        self._rested_at = min(due, started + _LONGEST_REST_S)

    def note_answer(self, now: float) -> None:
        if self.failures:
            logger.info("The store answers again, after %d failed requests.", self.failures)
        self.failures, self.answered_at, self._probe_at = 0, now, -math.inf

    def note_failure(self, now: float) -> None:
        self.failures += 1
        self._probe_at = now + backoff_s(self.failures)


class Alarm:
    """Logs one warning for a spell of trouble, which ends after a quiet minute."""

    def __init__(self, message: str) -> None:
        self._message, self._last = message, -math.inf

    def ring(self, detail: object, now: float) -> None:
        if now - self._last > _QUIET_S:
            logger.warning(self._message, detail)
        self._last = now
