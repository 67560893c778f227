"""The counters of Lightning's loops, as a checkpoint stores them.

From some moments Lightning resumes a batch or an epoch off: after an epoch's last batch, after
`max_steps`, within a step. It does resume exactly from between two batches and from between two
epochs, so a checkpoint is put into one of those two forms when it is loaded.
"""

from typing import Any, NamedTuple

_EPOCHS, _BATCHES = "epoch_progress", "epoch_loop.batch_progress"
_OPTIMIZATION = "epoch_loop.automatic_optimization.optim_progress"
_VALIDATION = "epoch_loop.val_loop.batch_progress"


class Place(NamedTuple):
    """Training goes on with `batch` of `epoch`. It had begun `repeated` batches from there on."""

    epoch: int
    batch: int
    repeated: int


def place_in(loop: dict[str, Any], batches_a_step: int, has_stepped: bool) -> Place:
    """The place after the last whole step, which the batch in hand may have made."""
    epochs, batches = loop[_EPOCHS]["current"], loop[_BATCHES]["current"]
    done = batches["started" if has_stepped else "processed"]
    is_over = loop[_BATCHES]["is_last_batch"] and done == batches["ready"]
    if is_over or not epochs["started"]:
        return Place(epochs["started"], 0, 0)
    batch = done - done % batches_a_step
    return Place(epochs["started"] - 1, batch, max(batches["started"] - batch, 0))


def move_to(loop: dict[str, Any], place: Place, is_automatic: bool) -> None:
    """Set the counters to what they are when the batch before `place` is over and done with."""
    batches = loop[_BATCHES]
    total = batches["total"]["processed"]
    if place.batch or place.repeated:
        total -= batches["current"]["processed"] - place.batch
    loop[_BATCHES] = _counters(total, place.batch)
    loop[_VALIDATION] = _counters(loop[_VALIDATION]["total"]["completed"], 0)
    begun = place.epoch + bool(place.batch)
    epochs = _all_at(place.epoch) | {"ready": begun, "started": begun}
    loop[_EPOCHS] = {"total": epochs, "current": dict(epochs)}
    # The step under which loggers file their values, which lags while a batch's hooks run.
    steps = loop[_OPTIMIZATION]["optimizer"]["step"]["total"]["completed"]
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = steps if is_automatic else total


def drop_loader_states(loop: dict[str, Any]) -> None:
    """Remove what Lightning has saved of the loaders that have a `state_dict`."""
    loop["state_dict"].pop("combined_loader", None)


def _counters(total: int, current: int) -> dict[str, Any]:
    return {"total": _all_at(total), "current": _all_at(current), "is_last_batch": False}


def _all_at(count: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), count)
