"""Ranks that act together, and fail together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from keyrow import errors
from keyrow.errors import InvalidTypeError, KeyrowError, RankError, UsageError
from keyrow.tables.state import TableState

T = TypeVar("T")

LOST_RANK = (
    "another rank has died, or did not make the same call in time. Restart the job from its last "
    "checkpoint."
)


class RankGroup:
    """The ranks of a process group or, without one, this process alone."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidTypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {group!r}"
            )
        self.group: Any = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    @classmethod
    def of(cls, group: Any = None) -> "RankGroup":
        """The ranks of `group`; by default, all ranks that are running."""
        running = dist.is_available() and dist.is_initialized()
        return cls(dist.group.WORLD if group is None and running else group)

    @classmethod
    def holding(cls, tables: Iterable[TableState]) -> "RankGroup | None":
        """The ranks over which these tables are sharded, if any is."""
        teams = {router.peers for table in tables if (router := table.distribution.router)}
        if len(teams) > 1:
            raise UsageError("the tables are sharded over different groups; handle each apart")
        return teams.pop() if teams else None

    def gather(self, value: T) -> list[T]:
        """Every rank's small value."""
        values = [value] * self.size
        if self.size > 1:
            with peer_errors():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """On rank 0, every rank's value, which may be large. The others get none."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with peer_errors():
                dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def agree(self, work: Callable[[], T], *, only: int | None = None) -> list[T]:
        """Every rank's `work()`, or that of the rank `only`. If one fails, all raise."""
        own: BaseException | None = None
        try:
            outcome = None, work() if only in (None, self.rank) else None
        except BaseException as error:
            own = error
            outcome = (_public_name(error), f"{error}" or repr(error)), None  # type: ignore[assignment]
        outcomes = self.gather(outcome)
        if own is not None:
            raise own
        for rank, (failure, _) in enumerate(outcomes):
            if failure is not None:
                raise getattr(errors, failure[0])(f"rank {rank} failed: {failure[1]}")
        return [result for _, result in outcomes]  # type: ignore[misc]

    def raise_together(self, failure: BaseException | None) -> None:
        """Raise this rank's failure, or else one of the same kind as another rank's."""

        def fail() -> None:
            if failure is not None:
                raise failure

        self.agree(fail)


@contextmanager
def peer_errors() -> Iterator[None]:
    """Name the usual cause of a failed collective."""
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"{LOST_RANK} ({error})") from error


def _public_name(error: BaseException) -> str:
    if not isinstance(error, KeyrowError):
        return RankError.__name__
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
