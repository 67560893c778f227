"""One table's I/O holds up no other table, and what is written out is of one moment."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import keyrow as kr
from keyrow.tables import claims
from tests.faults import finishes
from tests.reference import contents, table_of
from tests.waiting import until

IDS = torch.arange(5)


class SlowSource:
    """Row i holds i. Before each answer it runs the next of `works` in another thread."""

    dim, dtype = 1, torch.float32

    def __init__(self, *works):
        self.works, self.asked = list(works), []

    def read(self, ids):
        self.asked.append(ids.tolist())
        assert not self.works or finishes(self.works.pop(0))
        return ids.float()[:, None], torch.ones(len(ids), dtype=torch.bool)


def train(table, ids=IDS):
    optimizer = kr.optim.SGD(table, lr=1)
    table(ids).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("mode", ["training", "falling back"])
def test_while_a_source_is_read_every_table_can_be_used(mode, tmp_path):
    other = kr.Table(1)
    source = SlowSource(lambda: (train(other), kr.save(tmp_path, table), table.write([9], [[1.0]])))
    table = kr.Table(1, init=source, fall_back=True).train(mode == "training")
    assert table(IDS).flatten().tolist() == IDS.tolist()
    assert (len(other), contents(table)[9]) == (5, [1])


def test_what_another_thread_does_while_a_source_is_read_is_kept():
    source = SlowSource(lambda: (table.write([1], [[-1.0]]), table.remove([2])))
    table = kr.Table(1, init=source)
    table.write([2], [[-2.0]])
    assert table(torch.tensor([1, 2, 3, 3])).flatten().tolist() == [-1, 2, 3, 3]
    assert source.asked == [[1, 3], [2]]


def test_a_source_that_fails_changes_no_table():
    source = SlowSource()
    source.read = lambda _: 1 / 0
    tables = kr.Table(1, admit_after=2), kr.Table(1), kr.Table(1, init=source)
    emb = kr.Embeddings({str(n): kr.Feature(t, column="x") for n, t in enumerate(tables)})
    with pytest.raises(ZeroDivisionError):
        emb({"x": IDS})
    assert [len(table) + table.stats()["waiting"] for table in tables] == [0, 0, 0]


def is_waiting():
    return bool(claims._waiting)


@contextmanager
def stuck_on_the_disk(write):
    """Inside the block, `write` is in another thread, and in the middle of its first file."""
    is_stuck, may_go_on, pwrite = threading.Event(), threading.Event(), os.pwrite

    def wait_first(*arguments):
        if not is_stuck.is_set():
            is_stuck.set()
            may_go_on.wait()
        return pwrite(*arguments)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr(os, "pwrite", wait_first)
        writing = threads.submit(write)
        try:
            assert is_stuck.wait(60)
            yield threads
        finally:
            may_go_on.set()
        writing.result()


@pytest.mark.parametrize("way", ["save", "export"])
def test_a_save_delays_only_those_that_would_change_its_tables(way, tmp_path):
    saved, beside, apart = table_of({1: 1}), table_of({1: 1}), table_of({1: 1})
    both = kr.Embeddings({"a": kr.Feature(saved), "b": kr.Feature(beside, column="a")})
    write = (lambda: kr.save(tmp_path, saved)) if way == "save" else lambda: saved.export(tmp_path)
    with stuck_on_the_disk(write) as threads:
        lookup = threads.submit(both, {"a": IDS})
        until(is_waiting)
        assert finishes(lambda: (train(apart), train(beside), saved.read(IDS), saved.state_dict()))
        assert not lookup.done()
    if way == "save":
        kr.load(tmp_path, written := kr.Table(1))
    assert contents(written if way == "save" else kr.MappedTable(tmp_path)) == {1: [1]}
    assert len(saved) == 5


def test_ctrl_c_ends_the_wait_for_another_threads_save(tmp_path):
    table = table_of({1: 1})
    with stuck_on_the_disk(lambda: kr.save(tmp_path, table)) as threads:
        threads.submit(lambda: (until(is_waiting), signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            table(IDS)
    assert contents(table) == {1: [1]}


def test_a_table_is_exported_whole_while_a_thread_trains_and_evicts(tmp_path):
    table, stop = kr.Table(4, seed=1, capacity=2000), threading.Event()
    optimizer, first_rows = kr.optim.SGD(table, lr=0), kr.Table(4, seed=1)(torch.arange(10_000))

    def keep_training():
        while not stop.is_set():
            table(torch.randint(10_000, (1500,))).sum().backward()
            optimizer.step()

    with ThreadPoolExecutor(1) as threads:
        training = threads.submit(keep_training)
        try:
            until(lambda: table.stats()["evictions"])
            exports = [table.export(tmp_path) for _ in range(20)]
        finally:
            stop.set()
        training.result()
    for exported in exports:
        assert len(exported) == 2000
        assert exported.read(exported.ids())[0].equal(first_rows[exported.ids()])


def test_readers_do_not_starve_a_writer():
    table, stop = table_of({1: [1.0] * 64}), threading.Event()

    def keep_reading():
        while not stop.is_set():
            table.read(torch.ones(20_000, dtype=torch.int64))

    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(keep_reading) for _ in range(4)]
        is_done = finishes(lambda: [table(torch.tensor([key])) for key in range(50)])
        stop.set()
    assert (is_done, [reader.result() for reader in readers]) == (True, [None] * 4)


def test_the_export_of_a_frozen_table_does_not_delay_the_training_beside_it(tmp_path):
    frozen, trained = table_of({1: 1}).requires_grad_(False), kr.Table(1)
    emb = kr.Embeddings({"a": kr.Feature(frozen), "b": kr.Feature(trained, column="a")})
    optimizer = kr.optim.SGD(emb)
    with stuck_on_the_disk(lambda: frozen.export(tmp_path)):
        assert finishes(lambda: (emb({"a": IDS}).concat().sum().backward(), optimizer.step()))


def test_no_table_changes_once_a_save_has_noted_the_rest_of_the_job(tmp_path):
    table, writers = table_of({1: 1}), []

    def write_meanwhile(*_):
        writers.append(threading.Thread(target=table.write, args=([2], [[2.0]])))
        writers[0].start()
        until(is_waiting)

    with table.register_state_dict_post_hook(write_meanwhile):
        kr.save(tmp_path, table)
    writers[0].join()
    kr.load(tmp_path, table)
    assert contents(table) == {1: [1]}
