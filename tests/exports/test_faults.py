"""Kills, full disks, careless copies and damage: the old version goes on serving."""

import copy
import errno
import itertools
import os
import random
import re
import resource
import shutil

import pytest
import torch

import keyrow as kr
from keyrow.errors import FormatError, StorageError
from tests import faults
from tests.exports.models import BATCH, Ranker, Trainer, evaluated, files_in, is_delta
from tests.reference import table_of

both_kinds = pytest.mark.parametrize("incremental", [False, True])


@pytest.fixture
def trainer():
    return Trainer().train(3)


@both_kinds
def test_an_exporter_that_is_killed_at_any_call_leaves_the_old_or_the_new(
    tmp_path, trainer, incremental
):
    old, path = tmp_path / "old", tmp_path / "export"
    answers = dict([trainer.export(old)])
    answers[2], reached = evaluated(trainer.train().model, BATCH), set()

    def trial(number):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(old, path)
        served = kr.Served(path, Ranker())
        was_killed = faults.killed_at_call(
            number, lambda: kr.export(path, trainer.model, incremental=incremental, keep=1)
        )
        served.refresh()
        assert torch.equal(served(BATCH), answers[served.version])
        reached.add((was_killed, served.version))
        assert kr.export(path, copy.deepcopy(trainer.model), keep=1) == served.version + 1
        assert len(files_in(path)) == 4, "what the killed one left is gone"
        return was_killed

    faults.at_every_moment(trial)
    assert reached == {(True, 1), (True, 2), (False, 2)}


@both_kinds
def test_ctrl_c_at_any_moment_leaves_the_old_or_the_new(tmp_path, incremental):
    table = table_of({1: 1, 2: 2})
    kr.export(tmp_path, table)
    served = kr.Served(tmp_path, kr.Table(1))

    def trial(moment):
        before = served(torch.tensor([1])).item()
        table.write([1], [[float(moment)]])
        was_signalled = faults.signalled_at(
            moment, lambda: kr.export(tmp_path, table, incremental=incremental)
        )
        assert served(torch.tensor([1])).item() == before
        has_moved = served.refresh()
        assert served(torch.tensor([1, 2])).tolist() == [[moment if has_moved else before], [2]]
        return was_signalled

    faults.at_every_moment(trial, step=23)


@both_kinds
def test_a_full_disk_names_the_file_and_leaves_all_as_it_was(tmp_path, incremental):
    table = table_of({key: [key] * 2 for key in range(3000)})
    kr.export(tmp_path, table)
    table.write(torch.arange(2000), torch.zeros(2000, 2))
    before = files_in(tmp_path)
    for size in itertools.count(0, 3000):
        try:
            with faults.file_size_limit(size):
                kr.export(tmp_path, table, incremental=incremental, keep=1)
            break
        except StorageError as error:
            failure = error
        assert re.search(rf"cannot write {tmp_path}/.*\.safetensors", str(failure))
        assert failure.errno == errno.EFBIG
        assert files_in(tmp_path) == before
    assert size > 50_000
    assert is_delta(tmp_path, 2) == incremental
    assert kr.Served(tmp_path, table)(torch.tensor([5, 2005])).tolist() == [[0, 0], [2005, 2005]]


@both_kinds
def test_a_folder_may_be_copied_in_any_order(tmp_path, trainer, incremental):
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    _, old = trainer.export(source)
    shutil.copytree(source, tmp_path / "old")
    before = files_in(source)
    _, new = trainer.train().export(source, incremental=incremental)
    added = [path.relative_to(source) for path in files_in(source) if path not in before]
    for order in itertools.permutations(added):
        shutil.rmtree(mirror, ignore_errors=True)
        shutil.copytree(tmp_path / "old", mirror)
        served, lacking = kr.Served(mirror, Ranker()), set(added)
        for name, share in itertools.product(order, [0, 0.5, 1]):
            data = (source / name).read_bytes()
            (mirror / name).parent.mkdir(parents=True, exist_ok=True)
            (mirror / name).write_bytes(data[: int(len(data) * share)])
            lacking -= {name} if share == 1 else set()
            if not lacking:
                assert served.refresh()
            elif (mirror / "version-000002.json").exists():
                with pytest.raises(kr.KeyrowError, match="|".join(map(str, lacking))):
                    served.refresh()
            else:
                assert not served.refresh()
            assert torch.equal(served(BATCH), old if lacking else new)


