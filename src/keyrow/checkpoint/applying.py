"""Read and check a checkpoint on every rank, and only then change the job, wholly or not at all."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from keyrow import signals
from keyrow.checkpoint import dense
from keyrow.checkpoint.job import TrainingJob
from keyrow.checkpoint.random_state import random_state, set_random_state
from keyrow.checkpoint.reading import Checkpoint
from keyrow.disk import durable
from keyrow.errors import InvalidValueError, StorageError
from keyrow.tables import claims


@dataclass
class Loaded:
    """What was read and checked. `swaps` put the loader and tables in place, and cannot fail."""

    # For the caller.
    result: Any = None
    # What must be the same on all ranks, which would otherwise train apart.
    choices: Any = None
    dense: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] | None = None
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    swaps: list[Callable[[], None]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def apply(
    job: TrainingJob,
    path: str | os.PathLike[str],
    purpose: str,
    read: Callable[[Checkpoint], Loaded],
) -> Any:
    """Put in place what `read` gives, and give its result. Public functions call this directly."""
    loaded = Loaded()

    def read_all() -> tuple[str, Any]:
        nonlocal loaded
        job.refuse_pending("loaded")
        with Checkpoint(durable.local_path(path)) as checkpoint:
            loaded = read(checkpoint)
        for message in loaded.warnings:  # before any change, since a filter may make it an error
            warnings.warn(message, stacklevel=5)
        return checkpoint.chain[-1].name, loaded.choices

    with signals.deferred():
        job.meet(purpose)
        saves, choices = zip(*job.peers.agree(read_all), strict=True)
        if len(set(saves)) > 1:
            raise StorageError(f"the ranks see different checkpoints at {path}; they must share it")
        if any(other != loaded.choices for other in choices):
            raise InvalidValueError(
                f"the ranks would load different parts of {path}; give all of them the same model "
                f"and the same arguments to {purpose}"
            )
        with claims.changing(job.tables.values()):
            with ExitStack() as undo:
                job.peers.agree(lambda: _load_what_may_fail(job, loaded, undo))
                undo.pop_all()
            for swap in loaded.swaps:
                swap()
    return loaded.result


def _load_what_may_fail(job: TrainingJob, loaded: Loaded, undo: ExitStack) -> None:
    dense.load(job, loaded.dense, loaded.optimizer_states, undo)
    if loaded.random is not None:
        undo.callback(set_random_state, random_state())
        set_random_state(loaded.random)
