"""Power cuts at every point of a write, replayed on a model of a disk."""

import functools
from contextlib import closing

import pytest
import torch

import keyrow as kr
from tests.disk import Disk, restore
from tests.reference import contents

PLACE = "runs/first/latest"


class Checkpoints:
    """Version n has the ids 1 to n, each with itself as its row."""

    def __init__(self, incremental=False):
        self.table, self.incremental = kr.Table(1), incremental

    def write(self, folder, version):
        self.table.write([version], [[float(version)]])
        kr.save(folder, self.table, extra=version, incremental=self.incremental)
        assert len(list(folder.glob("save-*"))) == (version if self.incremental else 1)

    def read(self, folder):
        version = kr.load(folder, table := kr.Table(1))
        assert contents(table) == {n: [n] for n in range(1, version + 1)}
        return version


class MappedTables:
    def write(self, folder, version):
        kr.MappedTable.create(folder, [7], torch.tensor([[float(version)]]))

    def read(self, folder):
        return kr.MappedTable(folder).read([7])[0].item()


class Exports(Checkpoints):
    """Only one version is kept, so each must be safe before the one before it goes."""

    def write(self, folder, version):
        self.table.write([version], [[float(version)]])
        kr.export(folder, self.table, incremental=self.incremental, keep=1)

    def read(self, folder):
        """Every version that has a manifest is whole."""
        kept = sorted(int(path.stem[-6:]) for path in folder.glob("version-*.json"))
        for version in kept:
            try:
                served = kr.Served(folder, kr.Table(1), version=version, verify=True)
            except FileNotFoundError as error:
                return str(error)
            with served.pinned() as table:
                assert contents(table) == {n: [n] for n in range(1, version + 1)}
        return max(kept, default=None)


def first(root, write):
    disk = Disk(root)
    with disk.recording():
        write(1)
    return disk, [None, 1]


def first_in_folders_that_nobody_synced(root, write):
    """Their maker was the user, or a write that was killed."""
    disk = Disk(root)
    with disk.recording():
        (root / PLACE).mkdir(parents=True)
        write(1)
    return disk, [None, 1]


def over_an_old_one(root, write):
    write(1)
    disk = Disk(root)
    with disk.recording():
        write(2)
    return disk, [1, 2]


def after_a_kill_between_rename_and_sync(root, write):
    write(1)
    disk = Disk(root)
    with disk.recording(kill_after="replace"):
        write(2)
    with disk.recording():
        write(3)
    return disk, [1, 2, 3]


STORES = {
    "full": Checkpoints,
    "incremental": lambda: Checkpoints(incremental=True),
    "mapped": MappedTables,
    "export": Exports,
    "delta": lambda: Exports(incremental=True),
}
HISTORIES = [
    first,
    first_in_folders_that_nobody_synced,
    over_an_old_one,
    after_a_kill_between_rename_and_sync,
]


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("kind", STORES)
def test_a_power_cut_leaves_the_old_or_the_new_and_every_sync_is_needed(tmp_path, kind, history):
    store, root, rebooted = STORES[kind](), tmp_path / "live", tmp_path / "rebooted"
    root.mkdir()
    disk, versions = history(root, functools.partial(store.write, root / PLACE))

    @functools.cache
    def version_in(image):
        restore(image, rebooted)
        try:
            return store.read(rebooted / PLACE)
        except FileNotFoundError:
            return None
        except kr.KeyrowError as error:
            return str(error)

    def fault(log):
        for end in range(len(log), -1, -1):
            allowed = versions[-1:] if end == len(log) else versions
            for image in disk.images(log[:end]):
                if version_in(image) not in allowed:
                    return f"a cut after {end} of {len(log)} steps leaves: {version_in(image)}"
        return None

    with closing(disk):
        assert fault(disk.log) is None
        syncs = [n for n, (_, change) in enumerate(disk.log) if change is None]
        idle = [n for n in syncs if not fault(disk.log[:n] + disk.log[n + 1 :])]
    assert len(syncs) >= 2
    assert [(n, disk.names[disk.log[n][0]]) for n in idle] == []
