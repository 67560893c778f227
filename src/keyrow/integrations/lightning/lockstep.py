"""Ranks with different numbers of batches, which would wait for each other without a word.

One would wait in a lookup, on keyrow's process group, and the other in a collective of Lightning's.
"""

from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule, Trainer

from keyrow.errors import UsageError
from keyrow.tables.state import tables_in


class Lockstep(Callback):
    """The ranks meet before an evaluation, and after each loop, for data of unknown length."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sanity = trainer.sanity_checking
        _meet(pl_module, trainer.num_sanity_val_batches if sanity else trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _meet(pl_module, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _meet(pl_module, trainer.num_predict_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _meet(pl_module)

    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_epoch_end


def _meet(model: LightningModule, batches_to_come: Sequence[float] = ()) -> None:
    for router in {table.distribution.router for table in tables_in([model])}:
        try:
            if router:
                router.meet(f"{sum(batches_to_come)} batches to come")
        except UsageError as error:
            raise UsageError(
                "the ranks have different numbers of batches, but each lookup in a sharded table "
                "needs them all. Use a keyrow.Loader, or give the DataLoader a "
                "torch.utils.data.DistributedSampler of your own, which repeats rows to even out."
            ) from error
