"""Signals, exceptions and other threads in the middle of a save or a load."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import keyrow as kr
from keyrow.disk import durable
from tests.checkpoint.jobs import Job
from tests.faults import at_every_moment, finishes, signalled_at
from tests.reference import contents, table_of
from tests.waiting import until


def everything(job):
    dense = [state["exp_avg"].tolist() for state in job.optimizers[1].state.values()]
    return job.state(), dense, job.loader.state_dict(), torch.get_rng_state().tolist()


def trained(steps):
    torch.manual_seed(0)
    return Job().train(steps)


def test_ctrl_c_in_a_load_leaves_one_job_or_the_other(tmp_path):
    whole, outcomes = [everything(trained(1)), everything(trained(2).save(tmp_path))], set()

    def trial(moment):
        job = trained(1)
        was_signalled = signalled_at(moment, lambda: job.load(tmp_path))
        outcomes.add((was_signalled, whole.index(everything(job))))
        return was_signalled

    at_every_moment(trial, step=101)
    assert outcomes == {(True, 0), (True, 1), (False, 1)}


@pytest.mark.parametrize("hook", ["before a module", "after the model", "after an optimizer"])
def test_a_hook_that_raises_in_a_load_leaves_the_job_as_it_was(tmp_path, hook):
    trained(2).save(tmp_path)
    job = trained(1)
    before = everything(job)
    {
        "before a module": job.model.head[2].register_load_state_dict_pre_hook,
        "after the model": job.model.register_load_state_dict_post_hook,
        "after an optimizer": job.optimizers[1].register_load_state_dict_post_hook,
    }[hook](lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.load(tmp_path)
    assert everything(job) == before
    assert job.train(2).state() == trained(3).state()


@pytest.mark.parametrize("way", ["Ctrl-C", "a handler that saves"])
@pytest.mark.parametrize("work", ["save", "load", "lookup", "export"])
def test_a_save_on_the_way_out_can_be_loaded(tmp_path, work, way):
    def trial(moment):
        kr.save(tmp_path, table := table_of({1: 1, 2: 2}, capacity=2))
        table.write([3], [[3.0]])
        saved = []

        def save(*_):
            kr.save(tmp_path, table, incremental=True)
            saved.append(contents(table))

        works = {
            "save": save,
            "load": lambda: kr.load(tmp_path, table),
            "lookup": lambda: table(torch.tensor([4, 5])),
            "export": lambda: table.export(tmp_path / "export"),
        }
        if not signalled_at(moment, works[work], *[save] * (way != "Ctrl-C")):
            return False
        kr.load(tmp_path, loaded := kr.Table(1, capacity=2))
        if way == "Ctrl-C":
            assert contents(loaded) in ({1: [1], 2: [2]}, contents(table))
            assert finishes(save)
            kr.load(tmp_path, loaded)
        assert contents(loaded) == saved[-1]
        return True

    at_every_moment(trial, step=11 if work == "lookup" else 67)


def test_ctrl_c_gives_up_a_save_that_writes_or_waits_for_the_folder(tmp_path, monkeypatch):
    kr.save(tmp_path, table := table_of({1: 1}))
    before, pwrite = sorted(tmp_path.rglob("*")), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *a: signal.raise_signal(signal.SIGINT) or pwrite(*a))
    with pytest.raises(KeyboardInterrupt):
        kr.save(tmp_path, table)
    monkeypatch.setattr(durable.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
    with durable.locked(tmp_path, shared=True), pytest.raises(KeyboardInterrupt):
        kr.save(tmp_path, table)
    assert sorted(tmp_path.rglob("*")) == before


def test_weights_that_change_while_they_are_written_leave_a_checkpoint_that_loads(
    tmp_path, monkeypatch
):
    model, pwrite = nn.Linear(1, 1), os.pwrite
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *a: (model.weight.data.add_(1), pwrite(*a))[1])
        kr.save(tmp_path, model, extra="loaded")
    assert kr.load(tmp_path, model) == "loaded"


def test_the_manuals_loop_saves_on_sigterm_and_carries_on_as_if_nothing_had_happened(tmp_path):
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    first, second = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[:2]
    setup = first[: first.index("step = 0")] + "import pathlib, time\n"
    pause = "model.register_forward_hook(lambda *_: pathlib.Path('up').touch() or time.sleep(1))\n"
    report = "print(step, model.source_item.read([1, 2, 3])[0].tolist())"

    def start(folder, script):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = [sys.executable, "-c", "import torch; torch.manual_seed(0)\n" + script]
        return subprocess.Popen(command, cwd=tmp_path / folder, stdout=subprocess.PIPE)

    straight = start("straight", setup + second + report)
    stopped = start("stopped", setup + pause + second + report)
    until((tmp_path / "stopped/up").exists, 120)
    stopped.terminate()
    assert (stopped.communicate()[0], stopped.returncode) == (b"", 128 + signal.SIGTERM)
    resumed = start("stopped", setup + second + report).communicate()[0]
    assert resumed == straight.communicate()[0]
    assert resumed.startswith(b"8 [[")
