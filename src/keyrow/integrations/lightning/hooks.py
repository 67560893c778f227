"""Step in where a `Trainer` shards, saves and loads.

The module's own hooks would not do. Users override them, none comes between `configure_model` and
DDP, and none learns a checkpoint's path. So these wrap public methods of the trainer's strategy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from keyrow.integrations.lightning import folders, refusals, states
from keyrow.integrations.lightning.lockstep import Lockstep
from keyrow.integrations.lightning.resuming import KEY, Resuming, loader_in
from keyrow.optim.base import drop_gradients
from keyrow.sharding import shard
from keyrow.sharding.rank_group import RankGroup
from keyrow.tables.state import tables_in

Plain = Callable[..., Any]

_WRAPPED = (
    *("setup_environment", "setup", "process_dataloader", "on_train_start", "teardown"),
    *("lightning_module_state_dict", "save_checkpoint", "remove_checkpoint"),
    *("load_checkpoint", "load_model_state_dict"),
)


def attach(trainer: Trainer, model: LightningModule, sharding: dict[str, Any]) -> None:
    """Prepare `trainer` for a run with `model`."""
    hooks = vars(trainer.strategy).get("keyrow_hooks") or Hooks(trainer)
    hooks.model, hooks.sharding = model, sharding
    hooks.set_callbacks(present=True)


class Hooks:
    """A method that takes `plain` stands in for Lightning's of that name, which is `plain`."""

    model: LightningModule
    sharding: dict[str, Any]

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._strategy, self._resuming = trainer, trainer.strategy, Resuming()
        self._callbacks = Lockstep(), self._resuming
        vars(self._strategy)["keyrow_hooks"] = self
        validation = trainer.fit_loop.epoch_loop.val_loop
        for owner, name in (*((self._strategy, name) for name in _WRAPPED), (validation, "run")):
            setattr(owner, name, partial(self._call, owner, name, vars(owner).get(name)))

    def set_callbacks(self, present: bool) -> None:
        """They go first, before any that may wait for the other ranks."""
        every = self._trainer.callbacks  # type: ignore[attr-defined]
        others = [each for each in every if each not in self._callbacks]
        every[:] = [*self._callbacks, *others] if present else others

    def _call(self, owner: Any, name: str, own: Plain | None, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up only now, since a trainer that kept these methods could not be pickled.
        plain = own or partial(getattr(type(owner), name), owner)
        if self._trainer.lightning_module is self.model:
            return getattr(self, name)(plain, *args, **kwargs)
        # The trainer has gone on to a module that is not keyrow's.
        self.set_callbacks(present=False)
        return plain(*args, **kwargs)

    def setup_environment(self, plain: Plain) -> None:
        refusals.refuse_strategy(self._strategy, self.model, self.sharding.get("group"))
        refusals.refuse_averaging(self._trainer, self.model)
        self._resuming.begin_run(self._trainer)
        self._drop_gradients()
        plain()

    def setup(self, plain: Plain, trainer: Trainer) -> None:
        # The module may have made its tables since `setup_environment`.
        refusals.refuse_averaging(trainer, self.model)
        self._shard()
        refusals.refuse_remote_checkpoints(trainer, self.model)
        plain(trainer)

    def process_dataloader(self, plain: Plain, dataloader: Any) -> Any:
        if (loader := loader_in(dataloader)) is not None:
            refusals.warn_of_a_share(self._trainer, loader)
        if self._trainer.training:
            self._resuming.place(self._trainer, dataloader)
        return plain(dataloader)

    def on_train_start(self, plain: Plain) -> None:
        plain()
        self._resuming.start_training(self._trainer)

    def run(self, plain: Plain) -> Any:
        """Validation within `fit`."""
        with self._resuming.validating():
            return plain()

    def teardown(self, plain: Plain) -> None:
        plain()
        if self._strategy.is_global_zero:
            for callback in self._trainer.checkpoint_callbacks:
                folders.remove_if_link(getattr(callback, "last_model_path", ""))

    def lightning_module_state_dict(self, plain: Plain) -> dict[str, Any]:
        return states.for_the_file(self.model, plain)

    def save_checkpoint(
        self, plain: Plain, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        is_writer, has_folder = self._strategy.is_global_zero, states.needs_folder(self.model)
        if is_writer and folders.any_at(filepath):
            self._wait_for_writes()
        if has_folder:
            states.mark(checkpoint["state_dict"], folders.save(filepath, self.model))
        elif is_writer:
            folders.set_aside(filepath)
        if "optimizer_states" in checkpoint:
            checkpoint[KEY] = self._resuming.record(self._trainer, checkpoint, self._peers())
        plain(checkpoint, filepath, storage_options=storage_options)
        if is_writer and folders.set_aside_at(filepath):
            self._wait_for_writes()
            folders.remove_replaced(filepath)

    def remove_checkpoint(self, plain: Plain, filepath: Any) -> None:
        removes_folder = self._strategy.is_global_zero and folders.any_at(filepath)
        if removes_folder:
            self._wait_for_writes()
        plain(filepath)
        if removes_folder:
            folders.remove(filepath)

    def load_checkpoint(self, plain: Plain, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = plain(*args, **kwargs)
        if self._trainer.state.fn == "fit" and "optimizer_states" in checkpoint:
            self._resuming.resume(self._trainer, checkpoint)
        return checkpoint

    def load_model_state_dict(self, plain: Plain, *args: Any, **kwargs: Any) -> None:
        self._drop_gradients()
        self._shard()  # first, so that a rank reads only its own rows
        with states.read_from(self._trainer.ckpt_path):
            plain(*args, **kwargs)

    def _shard(self) -> None:
        if isinstance(self._strategy, DDPStrategy):
            shard(self.model, **self.sharding)

    def _peers(self) -> RankGroup:
        return RankGroup.of() if self._trainer.world_size > 1 else RankGroup()

    def _drop_gradients(self) -> None:
        """What a run that failed has left. Lightning does the same for dense parameters."""
        drop_gradients(list(tables_in([self.model])))

    def _wait_for_writes(self) -> None:
        """A folder may go only once no file that needs it is there, or still to come."""
        io: Any = self._strategy.checkpoint_io
        while io is not None:
            if isinstance(io, AsyncCheckpointIO):
                io.teardown()  # it starts its thread again for the next save
            io = getattr(io, "checkpoint_io", None)
