"""A small model, trained by Lightning and by hand, in one process or on the ranks of a test."""

import warnings
from contextlib import contextmanager, nullcontext

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

import keyrow as kr
from keyrow.integrations.lightning import Module
from tests import ranks
from tests.reference import contents

BATCHES = 5
QUIET = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
WORLDS = pytest.mark.parametrize("world", [1, 2])


def run_on(world, function, *args):
    """The result of rank 0."""
    return function(*args) if world == 1 else ranks.run(world, function, *args, timeout=120)[0]


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first():
    return not dist.is_initialized() or dist.get_rank() == 0


def new_loader(rows=8 * BATCHES, **options):
    """By default, the ranks together take the same 5 batches of 8 as one process."""
    data = {
        "user": [n * 7 % 23 for n in range(rows)],
        "tags": [[n % 5, n] for n in range(rows)],
        "label": [n % 3 for n in range(rows)],
    }
    columns = {"user": kr.Id(), "tags": kr.IdList(), "label": kr.Float()}
    options = {"batch_size": 8 // world_size(), "shuffle": True} | options
    return kr.Loader(data, columns=columns, **options)


class Model(Module):
    def __init__(self, dropout=0.25, interval="step", admit_after=1, **sharding):
        super().__init__(**sharding)
        self.save_hyperparameters()
        torch.manual_seed(0)
        tables = {"user": kr.Table(4, init=0.5, admit_after=admit_after), "tags": kr.Table(4)}
        self.emb = kr.Embeddings({name: kr.Feature(table) for name, table in tables.items()})
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 1))
        torch.manual_seed(1 + (not is_first()))

    def forward(self, batch):
        return self.head(self.emb(batch).concat())[:, 0].float()

    def loss(self, batch):
        return (self(batch) - batch["label"]).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        both = kr.optim.Combined(
            kr.optim.SGD(self, lr=0.3, momentum=0.5), torch.optim.Adam(self.parameters(), lr=0.05)
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(both, 0.9)
        return [both], [{"scheduler": scheduler, "interval": self.hparams.interval}]

    # Users override these without calling super().
    def setup(self, stage): ...
    def configure_callbacks(self): ...
    def on_save_checkpoint(self, checkpoint): ...
    def on_load_checkpoint(self, checkpoint): ...
    def on_train_epoch_start(self): ...


class Validated(Model):
    def validation_step(self, batch):
        self.log("loss", self.loss(batch) + 0 * torch.rand(()), batch_size=1, sync_dist=True)

    test_step = validation_step


class _Launched(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def new_trainer(*callbacks, plugins=(), **options):
    defaults = {
        "accelerator": "cpu",
        "devices": world_size(),
        "strategy": "ddp" if world_size() > 1 else "auto",
        "max_epochs": -1 if "max_steps" in options else 2,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
    }
    plugins = [*plugins, _Launched()] if world_size() > 1 else list(plugins)
    return lightning.Trainer(callbacks=list(callbacks), plugins=plugins, **defaults | options)


@contextmanager
def no_keyrow_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="keyrow")
        yield


def fitted(model, *callbacks, loader=new_loader, ckpt_path=None, validation=None, **options):
    with no_keyrow_warnings():
        new_trainer(*callbacks, **options).fit(model, loader(), validation, ckpt_path=ckpt_path)
    return model


def trained_by_hand(model, clip=None, accumulate=1, autocast=False, epochs=2):
    loader, wrapped = new_loader(), kr.shard(model)
    if world_size() > 1:
        wrapped = nn.parallel.DistributedDataParallel(model)
    [optimizer], [config] = model.configure_optimizers()
    for _ in range(epochs):
        for number, batch in enumerate(loader, 1):
            steps = number % accumulate == 0 or number == len(loader)
            with wrapped.no_sync() if world_size() > 1 and not steps else nullcontext():
                with torch.autocast("cpu", torch.bfloat16, autocast):
                    loss = (wrapped(batch) - batch["label"]).square().mean()
                (loss / accumulate).backward()
            if steps:
                if clip:
                    getattr(kr.optim, f"clip_grad_{clip}_")(model, 0.05)
                optimizer.step()
                optimizer.zero_grad()
                if config["interval"] == "step":
                    config["scheduler"].step()
        if config["interval"] == "epoch":
            config["scheduler"].step()
    return model


def weights(model):
    """The dense weights and this rank's rows, as plain numbers."""
    tables = {name: contents(getattr(model.emb, f"source_{name}")) for name in ("user", "tags")}
    return tables | {name: value.tolist() for name, value in model.head.state_dict().items()}


def all_weights(model):
    """The same with the rows of all ranks."""
    parts = [joint := weights(model)] * world_size()
    if world_size() > 1:
        dist.all_gather_object(parts, joint)
    rows = {name: {k: v for p in parts for k, v in p[name].items()} for name in ("user", "tags")}
    return joint | rows
