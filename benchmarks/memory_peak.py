"""The peak of anonymous memory during a block. The system's own peak also counts mapped files."""

import threading

from benchmarks.harness import memory_bytes


class PeakMemory:
    """After the `with` block, `added` is the peak over the start, and `transient` over the end.

    `total` is the peak itself.
    """

    def __enter__(self) -> "PeakMemory":
        self._start = self._peak = memory_bytes()
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        end = memory_bytes()
        peak = max(self._peak, end)
        self.total, self.added, self.transient = peak, peak - self._start, peak - end

    def _sample(self) -> None:
        while not self._done.wait(0.002):
            self._peak = max(self._peak, memory_bytes())
