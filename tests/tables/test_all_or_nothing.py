"""Whatever cuts a change short, the table is as it was before, or as it would be after."""

import copy
import itertools
import threading

import pytest
import torch
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

import keyrow as kr
from keyrow.kernels.cpu import compiler
from keyrow.kernels.cpu.pointers import Int64s
from keyrow.lookups import growth
from keyrow.storage.index import Index
from tests.faults import at_every_moment, failed_at, finishes, signalled_at, start_child
from tests.reference import contents, table_of

OLD, NEW, NEWER = torch.arange(600).split([12, 288, 300])
LIMITS = {
    "growing": {},
    "evicting": {"capacity": 20, "ttl_steps": 2},
    "admitting": {"capacity": 300, "evict": "lfu", "admit_after": 2, "max_waiting": 400},
}


class Trainer:
    """A table with free slots, optimizer state, a record of changes and rows that are due."""

    def __init__(self, limits):
        pretrained = table_of({20: [5, 5], 21: [6, 6]})
        self.table = kr.Table(2, init=pretrained, seed=1, **LIMITS[limits])
        self.optimizer = kr.optim.Adam(self.table, lr=0.1)
        self.train(OLD)
        self.earlier = self.table.state_dict()
        self.table._table_state.storage.track_changes()
        self.train(OLD[6:])
        self.table.remove(OLD[:2])

    def backward(self, ids):
        self.table(ids.repeat(2)).square().sum().backward()

    def train(self, ids):
        self.backward(ids)
        self.optimizer.step()

    def start(self, change):
        """What has to come before a change, and then the change itself as a function."""
        if change in ("step", "first step"):
            if change == "first step":
                self.optimizer = kr.optim.Adagrad(self.table, lr=0.1)
            self.backward(OLD[8:])
        return {
            "lookup": lambda: self.table(NEW.repeat(2)),
            "write": lambda: self.table.write(torch.arange(10, 28), torch.ones(18, 2)),
            "remove": lambda: self.table.remove(OLD[4:9]),
            "load": lambda: self.table.load_state_dict(self.earlier),
        }.get(change, self.optimizer.step)

    def state(self):
        return {name: tensor.tolist() for name, tensor in self.table.state_dict().items()}


CHANGES = ["lookup", "write", "remove", "step", "first step", "load"]


@pytest.fixture(params=CHANGES)
def change(request):
    return request.param


@pytest.mark.parametrize("limits", ["evicting", "admitting"])
@pytest.mark.parametrize("way", ["Ctrl-C", "a handler that reads"])
def test_a_signal_finds_the_table_before_a_change_or_after_it(limits, change, way):
    reference = Trainer(limits)
    work, whole = reference.start(change), [reference.state()]
    work()
    whole.append(reference.state())

    def trial(moment):
        trainer, seen = Trainer(limits), []
        handlers = [] if way == "Ctrl-C" else [lambda *_: seen.append(trainer.state())]
        was_signalled = signalled_at(moment, trainer.start(change), *handlers)
        assert finishes(lambda: trainer.table.remove([-1])), "a claim was left behind"
        assert all(state in whole for state in [*seen, trainer.state()])
        return was_signalled

    at_every_moment(trial, step=5)


@pytest.mark.parametrize("limits", LIMITS)
def test_a_change_that_fails_is_taken_back_and_can_be_made_again(limits, change):
    def trial(number):
        trainer, untouched = Trainer(limits), Trainer(limits)
        work, same_work = trainer.start(change), untouched.start(change)
        # A lookup's last launch only pools, when the table has changed.
        if not failed_at(number + (change == "lookup"), Trainer(limits).start(change)):
            return False
        assert failed_at(number, work)
        assert contents(copy.deepcopy(trainer.table)) == contents(untouched.table)
        counters = "rows", "steps", "inserts", "evictions", "expiries", "refusals"
        assert all(trainer.table.stats()[n] == untouched.table.stats()[n] for n in counters)
        for each, own_work in (trainer, work), (untouched, same_work):
            own_work()
            each.optimizer.step()
            for ids in NEWER[:15], NEWER[:15], NEWER[:15], NEWER[:18]:
                each.train(ids)
        # A failed lookup may count as a use, so other rows may have been evicted.
        ours, expected = contents(trainer.table), contents(untouched.table)
        assert len(ours) == len(expected)
        assert all(ours[key] == expected[key] for key in ours.keys() & expected)
        assert ours.keys() >= set(NEWER[:18].tolist())
        return True

    at_every_moment(trial)


