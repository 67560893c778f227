"""Load a checkpoint: read and check everything on every rank, and only then change the model."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from keyrow.checkpoint import manifest
from keyrow.checkpoint.job import Job, check_names, set_random_state
from keyrow.checkpoint.reading import Checkpoint
from keyrow.checkpoint.restoring import restore
from keyrow.data.loader import Loader
from keyrow.errors import FormatError, InvalidValueError, StorageError
from keyrow.tables import files

Change = Callable[[], object]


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
    a `FileNotFoundError`.
    """
    job, changes, extra = Job(model, optimizers, loader), [], []
    with ExitStack() as stack:

        def prepare() -> str:
            job.refuse_pending()
            checkpoint = stack.enter_context(Checkpoint(files.local_path(path)))
            changes.extend(_changes(job, checkpoint))
            extra.append(checkpoint.tree(manifest.SHARED, "extra"))
            checkpoint.verify(job.team.rank, job.team.size)
            return checkpoint.chain[-1].name

        if len(set(job.team.agree(prepare))) > 1:
            raise StorageError(f"the ranks see different checkpoints at {path}; they must share it")
    for change in changes:
        change()
    return extra[0]


def _changes(job: Job, checkpoint: Checkpoint) -> list[Change]:
    contents, last = checkpoint.contents, checkpoint.chain[-1]
    dense = checkpoint.tree(manifest.SHARED, "dense")
    trained = {name: None for name in contents["tables"] if not job.holds_read_only_source(name)}
    check_names("tables", job.tables, trained)
    job.check_dense(dense)
    changes: list[Change] = [partial(job.load_dense, dense)]

    skipped = dict(enumerate(contents["optimizers"]))
    for optimizer in job.optimizers:
        number = _saved_twin(job.describe(optimizer), skipped)
        state = checkpoint.tree(manifest.SHARED, f"optimizer{number}")
        changes.append(partial(optimizer.load_state_dict, state))
        del skipped[number]
    if job.loader is not None:
        if contents["loader"] is None:
            raise InvalidValueError("the checkpoint was saved without a loader; leave loader out")
        job.loader._check_state(contents["loader"])
        changes.append(partial(job.loader.load_state_dict, contents["loader"]))
    if job.team.rank < last.world_size:
        state = checkpoint.tree(manifest.rank_file(job.team.rank), "random")
        changes.append(partial(set_random_state, state))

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
            log.saves[f"{last.name}/{name}"] = log.period - 1
        changes.append(restoration.commit)
    return changes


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
