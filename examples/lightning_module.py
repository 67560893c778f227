"""A rating model under Lightning, with clipping, accumulation, a scheduler and resuming.

    python examples/lightning_module.py [--checkpoints DIR] [--epochs N]
    python examples/lightning_module.py --devices 2

Run it again with more epochs, on any number of devices, and it goes on from its last checkpoint.
The ratings are made up.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

import keyrow as kr
from keyrow.integrations.lightning import Module

Batch = dict[str, Any]


class Ratings(Module):
    def __init__(self, dim: int = 16, lr: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.embeddings = kr.Embeddings(
            {name: kr.Feature(kr.Table(dim, init=0.1)) for name in ("user", "item")}
        )
        self.head = nn.Sequential(nn.Linear(2 * dim, 32), nn.ReLU(), nn.Linear(32, 1))

    def loss(self, batch: Batch) -> Tensor:
        scores = self.head(self.embeddings(batch).concat())[:, 0]
        return nn.functional.mse_loss(scores, batch["rating"])

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Batch) -> None:
        self.log("error", self.loss(batch), batch_size=len(batch["rating"]), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        both = kr.optim.Combined(
            kr.optim.RowwiseAdagrad(self, lr=self.lr), torch.optim.Adam(self.parameters(), 0.003)
        )
        return [both], [torch.optim.lr_scheduler.ExponentialLR(both, 0.9)]


def made_up_ratings(rows: int, seed: int, batch_size: int = 128, **options: Any) -> kr.Loader:
    random = np.random.default_rng(seed)
    users, items = random.integers(1000, size=rows), random.integers(300, size=rows)
    ratings = np.sin(users) + np.cos(items) + random.normal(0, 0.1, rows)
    return kr.Loader(
        {"user": users, "item": items, "rating": ratings},
        columns={"user": kr.Id(), "item": kr.Id(), "rating": kr.Float()},
        batch_size=batch_size,
        **options,
    )


def main(checkpoints: Path, epochs: int, devices: int) -> None:
    torch.manual_seed(0)
    trainer = Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=epochs,
        gradient_clip_val=1.0,
        accumulate_grad_batches=2,
        callbacks=[ModelCheckpoint(checkpoints, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    last = checkpoints / "last.ckpt"
    training, validation = made_up_ratings(12_800, 0, shuffle=True), made_up_ratings(2_560, 1)
    trainer.fit(Ratings(), training, validation, ckpt_path=last if last.exists() else None)
    if trainer.is_global_zero:
        # However many ranks have trained it, this model has all the rows.
        model = Ratings.load_from_checkpoint(last).eval()
        [ratings] = made_up_ratings(2_000, 2, batch_size=2_000, rank=0, world_size=1)
        print(f"Epoch {trainer.current_epoch}: squared error {model.loss(ratings):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoints", type=Path, default="lightning-checkpoints")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    main(arguments.checkpoints, arguments.epochs, arguments.devices)
