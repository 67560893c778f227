"""Serving: what the copy is, and moving between versions under load."""

import collections
import gc
import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import keyrow as kr
from keyrow.disk.mapping import MappedFile
from keyrow.errors import InvalidValueError, MissingFileError, UsageError
from keyrow.exports import pacing
from keyrow.exports.manifest import File
from keyrow.tables import state_dicts
from tests.exports.models import BATCH, Ranker, Trainer, evaluated
from tests.faults import finishes, start_child
from tests.reference import contents, table_of
from tests.waiting import until


def test_the_given_model_is_left_alone_and_its_rows_are_never_copied(tmp_path, monkeypatch):
    trainer = Trainer().train(3)
    _, answer = trainer.export(tmp_path)
    expected = evaluated(trainer.train(3).model, BATCH)
    with monkeypatch.context() as patch:
        patch.setattr(state_dicts, "entries_of", None)
        served = kr.Served(tmp_path, trainer.model)
    assert trainer.model.training
    assert all(parameter.requires_grad for parameter in trainer.model.parameters())
    assert torch.equal(evaluated(trainer.model, BATCH), expected)
    trainer.train(3).model.head = None
    assert torch.equal(served(BATCH), answer)
    assert not served(batch=BATCH).requires_grad
    with served.pinned() as model:
        assert type(model) is Ranker
        assert not any(part.training for part in model.modules())
        assert not model(BATCH).requires_grad
        assert model.users is model.emb.source_user


