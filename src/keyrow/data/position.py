"""Where a loader stands: its epoch, and the batches that it has handed out."""

from typing import Any

import torch

from keyrow import signals
from keyrow.errors import UsageError


class Position:
    """A pass that is left early still ends its epoch, once the next pass begins."""

    # Whether the running pass hands its batches to a wrapper that keeps one back.
    is_read_ahead = False

    def __init__(self) -> None:
        # DataLoader workers change only their own copies, so they count their passes here: a tag
        # of the latest pass in the high half, and the number of passes in the low half.
        self._worker_passes = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        # For workers that outlive a pass: how often, and where, the loader was told to restart.
        self._restart = torch.zeros(3, dtype=torch.int64, device="cpu").share_memory_()
        self._in_worker, self._restarts_seen = False, 0
        self.move_to(0, 0)

    def move_to(self, epoch: int, taken: int) -> None:
        """Make the next pass start there."""
        with signals.deferred():
            self.epoch, self.taken = epoch, taken
            self.current_pass: object | None = None
            self.exhausted = self.is_read_ahead = False
            if not self._in_worker:
                self._worker_passes.zero_()

    def restart_at(self, epoch: int, taken: int) -> None:
        """Like `move_to`, for DataLoader workers too."""
        with signals.deferred():
            self.move_to(epoch, taken)
            if not self._in_worker:
                self._restarts_seen += 1
                self._restart.copy_(torch.tensor([self._restarts_seen, epoch, taken], device="cpu"))

    def begin_pass(self, worker: Any) -> object:
        """Start a pass, and give the token that is `current_pass` until another starts."""
        if self.current_pass is not None:
            self.move_to(self.epoch + 1, 0)
        restarts, epoch, taken = self._restart.tolist()
        if worker is not None and (not self._in_worker or restarts != self._restarts_seen):
            self._in_worker = True
            if restarts != self._restarts_seen:
                self._restarts_seen = restarts
                self.move_to(epoch, taken)
            if earlier := self._count_worker_pass(worker.seed - worker.id):
                self.move_to(self.epoch + earlier, 0)
        self.current_pass = object()
        return self.current_pass

    def next_batch(self) -> tuple[int, int]:
        """The epoch and the number of the batch after the last one handed out."""
        if self._worker_passes:
            raise UsageError(
                "DataLoader workers hand out this loader's batches, so it does not know its "
                "position; iterate over it directly, or call set_epoch() between epochs"
            )
        if self.is_read_ahead:
            raise UsageError(
                "Accelerate reads this loader a batch ahead, so within an epoch it does not know "
                "its position; leave it out of prepare(), or save between epochs"
            )
        return (self.epoch + 1, 0) if self.exhausted else (self.epoch, self.taken)

    def _count_worker_pass(self, base_seed: int) -> int:
        """The passes before this one. All its workers write the same word, so none need lock."""
        tag, passes = divmod(int(self._worker_passes), 1 << 32)
        if tag != base_seed % 2**31 or not passes:
            passes += 1
            self._worker_passes.fill_(base_seed % 2**31 << 32 | passes)
        return passes - 1
