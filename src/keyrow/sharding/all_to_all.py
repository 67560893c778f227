"""The two collectives of a step. Both take any number of tables at once."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from keyrow import signals
from keyrow.buffers import Buffers, address_of
from keyrow.errors import RankError, UsageError
from keyrow.kernels.cpu.rows import copy_blocks
from keyrow.sharding.rank_group import RankGroup, peer_errors
from keyrow.sharding.transports import GlooTransport, SharedMemoryTransport

_ANNOUNCED_WORDS = 1024
_WORD, _WORDS_A_LINE = 4, 16


class AllToAll:
    def __init__(self, peers: RankGroup, timeout_s: float) -> None:
        self._peers, self._buffers = peers, Buffers(keep=16)
        self._transport = SharedMemoryTransport.among(peers, timeout_s) or GlooTransport(peers)
        self._process, self._failure = os.getpid(), ""

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A block of exchanges that the other ranks count on, so signals wait for its end.

        After an exception in it, nobody knows which message is the next. So all work is then
        refused, rather than one kind of message taken for another.
        """
        if os.getpid() != self._process:
            raise UsageError("a forked process cannot stand in for a rank of a sharded table")
        if self._failure:
            raise RankError(
                f"rank {self._peers.rank} is out of step with the others, since an exchange was "
                f"interrupted by {self._failure}. Restart the job from its last checkpoint."
            )
        with signals.deferred():
            try:
                yield
            except BaseException as error:
                self._failure = repr(error)
                raise

    def announce(self, purpose: int, words: np.ndarray) -> list[np.ndarray]:
        """Send row r of an int64 matrix to rank r, and give each rank's row for this one.

        The message has a fixed size, so ranks that are at different calls can still tell each
        other so. Only what does not fit takes a second collective. The caller defers signals.
        """
        size, room = self._peers.size, _ANNOUNCED_WORDS - 2
        sent = np.zeros((size, _ANNOUNCED_WORDS), np.int64)
        sent[:, :2] = purpose, words.shape[1]
        sent[:, 2 : 2 + words.shape[1]] = words[:, :room]
        with self.in_step():
            heard = self._swap_rows(sent)
        if (astray := heard[:, 0] != purpose).any():
            raise UsageError(
                f"ranks {self._peers.rank} and {astray.argmax()} are at different calls. Each rank "
                "must make the same lookups, in the same mode, and the same steps and saves, in "
                "one order. A signal interrupts the ranks at different moments, so let its handler "
                "only set a flag, on which all ranks agree after a step."
            )
        lengths = heard[:, 1].tolist()
        rows = heard[:, 2:]
        if (extra := max(lengths) - room) > 0:
            sent = np.zeros((size, extra), np.int64)
            sent[:, : max(words.shape[1] - room, 0)] = words[:, room:]
            with self.in_step():
                rows = np.concatenate([rows, self._swap_rows(sent)], axis=1)
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def exchange(
        self, parts: Mapping[int, Any], sent: np.ndarray, received: np.ndarray, device: torch.device
    ) -> tuple[Tensor, list[int]]:
        """Deal many arrays out to the ranks in one all-to-all, and gather each one's pieces again.

        Part k is contiguous, and has `sent[k, r]` words of four bytes for rank r, in rank order;
        `received[k, r]` come from rank r. Gives all that arrived as float32 words, and the place
        at which each part starts in it.
        """
        with self.in_step():
            if device.type == "cpu":
                return self._exchange_on_host(parts, sent, received)
            return self._exchange_on_device(parts, sent, received, device)

    def _exchange_on_host(
        self, parts: Mapping[int, Any], sent: np.ndarray, received: np.ndarray
    ) -> tuple[Tensor, list[int]]:
        bases = np.zeros(len(sent), np.int64)
        for number, part in parts.items():
            bases[number] = part.data_ptr() if isinstance(part, Tensor) else address_of(part)
        padded = -(-received.sum(1) // _WORDS_A_LINE) * _WORDS_A_LINE
        starts = padded.cumsum() - padded
        result = self._buffers.tensor((int(padded.sum()),), torch.float32)
        sources = bases[:, None] + _WORD * (sent.cumsum(1) - sent)
        targets = result.data_ptr() + _WORD * (starts[:, None] + received.cumsum(1) - received)
        self._carry(sources.T, _WORD * sent.T, targets.T, _WORD * received.T)
        return result, starts.tolist()

    def _swap_rows(self, sent: np.ndarray) -> np.ndarray:
        heard, sizes = np.empty_like(sent), np.full((len(sent), 1), sent.strides[0])
        places = sizes.cumsum(0) - sizes
        self._carry(address_of(sent) + places, sizes, address_of(heard) + places, sizes.copy())
        return heard

    def _carry(
        self, sources: np.ndarray, leaving: np.ndarray, targets: np.ndarray, arriving: np.ndarray
    ) -> None:
        """Addresses and sizes in bytes, a row for each rank. This rank's own go straight across."""
        rank = self._peers.rank
        _copy(sources[rank], targets[rank], leaving[rank])
        leaving[rank] = arriving[rank] = 0
        _copy(sources, _places_from(self._transport.outbox(leaving.sum(1)), leaving), leaving)
        _copy(_places_from(self._transport.deliver(arriving.sum(1)), arriving), targets, arriving)

    def _exchange_on_device(
        self, parts: Mapping[int, Tensor], sent: np.ndarray, received: np.ndarray, device: Any
    ) -> tuple[Tensor, list[int]]:
        nothing, ranks = torch.empty(0, dtype=torch.float32, device=device), range(self._peers.size)
        pieces = [parts[number].view(-1).split(sent[number].tolist()) for number in sorted(parts)]
        outbox = torch.cat([nothing, *(part[rank] for rank in ranks for part in pieces)])
        if "nccl" not in dist.get_backend_config(self._peers.group):
            outbox = outbox.cpu()
        inbox = outbox.new_empty(int(received.sum()))
        with peer_errors():
            splits = received.sum(0).tolist(), sent.sum(0).tolist()
            dist.all_to_all_single(inbox, outbox, *splits, group=self._peers.group)
        totals = received.sum(1)
        filled = received[totals > 0]
        arrived = inbox.to(device).split(filled.T.ravel().tolist()) if len(filled) else ()
        ordered = [arrived[rank * len(filled) + k] for k in range(len(filled)) for rank in ranks]
        return torch.cat([nothing, *ordered]), (totals.cumsum() - totals).tolist()


def _places_from(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return starts[:, None] + sizes.cumsum(1) - sizes


def _copy(sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> None:
    some = sizes > 0
    sizes = sizes[some]
    copy_blocks(len(sizes), sources[some], targets[some], sizes, grain=1)
