"""What an exact resume needs beyond Lightning's own state: the loaders, and the random state."""

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from keyrow.checkpoint.random_state import random_state, set_random_state
from keyrow.data.loader import Loader
from keyrow.errors import InvalidValueError
from keyrow.integrations.lightning import progress, states
from keyrow.integrations.lightning.progress import Place
from keyrow.sharding.rank_group import RankGroup
from keyrow.tables.state import tables_in
from keyrow.torch_private import pytree

KEY = "keyrow"


class Resuming(Callback):
    """Gives loaders the trainer's epoch, as Lightning does samplers, and records where they are."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._first_epochs: list[tuple[Any, int]] | None = None  # when the trainer's epoch began
        self._placed: dict[Loader, int] = {}
        # What a checkpoint has brought, until training starts.
        self._place: Place | None = None
        self._loader_states: list[dict[str, Any] | None] = []
        self._random: dict[str, Any] | None = None
        # The random state from which a checkpoint taken now must go on, if it is not the present.
        self._after_step: dict[str, Any] | None = None
        self._before_validation: dict[str, Any] | None = None
        self._saves_within_steps, self._steps_before_batch = False, math.inf

    def begin_run(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._forget()
            self._saves_within_steps = any(
                isinstance(each, OnExceptionCheckpoint) or getattr(each, "save_on_exception", False)
                for each in trainer.checkpoint_callbacks
            )

    def record(self, trainer: Trainer, checkpoint: dict[str, Any], peers: RankGroup) -> Any:
        """keyrow's entry in a checkpoint. All ranks call this."""
        model, loop = trainer.lightning_module, checkpoint["loops"]["fit_loop"]
        has_stepped = trainer.global_step > self._steps_before_batch
        place = progress.place_in(loop, trainer.accumulate_grad_batches, has_stepped)
        if not model.automatic_optimization and not place.repeated and _has_pending(model):
            warnings.warn(
                "the gradients that training_step has accumulated are not in this checkpoint, so "
                "a resume from it loses them; save right after an optimizer step",
                stacklevel=1,
            )
        loaders = [
            _state_at(dataloader, epoch, place.batch, model)
            for dataloader, epoch in (self._first_epochs or () if place.batch else ())
        ]
        if all(isinstance(each, Loader) for each in _dataloaders(trainer) if _has_state(each)):
            progress.drop_loader_states(loop)  # they may be ahead of `place`
        random = (self._after_step if place.repeated else None) or self._before_validation
        return {
            "version": states.VERSION,
            **place._asdict(),
            "loaders": loaders or (self._loader_states if place.batch else []),
            "random": peers.gather(random or self._random or random_state()),
        }

    def resume(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Take up the entry of a checkpoint that Lightning is about to restore."""
        if (record := checkpoint.get(KEY)) is None:
            return
        states.check_version(record)
        place = Place(*(record[name] for name in Place._fields))
        # Where other loaders go on within an epoch is between them and Lightning.
        if record["loaders"] or place.repeated or not place.batch:
            is_automatic = trainer.lightning_module.automatic_optimization
            progress.move_to(checkpoint["loops"]["fit_loop"], place, is_automatic)
        self._place, self._loader_states = place, list(record["loaders"])
        self._first_epochs, self._random = None, None
        if trainer.global_rank < len(record["random"]):
            self._random = record["random"][trainer.global_rank]

    def place(self, trainer: Trainer, dataloader: Any) -> None:
        """Position a training loader, just before Lightning makes its iterator."""
        if self._random and self._place and not self._place.batch:
            # A DataLoader draws a seed for each iterator, which the next epoch had still to do.
            set_random_state(self._random)
            self._after_step, self._random = self._random, None
        self._after_step = self._after_step or self._random or random_state()
        if (loader := loader_in(dataloader)) is None:
            return
        self._placed[loader] = self._place.epoch if self._place else trainer.current_epoch
        loader.set_epoch(self._placed[loader])
        if self._place and self._place.batch:
            self._load_next_state(loader)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._place and not self._place.batch:
            self._random = random_state()  # other hooks of this name drew in the first run too

    def start_training(self, trainer: Trainer) -> None:
        """After all `on_train_start` hooks."""
        if self._loader_states:
            raise InvalidValueError(
                "the checkpoint was saved within an epoch of a keyrow.Loader that this run lacks. "
                "Pass the same loaders, or resume from the end of an epoch."
            )
        if self._place:
            _warn_of_differences(trainer, self._place)
            # Within an epoch, Lightning skips the hook in which this callback does its work.
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(trainer)
        if self._random:
            set_random_state(self._random)
        self._place = self._random = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in map(loader_in, _dataloaders(trainer)):
            # Workers and Lightning's prefetching may have begun the pass of one just placed.
            if loader is not None and self._placed.get(loader) != trainer.current_epoch:
                loader.set_epoch(trainer.current_epoch)
        self._first_epochs, self._placed = None, {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._steps_before_batch = trainer.global_step
        if self._first_epochs is None:  # only now, since the user's hooks may call `set_epoch`
            self._first_epochs = [
                (each, loader.epoch - batch_idx // max(len(loader), 1))
                for each in _dataloaders(trainer)
                if (loader := loader_in(each)) is not None
            ]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        every = trainer.accumulate_grad_batches
        if every == 1 and not self._saves_within_steps and not trainer.is_last_batch:
            self._after_step = None
        elif (batch_idx + 1) % every == 0 or trainer.is_last_batch:
            self._after_step = random_state()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A resume skips a validation that was due, so training must not depend on its draws."""
        before = self._before_validation = random_state()
        try:
            yield
        finally:
            set_random_state(before)
            self._before_validation = None

    def _load_next_state(self, loader: Loader) -> None:
        if not self._loader_states or (state := self._loader_states.pop(0)) is None:
            warnings.warn(
                "the checkpoint does not know this keyrow.Loader's place within the epoch, so the "
                "epoch's remaining steps take its first batches again. Give the Trainer the "
                "loader itself, without DataLoader workers, or save only at the end of an epoch.",
                stacklevel=1,
            )
            return
        try:
            loader.load_state_dict(state)
        except InvalidValueError as error:
            raise InvalidValueError(
                f"cannot resume within an epoch: {error}. Use a checkpoint from the end of an "
                "epoch, or start a new run with the module from load_from_checkpoint."
            ) from None


def _dataloaders(trainer: Trainer) -> list[Any]:
    return pytree.tree_leaves(trainer.train_dataloader)


def loader_in(dataloader: Any) -> Any:
    if isinstance(dataloader, DataLoader) and dataloader.batch_size is None:
        dataloader = dataloader.dataset
    return dataloader if isinstance(dataloader, Loader) else None


def _has_state(dataloader: Any) -> bool:
    return hasattr(dataloader, "load_state_dict")


def _state_at(dataloader: Any, epoch: int, batch: int, model: LightningModule) -> Any:
    """The loader itself may be further: by a batch that is fetched, or a step that is repeated."""
    if getattr(dataloader, "num_workers", 0):
        return None
    state = (loader := loader_in(dataloader)).state_dict()
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        return state  # a step takes any number of batches
    cycles, batch = divmod(batch, len(loader))  # a CombinedLoader repeats its shorter loaders
    return state | {"epoch": epoch + cycles, "batch": batch}


def _has_pending(model: LightningModule) -> bool:
    return any(table.has_pending for table in tables_in([model]))


def _warn_of_differences(trainer: Trainer, place: Place) -> None:
    model = trainer.lightning_module
    counts = any(table.waiting or table.limits["capacity"] for table in tables_in([model]))
    if place.repeated and (counts or any(map(_tracks_batches, model.modules()))):
        warnings.warn(
            f"the checkpoint was saved within a step, whose {place.repeated} batch(es) are "
            "repeated, so admission, eviction and batch norm see them twice. For an exact resume, "
            "save right after an optimizer step.",
            stacklevel=1,
        )
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        warnings.warn(
            "Lightning skips a step of ReduceLROnPlateau when it resumes, so this run may lower "
            "the learning rate later than an uninterrupted one",
            stacklevel=1,
        )


def _tracks_batches(module: Any) -> bool:
    return getattr(module, "track_running_stats", False)
