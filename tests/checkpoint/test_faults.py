"""Crashes, full disks and damage. KEYROW_KILLS=200 runs the long version of the random kills."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import torch

import keyrow as kr
from keyrow.disk import verified
from tests.checkpoint.jobs import Job
from tests.faults import file_size_limit, flip_byte, killed_at_call, start_child
from tests.reference import contents, table_of


def loaded(folder, dim=1):
    table = kr.Table(dim)
    return table, kr.load(folder, table)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_kill_at_any_call_leaves_the_old_checkpoint_or_the_new(tmp_path, incremental):
    outcomes = []
    for call in itertools.count():
        kr.save(tmp_path, table := table_of({1: 1}))
        table.write([2], [[2.0]])
        killed = killed_at_call(call, lambda: kr.save(tmp_path, table, incremental=incremental))
        outcomes.append(contents(loaded(tmp_path)[0]))
        if not killed:
            break
    old = outcomes.count({1: [1]})
    assert old > 5
    assert outcomes[old:] == [{1: [1], 2: [2]}] * (len(outcomes) - old)
    assert len(list(tmp_path.iterdir())) == 2 + incremental


def test_kills_at_random_moments_leave_the_last_finished_checkpoint(tmp_path):
    ids, moments = torch.arange(20_000), random.Random(0)
    finished = multiprocessing.RawValue("q")

    def save_for_ever():
        table, step = loaded(tmp_path, 16)
        for step in itertools.count(step + 1):  # noqa: B020
            table.write(ids[step % 4 :: 4], torch.full((5000, 16), float(step)))
            kr.save(tmp_path, table, extra=step, incremental=step % 3 != 0)
            finished.value = step

    table = kr.Table(16)
    table.write(ids, (ids % 4).float()[:, None].expand(-1, 16))
    kr.save(tmp_path, table, extra=3)
    loaded(tmp_path, 16)
    for _ in range(int(os.environ.get("KEYROW_KILLS", 12))):
        before, child = finished.value, start_child(save_for_ever)
        while finished.value == before and child.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.03))
        child.kill()
        child.join()
        table, step = loaded(tmp_path, 16)
        assert (child.exitcode, step - finished.value) in [(-9, 0), (-9, 1)]
        assert (table.read(ids)[0] == (step - (step - ids) % 4)[:, None]).all()


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("room", [100, 50_000])
def test_a_full_disk_leaves_the_checkpoint_and_loses_no_change(tmp_path, incremental, room):
    kr.save(tmp_path, table := table_of({-1: 1}))
    files = sorted(tmp_path.rglob("*"))
    table(torch.arange(20_000))
    with file_size_limit(room), pytest.raises(kr.KeyrowError, match="cannot write"):
        kr.save(tmp_path, table, incremental=incremental)
    assert (contents(loaded(tmp_path)[0]), sorted(tmp_path.rglob("*"))) == ({-1: [1]}, files)
    kr.save(tmp_path, table, incremental=True)
    assert contents(loaded(tmp_path)[0]) == contents(table)


@pytest.fixture
def chain(tmp_path):
    Job().train(2).save(tmp_path).train(2).save(tmp_path, incremental=True)
    return tmp_path


def assert_refused(folder, name):
    job = Job().train(1)
    before = job.state(), torch.get_rng_state().tolist()
    with pytest.raises(kr.KeyrowError, match=name):
        job.load(folder)
    assert (job.state(), torch.get_rng_state().tolist()) == before


def test_a_flipped_byte_or_a_short_or_missing_file_is_refused_by_name(chain):
    places = random.Random(0)
    for path in [path for path in chain.rglob("*") if path.is_file()]:
        whole, name = path.read_bytes(), f"{path.parent.name}/{path.name}"
        for position in [0, 9, len(whole) - 2, *places.sample(range(len(whole)), 8)]:
            flip_byte(path, position)
            assert_refused(chain, name)
            path.write_bytes(whole)
        path.write_bytes(whole[:-3])
        assert_refused(chain, name)
        path.unlink()
        assert_refused(chain, path.name)
        path.write_bytes(whole)


def test_a_broken_chain_is_refused(chain):
    base, increment = sorted(chain.glob("save-*"))
    shutil.copy(increment / "rank-00000.safetensors", base)
    assert_refused(chain, base.name)
    shutil.rmtree(base)
    assert_refused(chain, base.name)


def test_a_newer_version_is_neither_loaded_nor_overwritten(chain):
    manifest = chain / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    assert_refused(chain, r"manifest\.json has format version 3")
    with pytest.raises(kr.KeyrowError, match="format version 3"):
        Job().save(chain)


def test_a_save_leaves_other_files_alone_and_replaces_a_damaged_checkpoint(chain, tmp_path_factory):
    (chain / "save-notes.txt").write_text("mine")
    (chain / "manifest.json").write_text("{")
    assert Job().save(chain, incremental=True).state() == Job().load(chain).state()
    assert (chain / "save-notes.txt").read_text() == "mine"
    (foreign := tmp_path_factory.mktemp("site") / "manifest.json").write_text('{"name": "app"}')
    with pytest.raises(OSError, match="belongs to something else"):
        Job().save(foreign.parent)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("damage", [cut_short, Path.unlink, lambda path: flip_byte(path, -1)])
@pytest.mark.parametrize("file", range(4))
@pytest.mark.parametrize("was_verified", [False, True])
def test_an_increment_never_builds_on_damage(tmp_path, damage, file, was_verified, monkeypatch):
    job = Job().train(1).save(tmp_path).train(1).save(tmp_path, incremental=True)
    if was_verified:
        monkeypatch.setattr(verified, "_COARSEST_CLOCK_NS", 0)
        job.save(tmp_path, incremental=True)
        time.sleep(0.02)  # a tick of the file system's clock
    damage(path := sorted(tmp_path.glob("*/*.safetensors"))[file])
    with pytest.warns(match=f"all rows are saved.*{path.parent.name}/{path.name}"):
        job.train(1).save(tmp_path, incremental=True)
    assert (Job().load(tmp_path).state(), len(list(tmp_path.glob("save-*")))) == (job.state(), 1)


def bytes_read_by(work, monkeypatch):
    counts, preadv = [], os.preadv
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda *a: counts.append(preadv(*a)) or counts[-1])
        work()
    return sum(counts)


def test_increments_verify_an_untouched_file_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(verified, "_COARSEST_CLOCK_NS", 0)
    table = kr.Table(100)
    table(torch.arange(10_000))
    kr.save(tmp_path, table)
    first, second = (
        bytes_read_by(lambda: kr.save(tmp_path, table, incremental=True), monkeypatch)
        for _ in range(2)
    )
    assert first > 4_000_000 > 20 * second


def test_a_load_reads_each_file_about_once_however_many_tables_there_are(tmp_path, monkeypatch):
    model = torch.nn.ModuleList(table_of({n: n}, capacity=1) for n in range(60))
    kr.save(tmp_path, model)
    kr.save(tmp_path, model, incremental=True)
    size = sum(path.stat().st_size for path in tmp_path.glob("*/*"))
    assert bytes_read_by(lambda: kr.load(tmp_path, model), monkeypatch) < 2 * size
    assert [contents(table) for table in model] == [{n: [n]} for n in range(60)]


@pytest.mark.parametrize("name", ["a/slots", "a/field/rows", "a/side/free"])
def test_table_names_that_a_file_could_not_tell_apart_are_refused(tmp_path, name):
    with pytest.raises(kr.KeyrowError, match="rename it"):
        kr.save(tmp_path, torch.nn.ModuleDict({"a": kr.Table(1), name: kr.Table(1)}))


def test_more_names_than_a_header_holds_are_refused_and_the_checkpoint_stays(tmp_path):
    kr.save(tmp_path, table := table_of({1: 1}), extra="old")
    with pytest.raises(kr.KeyrowError, match="more than a safetensors header holds"):
        kr.save(tmp_path, table, extra={"x" * 1_000_000: list(torch.ones(51))})
    assert loaded(tmp_path)[1] == "old"
