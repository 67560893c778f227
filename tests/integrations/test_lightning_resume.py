import csv
from datetime import timedelta

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import keyrow as kr
from tests.integrations.lightning_jobs import (
    QUIET,
    WORLDS,
    Model,
    Validated,
    all_weights,
    fitted,
    new_loader,
    new_trainer,
    run_on,
    weights,
)

pytestmark = QUIET


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def wrapped(**options):
    return DataLoader(new_loader(), batch_size=None, **options)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return new_loader()


class Estimating(Model):
    """Makes Lightning set the loader up before it has restored its loops."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 10
        return super().configure_optimizers()


class Drawing(Model):
    def on_train_start(self):
        torch.rand(3)

    def on_train_epoch_start(self):
        torch.rand(3)
        self.trainer.train_dataloader.set_epoch(10 + self.current_epoch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"label": batch["label"] + torch.rand(())}


class OfTwo(Model):
    def training_step(self, batch):
        return self.loss(batch["long"]) + self.loss(batch["short"])


class Scheduled(Model):
    def configure_callbacks(self):
        return GradientAccumulationScheduler({0: 2, 1: 3})


def two_loaders():
    return CombinedLoader({"long": new_loader(), "short": new_loader(16)}, "max_size_cycle")


def counting():
    return Model(interval="epoch", admit_after=2)


STEPS, EPOCHS = {"every_n_train_steps": 1}, {}
CASES = {
    "steps": (counting, STEPS, {}),
    "epochs": (counting, EPOCHS, {"max_epochs": 3}),
    "max_steps": (Model, STEPS, {"max_steps": 8}),
    "epochs under max_steps": (counting, EPOCHS, {"max_steps": 12}),
    "accumulation": (Model, STEPS, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "scheduled accumulation": (Scheduled, STEPS, {}),
    "validation at the end": (Validated, STEPS, {"validation": True}),
    "validation between": (Validated, EPOCHS, {"validation": True, "val_check_interval": 2}),
    "validation within a step": (
        Validated,
        EPOCHS,
        {"validation": True, "val_check_interval": 3, "accumulate_grad_batches": 2},
    ),
    "limit": (Model, STEPS, {"limit_train_batches": 3}),
    "DataLoader": (Validated, STEPS, {"loader": wrapped, "validation": True}),
    "DataModule": (Model, STEPS, {"loader": Data, "reload_dataloaders_every_n_epochs": 1}),
    "early setup": (Estimating, STEPS, {}),
    "hooks that draw": (Drawing, STEPS, {}),
    "two loaders": (OfTwo, STEPS, {"loader": two_loaders}),
}
ON_RANKS = ["steps", "epochs", "accumulation", "validation within a step", "DataLoader"]


def resume_from_each(case, folder):
    new_model, when, options = CASES[case]
    options = options | ({"validation": wrapped()} if "validation" in options else {})
    expected = weights(fitted(new_model(), saving(folder, **when), **options))
    paths = sorted(folder.glob("*.ckpt"))
    assert len(paths) >= 2
    resumed = {path.name: weights(fitted(new_model(), ckpt_path=path, **options)) for path in paths}
    assert [name for name in resumed if resumed[name] != expected] == []


@pytest.mark.parametrize(
    ("world", "case"), [*((1, case) for case in CASES), *((2, case) for case in ON_RANKS)]
)
def test_a_resume_from_any_checkpoint_equals_the_uninterrupted_run(world, case, tmp_path):
    run_on(world, resume_from_each, case, tmp_path)


def stop_again_and_again(folder, when, options):
    expected = weights(fitted(Model(), max_steps=8, **options))
    for steps in 2, 3, 5, 6, 7, 8:
        last, path = ModelCheckpoint(folder, save_last=True, **when), "last" if steps > 2 else None
        model = fitted(Model(), last, max_steps=steps, ckpt_path=path, **options)
    assert weights(model) == expected


@WORLDS
@pytest.mark.parametrize(
    ("when", "options"), [(EPOCHS, {}), (STEPS, {}), (STEPS, {"accumulate_grad_batches": 2})]
)
def test_a_run_that_max_steps_stops_again_and_again(world, when, options, tmp_path):
    run_on(world, stop_again_and_again, tmp_path, when, options)


class Asking(lightning.Callback):
    def __init__(self, at):
        self.at = at

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.fit_loop.total_batch_idx == self.at


def stop_on_request(folder, at):
    options = {"accumulate_grad_batches": 2}
    expected = weights(fitted(Model(interval="epoch"), **options))
    stopped = fitted(Model(interval="epoch"), Asking(at), ModelCheckpoint(folder, "x"), **options)
    resumed = fitted(Model(interval="epoch"), ckpt_path=folder / "x.ckpt", **options)
    assert weights(resumed) == expected != weights(stopped)


@WORLDS
@pytest.mark.parametrize("at", [1, 2, 4])
def test_a_run_that_should_stop_ends_resumes(world, at, tmp_path):
    run_on(world, stop_on_request, tmp_path, at)


def test_loggers_go_on_at_the_next_step(tmp_path):
    class Logging(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("steps", float(self.global_step))

    fitted(Model(), saving(tmp_path, **STEPS), max_steps=3)
    logger = CSVLogger(tmp_path)
    fitted(Logging(), ckpt_path=tmp_path / "3.ckpt", logger=logger, log_every_n_steps=1)
    with open(logger.experiment.metrics_file_path) as file:
        logged = [(int(row["step"]), float(row["steps"])) for row in csv.DictReader(file)]
    assert logged == [(step, step) for step in range(3, 10)]


class Failing(Model):
    fails_at = None

    def on_after_backward(self):
        if self.trainer.fit_loop.total_batch_idx == self.fails_at:
            raise ZeroDivisionError


def fail_and_resume(folder, fails_at, accumulate):
    options = {"accumulate_grad_batches": accumulate}
    expected, model = weights(fitted(Model(), **options)), Failing()
    model.fails_at = fails_at
    with pytest.raises(ZeroDivisionError):
        fitted(model, ModelCheckpoint(folder, "x", save_top_k=0, save_on_exception=True), **options)
    model.fails_at = None  # it still has the gradients
    assert weights(fitted(model, ckpt_path=folder / "x.ckpt", **options)) == expected


@WORLDS
@pytest.mark.parametrize(("fails_at", "accumulate"), [(7, 1), (4, 1), (3, 2), (6, 2)])
def test_a_checkpoint_on_an_exception_repeats_the_step(world, fails_at, accumulate, tmp_path):
    run_on(world, fail_and_resume, tmp_path, fails_at, accumulate)


class Stopping(lightning.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx == 2:
            trainer.save_checkpoint(trainer.default_root_dir + "/within.ckpt")


def test_repeated_batches_that_a_table_counts_give_a_warning(tmp_path):
    options = {"accumulate_grad_batches": 2, "default_root_dir": tmp_path}
    fitted(Model(admit_after=2), Stopping(), **options)
    with pytest.raises(UserWarning, match=r"1 batch\(es\) are repeated"):
        fitted(Model(admit_after=2), ckpt_path=tmp_path / "within.ckpt", **options)


def test_checkpoints_by_time_are_whole_steps(tmp_path):
    options, always = {"accumulate_grad_batches": 2}, timedelta(microseconds=1)
    expected = weights(fitted(Model(), saving(tmp_path, train_time_interval=always), **options))
    assert weights(fitted(Model(), ckpt_path=tmp_path / "2.ckpt", **options)) == expected


class Manual(Model):
    automatic_optimization, steps_at, saves_to = False, range(5), None

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx in self.steps_at:
            self.optimizers().step()
            self.optimizers().zero_grad()
        if self.saves_to and self.global_step == 3:
            self.trainer.save_checkpoint(self.saves_to)


def test_a_save_after_a_manual_step_counts_its_batch_as_done(tmp_path):
    (model := Manual()).saves_to = tmp_path / "x.ckpt"
    assert weights(fitted(model)) == weights(fitted(Manual(), ckpt_path=model.saves_to))


def test_gradients_accumulated_by_hand_give_a_warning(tmp_path):
    (model := Manual()).steps_at = [4]
    with pytest.raises(UserWarning, match="gradients that training_step has accumulated"):
        fitted(model, Stopping(), default_root_dir=tmp_path)


def test_a_plateau_scheduler_gives_a_warning(tmp_path):
    class Plateau(Validated):
        def configure_optimizers(self):
            [both], _ = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(both)
            return {"optimizer": both, "lr_scheduler": scheduler, "monitor": "loss"}

    fitted(Plateau(), saving(tmp_path), validation=new_loader())
    with pytest.raises(UserWarning, match="ReduceLROnPlateau"):
        fitted(Plateau(), ckpt_path=tmp_path / "5.ckpt", validation=new_loader())


def test_workers_resume_between_epochs_and_warn_within(tmp_path):
    options = {"loader": lambda: wrapped(num_workers=1)}
    expected = weights(fitted(Model(), saving(tmp_path, **STEPS), **options))
    assert weights(fitted(Model(), ckpt_path=tmp_path / "5.ckpt", **options)) == expected
    with pytest.raises(UserWarning, match="without DataLoader workers"):
        fitted(Model(), ckpt_path=tmp_path / "3.ckpt", **options)


def test_a_resume_within_an_epoch_needs_its_loader(tmp_path):
    fitted(Model(), saving(tmp_path, **STEPS), max_steps=3)
    other = DataLoader(list(new_loader()), batch_size=None)
    with pytest.raises(kr.errors.InvalidValueError, match="that this run lacks"):
        fitted(Model(), ckpt_path=tmp_path / "3.ckpt", loader=lambda: other)


def fit_in_whole_batches(folder, path=None):
    """An epoch is one step over all rows, however they are dealt to the ranks."""
    options = {"max_epochs": 3, "accumulate_grad_batches": 5, "ckpt_path": path and folder / path}
    return all_weights(fitted(Model(0), *([] if path else [saving(folder)]), **options))


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_resume_at_another_world_size(before, after, tmp_path):
    expected = run_on(before, fit_in_whole_batches, tmp_path)
    resumed = run_on(after, fit_in_whole_batches, tmp_path, "2.ckpt")
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def refuse_within_the_epoch(path):
    with pytest.raises(kr.errors.InvalidValueError, match="from the end of an epoch"):
        fitted(Model(), ckpt_path=path)


def test_another_world_size_is_refused_within_an_epoch(tmp_path):
    fitted(Model(), saving(tmp_path), max_steps=2)
    run_on(2, refuse_within_the_epoch, tmp_path / "2.ckpt")


def test_a_checkpoint_after_fit_and_test_resumes(tmp_path):
    expected, trainer = weights(fitted(Model(0), max_steps=7)), new_trainer(max_steps=3)
    trainer.fit(model := Validated(0), new_loader())
    trainer.test(model, new_loader())
    trainer.save_checkpoint(path := tmp_path / "x.ckpt")
    assert weights(fitted(Model(0), ckpt_path=path, max_steps=7)) == expected
