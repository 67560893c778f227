"""Load a checkpoint: read and check everything on every rank, and only then change the model."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from keyrow import signals
from keyrow.checkpoint import dense, manifest
from keyrow.checkpoint.job import TrainingJob, check_names
from keyrow.checkpoint.random_state import random_state, set_random_state
from keyrow.checkpoint.reading import Checkpoint
from keyrow.checkpoint.restoring import restore
from keyrow.data.loader import Loader, check_state
from keyrow.disk import durable
from keyrow.errors import FormatError, InvalidValueError, StorageError
from keyrow.tables import claims


@dataclass
class _Loaded:
    """What was read and checked. `swaps` put the loader and tables in place, and cannot fail."""

    extra: Any
    dense: dict[str, Any]
    random: dict[str, Any] | None = None
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    swaps: list[Callable[[], None]] = field(default_factory=list)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    optimizers: Sequence[Optimizer] = (),
    loader: Loader | None = None,
) -> Any:
    """Load what `save` wrote, on any number of ranks, and give its `extra`.

    A saved optimizer that is not passed is skipped, with its state in the tables. So is a saved
    table whose place in the model holds a read-only source. Any other mismatch, and any damage, is
    an error that leaves everything as it was. With no finished checkpoint at `path`, that error is
    a `FileNotFoundError`. Ctrl-C leaves everything as it was too, or else takes effect at the end.
    """
    job, loaded = TrainingJob(model, optimizers, loader), []

    def read() -> str:
        job.refuse_pending("loaded")
        with Checkpoint(durable.local_path(path)) as checkpoint:
            loaded.append(_read(job, checkpoint))
            checkpoint.verify(job.peers.rank, job.peers.size)
        return checkpoint.chain[-1].name

    with signals.deferred():
        job.meet("load")
        if len(set(job.peers.agree(read))) > 1:
            raise StorageError(f"the ranks see different checkpoints at {path}; they must share it")
        with claims.changing(job.tables.values()):
            with ExitStack() as undo:
                job.peers.agree(lambda: _load_what_may_fail(job, loaded[0], undo))
                undo.pop_all()
            for swap in loaded[0].swaps:
                swap()
    return loaded[0].extra


def _load_what_may_fail(job: TrainingJob, loaded: _Loaded, undo: ExitStack) -> None:
    dense.load(job, loaded.dense, loaded.optimizer_states, undo)
    if loaded.random is not None:
        undo.callback(set_random_state, random_state())
        set_random_state(loaded.random)


def _read(job: TrainingJob, checkpoint: Checkpoint) -> _Loaded:
    contents, last = checkpoint.contents, checkpoint.chain[-1]
    loaded = _Loaded(*(checkpoint.tree(manifest.SHARED, name) for name in ("extra", "dense")))
    trained = {name: None for name in contents["tables"] if not job.holds_read_only_source(name)}
    check_names("tables", job.tables, trained)
    dense.check(job, loaded.dense)

    skipped = dict(enumerate(contents["optimizers"]))
    for optimizer in job.optimizers:
        number = _saved_twin(job.describe(optimizer), skipped)
        loaded.optimizer_states.append(checkpoint.tree(manifest.SHARED, f"optimizer{number}"))
        del skipped[number]
    if job.loader is not None:
        if contents["loader"] is None:
            raise InvalidValueError("the checkpoint was saved without a loader; leave loader out")
        check_state(job.loader, contents["loader"])
        loaded.swaps.append(partial(job.loader.load_state_dict, contents["loader"]))
    if job.peers.rank < last.world_size:
        loaded.random = checkpoint.tree(manifest.rank_file(job.peers.rank), "random")

    stateless = {
        n
        for each in skipped.values()
        if each["for_tables"]
        for group in each["trains"]
        for n in group
    }
    for name, table in job.tables.items():
        keep_state = f"{name}._anchor".lstrip(".") not in stateless
        try:
            restoration, is_exact = restore(table, checkpoint.parts(name), keep_state)
        except (InvalidValueError, FormatError) as error:
            raise type(error)(
                f"cannot load the table {name!r} of {checkpoint.folder}: {error}"
            ) from None
        if is_exact and (log := restoration.storage.changes):
            log.name_last_period(f"{last.name}/{name}")
        loaded.swaps.append(restoration.commit)
    return loaded


def _saved_twin(own: dict[str, Any], saved: dict[int, dict[str, Any]]) -> int:
    for number, other in saved.items():
        if other == own:
            return number
    listed = "; ".join(map(_in_words, saved.values())) or "no others"
    raise InvalidValueError(
        f"the checkpoint has no optimizer like {_in_words(own)}. It has {listed}. "
        "Leave an optimizer out to start it afresh."
    )


def _in_words(optimizer: dict[str, Any]) -> str:
    names = [name.removesuffix("._anchor") for group in optimizer["trains"] for name in group]
    shown = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
    return f"{optimizer['class']} over {len(optimizer['trains'])} group(s) of {shown}"
