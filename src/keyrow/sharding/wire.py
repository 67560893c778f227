"""The two collectives of a step. Both take any number of tables at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.errors import UsageError
from keyrow.kernels.cpu.rows import copy_blocks
from keyrow.sharding.team import Team, peer_errors

_ANNOUNCED_WORDS = 1024
_WORD, _WORDS_A_LINE = 4, 16


class Wire:
    def __init__(self, team: Team) -> None:
        self._team, self._buffers = team, Buffers(keep=16)

    def announce(self, purpose: int, words: np.ndarray) -> list[np.ndarray]:
        """Send row r of an int64 matrix to rank r, and give each rank's row for this one.

        The message has a fixed size, so ranks that are at different calls can still tell each
        other so. Only what does not fit takes a second collective.
        """
        size, room = self._team.size, _ANNOUNCED_WORDS - 2
        sent = np.zeros((size, _ANNOUNCED_WORDS), np.int64)
        sent[:, :2] = purpose, words.shape[1]
        sent[:, 2 : 2 + words.shape[1]] = words[:, :room]
        heard = np.empty_like(sent)
        self._all_to_all(torch.from_numpy(heard), torch.from_numpy(sent))
        if (astray := heard[:, 0] != purpose).any():
            raise UsageError(
                f"ranks {self._team.rank} and {astray.argmax()} are at different calls. Every rank "
                "must make the same lookups, in the same mode, and the same steps, in one order."
            )
        lengths = heard[:, 1].tolist()
        rows = heard[:, 2:]
        if (extra := max(lengths) - room) > 0:
            sent, heard = np.zeros((2, size, extra), np.int64)
            sent[:, : max(words.shape[1] - room, 0)] = words[:, room:]
            self._all_to_all(torch.from_numpy(heard), torch.from_numpy(sent))
            rows = np.concatenate([rows, heard], axis=1)
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def exchange(
        self, parts: Mapping[int, Any], sent: np.ndarray, received: np.ndarray, device: torch.device
    ) -> tuple[Tensor, list[int]]:
        """Deal many arrays out to the ranks in one all-to-all, and gather each one's pieces again.

        Part k is contiguous, and has `sent[k, r]` words of four bytes for rank r, in rank order;
        `received[k, r]` come from rank r. Gives all that arrived as float32 words, and the place
        at which each part starts in it.
        """
        if device.type == "cpu":
            return self._exchange_on_host(parts, sent, received)
        return self._exchange_on_device(parts, sent, received, device)

    def _exchange_on_host(
        self, parts: Mapping[int, Any], sent: np.ndarray, received: np.ndarray
    ) -> tuple[Tensor, list[int]]:
        rank, bases = self._team.rank, np.zeros(len(sent), np.int64)
        for number, part in parts.items():
            bases[number] = part.data_ptr() if isinstance(part, Tensor) else address_of(part)
        padded = -(-received.sum(1) // _WORDS_A_LINE) * _WORDS_A_LINE
        starts = padded.cumsum() - padded
        result = self._buffers.tensor((int(padded.sum()),), torch.float32)
        sources = bases[:, None] + _WORD * (sent.cumsum(1) - sent)
        targets = result.data_ptr() + _WORD * (starts[:, None] + received.cumsum(1) - received)
        # A rank's own pieces go straight to their places.
        _copy(sources[:, rank], targets[:, rank], sent[:, rank])
        outgoing, incoming = sent.T.copy(), received.T.copy()
        outgoing[rank] = incoming[rank] = 0
        outbox, inbox = (
            self._buffers.tensor((int(sizes.sum()),), torch.float32)
            for sizes in (outgoing, incoming)
        )
        _copy(sources.T, _places_in(outbox, outgoing), outgoing)
        self._all_to_all(inbox, outbox, incoming.sum(1).tolist(), outgoing.sum(1).tolist())
        _copy(_places_in(inbox, incoming), targets.T, incoming)
        return result, starts.tolist()

    def _exchange_on_device(
        self, parts: Mapping[int, Tensor], sent: np.ndarray, received: np.ndarray, device: Any
    ) -> tuple[Tensor, list[int]]:
        nothing, ranks = torch.empty(0, dtype=torch.float32, device=device), range(self._team.size)
        pieces = [parts[number].view(-1).split(sent[number].tolist()) for number in sorted(parts)]
        outbox = torch.cat([nothing, *(part[rank] for rank in ranks for part in pieces)])
        if "nccl" not in dist.get_backend(self._team.group):
            outbox = outbox.cpu()
        inbox = outbox.new_empty(int(received.sum()))
        self._all_to_all(inbox, outbox, received.sum(0).tolist(), sent.sum(0).tolist())
        totals = received.sum(1)
        filled = received[totals > 0]
        arrived = inbox.to(device).split(filled.T.ravel().tolist()) if len(filled) else ()
        ordered = [arrived[rank * len(filled) + k] for k in range(len(filled)) for rank in ranks]
        return torch.cat([nothing, *ordered]), (totals.cumsum() - totals).tolist()

    def _all_to_all(
        self,
        inbox: Tensor,
        outbox: Tensor,
        arriving: list[int] | None = None,
        leaving: list[int] | None = None,
    ) -> None:
        with peer_errors():
            dist.all_to_all_single(inbox, outbox, arriving, leaving, group=self._team.group)


def _places_in(box: Tensor, sizes: np.ndarray) -> np.ndarray:
    return box.data_ptr() + _WORD * (sizes.cumsum().reshape(sizes.shape) - sizes)


def _copy(sources: np.ndarray, targets: np.ndarray, words: np.ndarray) -> None:
    some = words > 0
    copy_blocks(int(some.sum()), sources[some], targets[some], _WORD * words[some], grain=1)