def test_a_failure_in_one_table_takes_back_the_others_of_the_lookup():
    def trial(number):
        tables = [table_of({1: 1}), table_of({1: 1, 2: 2}, capacity=2)]
        emb = kr.Embeddings({str(n): kr.Feature(t, column="x") for n, t in enumerate(tables)})
        if has_failed := failed_at(number, lambda: emb({"x": torch.tensor([7, 8])})):
            held = [sorted(table.ids().tolist()) for table in tables]
            assert held in ([[1], [1, 2]], [[1, 7, 8], [7, 8]])
        return has_failed

    at_every_moment(trial)


def test_a_table_that_cannot_be_put_back_refuses_everything_but_a_load(tmp_path, monkeypatch):
    kr.save(tmp_path, table := table_of({1: 1}))
    with monkeypatch.context() as patch:
        patch.setattr(growth, "evict_all", lambda _: 1 / 0)
        patch.setattr(Index, "rebuild", lambda *_: [][0])
        with pytest.raises(ZeroDivisionError):
            table(torch.tensor([2]))
    for use in table.ids, lambda: table.read([1]), lambda: kr.save(tmp_path, table):
        with pytest.raises(kr.KeyrowError, match=r"middle of a change.*IndexError"):
            use()
    kr.load(tmp_path, table)
    assert contents(table) == {1: [1]}


def test_a_child_that_is_forked_while_a_thread_trains_gets_a_whole_table():
    table, stop = kr.Table(4, seed=1, capacity=2000), threading.Event()
    optimizer, everyone = kr.optim.SGD(table, lr=0), torch.arange(10_000)
    first_rows = kr.Table(4, seed=1)(everyone).detach()

    def train():
        while not stop.is_set():
            table(torch.randint(len(everyone), (1500,))).sum().backward()
            optimizer.step()

    def check():
        rows, found = table.read(everyone)
        assert rows[found].equal(first_rows[found])
        assert len(table) == found.sum() <= 2000
        table.remove(everyone)

    (trainer := threading.Thread(target=train)).start()
    codes = []
    for _ in range(40):
        (child := start_child(check)).join(60)
        codes.append(child.exitcode)
        child.kill()
    stop.set()
    trainer.join()
    assert codes == [0] * 40


def compile_and_launch():
    def double(start: int, stop: int, values: Int64s) -> int:
        return 2 * values[start]

    assert compiler.kernel(double)(1, torch.tensor([21])) == 42


def test_a_child_that_is_forked_while_a_thread_compiles_can_compile(monkeypatch):
    is_compiling, compile_now, calls = threading.Event(), compiler._compile, itertools.count()

    def slowly(function):
        if not next(calls):
            is_compiling.set()
            threading.Event().wait(0.2)
        return compile_now(function)

    monkeypatch.setattr(compiler, "_compile", slowly)
    threading.Thread(target=compile_and_launch).start()
    is_compiling.wait()
    (child := start_child(compile_and_launch)).join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "lock", [global_compiler_lock, ffi.lib._lock], ids=["compiles for Numba", "frees LLVM's code"]
)
def test_a_child_can_compile_whatever_a_thread_did_with_numba_at_the_fork(lock):
    is_held = threading.Event()

    def hold():
        with lock:
            is_held.set()
            threading.Event().wait(0.2)

    threading.Thread(target=hold).start()
    is_held.wait()
    (child := start_child(compile_and_launch)).join(60)
    child.kill()
    assert child.exitcode == 0