def test_a_served_table_reads_like_a_table_and_never_changes(tmp_path):
    table = table_of({key: [key, 1] for key in range(6)})
    kr.export(tmp_path, table)
    table.remove([0, 1])
    table.write([2, 9], [[7.0, 7.0], [9.0, 9.0]])
    kr.export(tmp_path, table, incremental=True)
    ids, bags = torch.arange(12).view(2, 3, 2), kr.Ragged.from_lists([[2, 0], [], [9]])
    with kr.Served(tmp_path, kr.Table(2)).pinned() as served:
        served.train()
        assert torch.equal(served(ids), evaluated(table, ids))
        assert torch.equal(served(bags).values, evaluated(table, bags).values)
        assert (len(served), served.dim, served.fall_back) == (5, 2, False)
        assert contents(served) == contents(table)
        assert not hasattr(served, "write")
        for size in 4, 4000:  # fewer than the rows, and more
            draws = [served.sample(size).tolist() for _ in range(4000 // size)]
            counts = collections.Counter(key for drawn in draws for key in drawn)
            assert counts.keys() == {2, 3, 4, 5, 9}
            assert all(700 < count < 900 for count in counts.values())
        first, second = (served.sample(3, generator=torch.Generator()) for _ in range(2))
        assert torch.equal(first, second)
        with pytest.raises(UsageError, match="freeze"):
            pickle.dumps(served)
    kr.export(tmp_path, kr.Table(2))
    with kr.Served(tmp_path, kr.Table(2)).pinned() as served:
        assert served.sample(0).shape == (0,)
        with pytest.raises(InvalidValueError, match="empty"):
            served.sample(1)


def test_other_sources_stay_and_a_table_falls_back_to_the_same_version(tmp_path):
    mapped = kr.MappedTable.create(tmp_path / "mapped", [1, 2, 3], [[10.0], [20.0], [30.0]])

    def model():
        coarse = kr.Table(1, init=mapped, fall_back=True)
        sources = {"fine": kr.Table(1, init=coarse, fall_back=True), "coarse": coarse}
        sources |= {"mapped": mapped, "plain": kr.Table(1)}
        return kr.Embeddings({name: kr.Feature(s, column="id") for name, s in sources.items()})

    trained, batch = model(), {"id": torch.arange(1, 5)}
    trained.source_fine.write([1], [[1.0]])
    trained.source_coarse.write([2, 3], [[2.0], [3.0]])
    kr.export(tmp_path / "export", trained)
    trained.source_coarse.remove([3])
    kr.export(tmp_path / "export", trained, incremental=True)
    served = kr.Served(tmp_path / "export", model())
    assert served(batch)["fine"][:, 0].tolist() == [1, 2, 30, 0]
    assert torch.equal(served(batch).concat(), evaluated(trained, batch).concat())
    with served.pinned() as pinned:
        assert pinned.source_mapped is mapped
        assert (pinned.source_fine.fall_back, pinned.source_fine.ids().tolist()) == (True, [1])
        assert pinned.source_fine(batch["id"])[:, 0].tolist() == [1, 2, 30, 0]


def test_a_model_that_does_not_fit_is_refused_by_name(tmp_path):
    def model(dim=2, width=1, **more):
        return nn.ModuleDict({"table": kr.Table(dim), "head": nn.Linear(2, width), **more})

    kr.export(tmp_path, model())
    served = kr.Served(tmp_path, model())
    for other, words in [
        (model(dim=3), "'table' has width 3 in the model, but 2 in the export"),
        (
            model(width=2),
            r"head.weight has shape \(2, 2\) in the model, but \(1, 2\) in the export",
        ),
        (model(new=kr.Table(1)), "the model has tables that the export lacks: 'new'"),
        (model(new=nn.Linear(1, 1)), "the model has weights that the export lacks: 'new.bias'"),
    ]:
        with pytest.raises(InvalidValueError, match=f"version-000001.json: .*{words}"):
            kr.Served(tmp_path, other)
    with pytest.raises(UsageError, match=r"head\.weight is on the meta device"):
        kr.Served(tmp_path, model(head=nn.Linear(2, 1, device="meta")))
    kr.export(tmp_path, model(new=kr.Table(1)))
    with pytest.raises(InvalidValueError, match="the export has tables that the model lacks"):
        served.refresh()
    assert served.version == 1


def test_a_shared_table_is_found_by_any_alias_and_another_order_warns(tmp_path):
    def model(table, *names):
        return kr.Embeddings({name: kr.Feature(table) for name in names})

    kr.export(tmp_path, model(table_of({1: 5}), "a", "b"))
    with pytest.warns(UserWarning, match="order") as caught:
        served = kr.Served(tmp_path, model(kr.Table(1), "b", "a"))
    assert caught[0].filename == __file__
    assert served({"a": torch.tensor([1]), "b": torch.tensor([2])}).concat().tolist() == [[0, 5]]


def test_rolling_back_pinning_and_a_folder_made_anew(tmp_path):
    path, trainer = tmp_path / "export", Trainer()
    with pytest.raises(MissingFileError, match="no such folder"):
        kr.Served(path, Ranker())
    answers = dict(trainer.train().export(path, incremental=n != 2, keep=3) for n in range(4))
    served = kr.Served(path, Ranker())
    assert (served.version, served.refresh(), served.refresh(version=4)) == (4, False, False)
    with served.pinned() as model:
        for version in 2, 3:
            assert served.refresh(version=version)
            assert torch.equal(served(BATCH), answers[version])
        assert torch.equal(model(BATCH), answers[4])
    with pytest.raises(MissingFileError, match=r"version-000001.json.*\[2, 3, 4\]"):
        served.refresh(version=1)

    shutil.rmtree(path)
    with pytest.raises(MissingFileError):
        served.refresh()
    assert torch.equal(served(BATCH), answers[3])
    for _ in range(2):  # the second time, even the number is the same
        shutil.rmtree(path, ignore_errors=True)
        _, answer = trainer.train().export(path, incremental=True)
        assert (served.refresh(), served.version) == (True, 1)
        assert torch.equal(served(BATCH), answer)


def test_only_new_files_are_checksummed_and_no_call_waits_for_that(tmp_path, monkeypatch):
    trainer, checked, verify = Trainer(), [], MappedFile.verify

    def watched(file, pause):
        assert finishes(lambda: checked.append((served(BATCH), len(file.entries))))
        verify(file, pause)

    monkeypatch.setattr(MappedFile, "verify", watched)
    _, first = trainer.train().export(tmp_path)
    served = kr.Served(tmp_path, Ranker())
    assert not checked
    trainer.train().export(tmp_path, incremental=True)
    served.refresh()
    [(answer, tensors)] = checked
    assert torch.equal(answer, first)
    assert tensors == 12  # the delta of both tables
    trainer.export(tmp_path)
    served.refresh(verify=False)
    assert len(checked) == 1


def test_a_refresh_rests_for_a_second_at_most(monkeypatch):
    clock = SimpleNamespace(worked=0.0, rested=0.0)
    clock.perf_counter = lambda: clock.worked + clock.rested
    clock.sleep = lambda seconds: setattr(clock, "rested", clock.rested + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    pause = pacing.paced()
    for _ in range(10_000):
        clock.worked += 1e-4
        pause()
    assert clock.rested == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("opened", range(3))
def test_a_refresh_starts_over_if_its_version_vanishes(tmp_path, monkeypatch, opened):
    trainer, paths, open_file = Trainer(), [], File.open
    trainer.export(tmp_path)
    served = kr.Served(tmp_path, Ranker())
    trainer.train().export(tmp_path)

    def overtaken(file, folder):
        paths.append(file.path)
        if len(paths) == opened + 1:
            trainer.train().export(tmp_path, keep=1)
        return open_file(file, folder)

    monkeypatch.setattr(File, "open", overtaken)
    assert (served.refresh(), served.version) == (True, 3)
    assert torch.equal(served(BATCH), evaluated(trainer.model, BATCH))


def test_old_versions_are_unmapped_by_refreshes_and_without_the_garbage_collector(tmp_path):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split("rows-")[1][:6] for line in lines if str(tmp_path) in line}

    trainer = Trainer()
    trainer.export(tmp_path)
    served = kr.Served(tmp_path, Ranker())
    gc.disable()
    try:
        with served.pinned() as model:
            model(BATCH), model.users(BATCH["user"])
            trainer.export(tmp_path)
            served.refresh()
        del model
        assert mapped() == {"000001", "000002"}
        served(BATCH)
        trainer.export(tmp_path)
        served.refresh()
        assert mapped() == {"000003"}
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_refresh_can_refresh(tmp_path, monkeypatch):
    trainer, inside, forked = Trainer(), threading.Event(), threading.Event()
    trainer.export(tmp_path)
    served = kr.Served(tmp_path, Ranker())
    trainer.export(tmp_path)
    monkeypatch.setattr(MappedFile, "verify", lambda *_: (inside.set(), forked.wait()))
    with ThreadPoolExecutor(1) as pool:
        refresh = pool.submit(served.refresh)
        inside.wait()
        child = start_child(lambda: 1 / finishes(lambda: 1 / served.refresh(verify=False)))
        forked.set()
        child.join()
    assert (refresh.result(), child.exitcode) == (True, 0)


def test_threads_and_processes_see_exactly_one_version_while_a_trainer_exports(tmp_path):
    context, last = multiprocessing.get_context("fork"), 24
    trainer, seen = Trainer().train(), context.Queue()
    answers = dict([trainer.export(tmp_path)])
    served = kr.Served(tmp_path, Ranker())
    served(BATCH)

    def query():
        own = set()
        while True:
            before, answer, after = served.version, served(BATCH), served.version
            own.add((before, after, tuple(answer.view(-1).tolist())))
            if before == last:
                return own

    def serve():
        with ThreadPoolExecutor(2) as pool:
            queries = [pool.submit(query) for _ in range(2)]
            until(lambda: served.refresh() and served.version == last, 120)
        seen.put(set.union(*(each.result() for each in queries)))

    children = [start_child(serve) for _ in range(2)]
    for number in range(2, last + 1):
        answers.update([trainer.train().export(tmp_path, incremental=number % 4 > 0, keep=1)])
    version_of = {tuple(answer.view(-1).tolist()): number for number, answer in answers.items()}
    assert len(version_of) == last
    for _ in children:
        calls = seen.get(timeout=120)
        assert all(before <= version_of[answer] <= after for before, after, answer in calls)
        assert len({answer for *_, answer in calls}) > 1
    for child in children:
        child.join()


def test_a_table_with_code_of_its_own_is_refused(tmp_path):
    class Doubled(kr.Table):
        def forward(self, ids):
            return 2 * super().forward(ids)

    hooked, scaled = kr.Table(2), kr.Table(2)
    hooked.register_forward_hook(lambda *call: 2 * call[2])
    scaled.scale = nn.Parameter(torch.ones(2))
    kr.export(tmp_path, nn.Sequential(kr.Table(2)))
    for table, lost in (Doubled(2), "forward"), (hooked, "forward hooks"), (scaled, "parameters"):
        with pytest.raises(TypeError, match=f"cannot serve '0': .* lack the {lost} of"):
            kr.Served(tmp_path, nn.Sequential(table))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_current_version_freezes(tmp_path, dtype):
    trainer = Trainer().train(3)
    trainer.export(tmp_path, dtype=dtype)
    trainer.train(4).export(tmp_path, dtype=dtype, incremental=True)
    served = kr.Served(tmp_path, Ranker())
    frozen, answer = kr.freeze(served), served(BATCH)
    trainer.train(3).export(tmp_path)
    served.refresh()
    shutil.rmtree(tmp_path)
    assert frozen.users.stored_dtype == getattr(torch, dtype)
    torch.testing.assert_close(frozen(BATCH), answer)
