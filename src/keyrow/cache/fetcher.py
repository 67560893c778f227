"""The threads that carry a cache's requests to its store, and the lock around its state.

Workers serve themselves. One is always kept free, and gives up on any request that outlives its
deadline, so a store that ignores its timeout holds up neither a read nor other requests. Workers
never call torch: a daemon thread that is inside it when Python exits aborts the process.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from keyrow import forking, signals
from keyrow.cache.client import Answer, Client
from keyrow.cache.pacing import backoff_s
from keyrow.cache.pending_read import PendingRead
from keyrow.cache.policy import EnrichmentPolicy
from keyrow.cache.state import CacheState, StoreRequest
from keyrow.errors import StoreTimeoutError, UsageError
from keyrow.stores.store import store_error

# Time for a store that keeps its deadline to say so itself, and to hand over what it did get.
_GRACE_S = 0.1
_CLOSING_WAIT_S = 0.5
# Signals are deferred while the state is locked, so a caller that waits unlocks it this often.
_LONGEST_WAIT_S = 0.05


class Fetcher:
    """Runs a `CacheState`. Whoever touches the state does so inside `locked_state`."""

    def __init__(self, state: CacheState, client: Client, policy: EnrichmentPolicy) -> None:
        self.state, self._client, self._policy = state, client, policy
        self._allowance_s = client.timeout_s + _GRACE_S
        # Room for as many abandoned calls as live ones, and for the worker that stays free.
        self._max_workers = 2 * policy.max_in_flight + 1
        self._closed = False
        self._lock = threading.RLock()
        self._start_over()
        forking.watch(self, self._lock, Fetcher._after_fork)

    def _start_over(self) -> None:
        self._work, self._progress = (threading.Condition(self._lock) for _ in range(2))
        self._workers: list[threading.Thread] = []
        self._busy: set[threading.Thread] = set()
        self._deadlines: dict[StoreRequest, float] = {}
        self._pauses: dict[object, int] = {}
        self._waiters = 0

    def _after_fork(self) -> None:
        self._start_over()
        self.state.forget_requests()
        self._client.forget_connection()

    @contextmanager
    def locked_state(self, *, even_if_closed: bool = False) -> Iterator[CacheState]:
        """Lock the state, and afterwards start whatever has become due."""
        with signals.deferred(), self._lock:
            if not even_if_closed:
                self._check_open()
            yield self.state
            self._wake_worker()

    def await_read(self, read: PendingRead) -> None:
        """Wait until a read, which is among the pending ones, has all its answers."""
        attempts = self._policy.retries + 1
        patience_s = attempts * self._allowance_s + sum(map(backoff_s, range(1, min(attempts, 99))))
        started, pacer, is_over = time.monotonic(), self.state.pacer, False
        try:
            while not is_over:
                with self.locked_state():
                    # Time spent behind the rate limit, or behind others' answers, is no fault.
                    deadline = max(started, pacer.answered_at, pacer.held_until) + patience_s
                    if not read.is_over and not self._await_progress(deadline):
                        read.error = self._client.failure(0).error
                    is_over = read.is_over
        finally:
            with self.locked_state(even_if_closed=True) as state:
                state.reads = [each for each in state.reads if each is not read]
        if error := read.error:
            # Several threads may be told of one failure, and each needs a traceback of its own.
            raise type(error)(*error.args) from error.__cause__

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            with self.locked_state() as state:
                if not len(state.queue):
                    return
                if state.queue.queued and threading.get_ident() in self._pauses.values():
                    raise UsageError("wait() inside paused() would never return; call it after")
                self._waiters += 1
                try:
                    if not self._await_progress(deadline):
                        raise StoreTimeoutError(
                            f"{len(state.queue):,} ids are still queued or in flight after "
                            f"timeout_s={timeout_s:g}"
                        )
                finally:
                    self._waiters -= 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        pause = object()
        try:
            with self.locked_state():
                self._pauses[pause] = threading.get_ident()
            yield
            self._resume(pause)
        except BaseException:  # not `finally`, which a signal could cut short with no second try
            self._resume(pause)
            raise

    def stop(self) -> None:
        """Tell the workers to end. This never blocks, so the garbage collector may call it."""
        with signals.deferred():
            self._closed = True
            if self._lock.acquire(blocking=False):
                self._work.notify_all()
                self._progress.notify_all()
                self._lock.release()

    def close(self) -> None:
        """End the workers. One that is stuck inside the store ends when its call returns."""
        with self.locked_state(even_if_closed=True):
            self.stop()
            workers, busy = list(self._workers), set(self._busy)
        deadline = time.monotonic() + _CLOSING_WAIT_S
        for worker in workers:
            if worker is not threading.current_thread():
                worker.join(max(deadline - time.monotonic(), 0) if worker in busy else None)

    def _await_progress(self, deadline: float) -> bool:
        """Wait a little, inside `locked_state`; false if the deadline has passed."""
        if (left := deadline - time.monotonic()) > 0:
            self._wake_worker()
            self._progress.wait(min(left, _LONGEST_WAIT_S))
        return left > 0

    def _resume(self, pause: object) -> None:
        # Held answers are filed here, since the next pause may begin before a worker wakes.
        with self.locked_state(even_if_closed=True) as state:
            self._pauses.pop(pause, None)
            if not self._pauses and not self._closed:
                state.file_held(time.monotonic())

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("this cache is closed; make a new one")

    def _outlook(self, now: float) -> tuple[float, bool, bool] | None:
        """The arguments of the state's `next_request`, or None if no request may start."""
        flying = len(self._deadlines)
        if flying >= self._policy.max_in_flight or len(self._busy) + 1 >= self._max_workers:
            return None
        # A store that is down gets one probe at a time.
        background = not self._pauses and not (self.state.pacer.failures and flying)
        return now, background, self._waiters > 0

    def _next_request_at(self, now: float) -> float:
        outlook = self._outlook(now)
        return self.state.next_request_at(*outlook) if outlook else math.inf

    def _wake_worker(self) -> None:
        if not self._closed and self._next_request_at(time.monotonic()) < math.inf:
            self._keep_one_free()
            self._work.notify()

    def _keep_one_free(self) -> None:
        if len(self._workers) == len(self._busy):
            worker = threading.Thread(target=self._serve, name="keyrow-fetcher", daemon=True)
            worker.start()
            self._workers.append(worker)

    def _serve(self) -> None:
        while request := self._await_request():
            started, cpu_s = time.monotonic(), time.thread_time()
            answer = self._client.ask(request.entries.ids, request.entries.keys)
            with self._lock:
                self._busy.remove(threading.current_thread())
                if request in self._deadlines and not self._closed:
                    self._settle(request, answer)
                    self.state.pacer.note_work(started, time.thread_time() - cpu_s)

    def _await_request(self) -> StoreRequest | None:
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                for late in [each for each, due in self._deadlines.items() if due <= now]:
                    self._settle(late, self._client.failure(late.entries.size))
                outlook = self._outlook(now)
                if outlook and (request := self.state.next_request(*outlook)):
                    self._deadlines[request] = now + self._allowance_s
                    self._busy.add(threading.current_thread())
                    self._keep_one_free()
                    self._wake_worker()
                    return request
                # No request that starts during this wait can be overdue before it ends.
                wake_at = [now + self._allowance_s, self._next_request_at(now)]
                self._work.wait(min(*wake_at, *self._deadlines.values()) - now)
        return None

    def _settle(self, request: StoreRequest, answer: Answer) -> None:
        del self._deadlines[request]
        try:
            self.state.settle(request, answer, time.monotonic(), paused=bool(self._pauses))
        except Exception as error:  # no memory for the rows, which must not end the worker
            self.state.count(self._client.failure(1, store_error(self, error)), time.monotonic())
        is_idle = not len(self.state.queue) or self._pauses
        # A read leaves here, since its caller may have been interrupted and never come back.
        reads = [each for each in self.state.reads if not each.is_over]
        if is_idle or len(reads) < len(self.state.reads):
            self.state.reads = reads
            self._progress.notify_all()