@both_kinds
def test_a_flipped_byte_is_refused_by_the_name_of_its_file(tmp_path, trainer, incremental):
    trainer.export(tmp_path, dtype="int8")
    served, before = kr.Served(tmp_path, Ranker()), files_in(tmp_path)
    old = served(BATCH)
    trainer.train().export(tmp_path, dtype="int8", incremental=incremental)
    choose = random.Random(0)
    for path in sorted(set(files_in(tmp_path)) - set(before)):
        size = path.stat().st_size
        data = range(min(4096, size - 20), size)
        for position in 0, 20, size - 1, *choose.sample(range(size), 8), *choose.sample(data, 12):
            faults.flip_byte(path, position)
            with pytest.raises(FormatError, match=str(path)):
                served.refresh()
            with pytest.raises(FormatError, match=str(path)):
                kr.Served(tmp_path, Ranker(), verify=True)
            assert torch.equal(served(BATCH), old)
            assert torch.equal(kr.Served(tmp_path, Ranker(), version=1, verify=True)(BATCH), old)
            faults.flip_byte(path, position)
    assert served.refresh()


@pytest.mark.parametrize("pattern", ["rows-*/table-00001/*", "version-*"])
@pytest.mark.parametrize(
    "harm", [lambda path: faults.flip_byte(path, -1), lambda p: p.write_text("")]
)
def test_no_delta_builds_on_damage(tmp_path, trainer, pattern, harm):
    trainer.export(tmp_path)
    harm(damaged := next(tmp_path.glob(pattern)))
    with pytest.warns(UserWarning, match=f"all rows are exported.*{damaged}") as caught:
        assert kr.export(tmp_path, trainer.train().model, incremental=True) == 2
    assert caught[0].filename == __file__
    answer = kr.Served(tmp_path, Ranker(), verify=True)(BATCH)
    assert torch.equal(answer, evaluated(trainer.model, BATCH))
    trainer.export(tmp_path, incremental=True)
    assert not damaged.exists()


def test_unverified_damage_to_a_deltas_index_gives_no_crash(tmp_path):
    table = table_of({key: key for key in range(500)})
    kr.export(tmp_path, table, dtype="int8")
    table.write(torch.arange(400, 600), torch.ones(200, 1))
    kr.export(tmp_path, table, dtype="int8", incremental=True)
    [delta] = tmp_path.glob("delta-*")
    data = delta.read_bytes()
    for filler in b"\xff", b"\x7f", b"\x80":
        delta.write_bytes(data[:4096].ljust(len(data), filler))
        ids = torch.tensor([*range(400), int.from_bytes(filler * 8, signed=True)])
        rows = kr.Served(tmp_path, table)(ids)
        assert rows[:, 0].round().tolist() == [*range(400), 0]


def test_a_damaged_manifest_does_not_count_as_a_kept_version(tmp_path, trainer):
    _, answer = trainer.export(tmp_path)
    trainer.train().export(tmp_path)
    (tmp_path / "version-000002.json").write_text("x")
    trainer.export(tmp_path)
    assert torch.equal(kr.Served(tmp_path, Ranker(), version=1, verify=True)(BATCH), answer)
    trainer.export(tmp_path)
    assert len(files_in(tmp_path)) == 8


def test_a_checkpoint_is_called_one(tmp_path):
    kr.save(tmp_path, kr.Table(1))
    with pytest.raises(FileNotFoundError, match=r"it is a checkpoint.*keyrow\.export"):
        kr.Served(tmp_path, kr.Table(1))


def test_too_many_open_files_names_the_limit(tmp_path):
    kr.export(tmp_path, model := torch.nn.ModuleList(kr.Table(1) for _ in range(30)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 10, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"Too many open files.*ulimit -n"):
            kr.Served(tmp_path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
