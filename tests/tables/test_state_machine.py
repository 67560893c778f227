"""A table against a dict, through any sequence of calls."""

import shutil
import tempfile
from collections import Counter

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import keyrow as kr
from tests.reference import EXTREME_IDS, DictTable, assert_near, assert_same_rows

IDS = st.lists(st.sampled_from([*EXTREME_IDS, 1, 2]), max_size=5)


class TableAndDict(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([None, 5]),
        evict=st.sampled_from(["lru", "lfu"]),
        admit_after=st.sampled_from([1, 1, 3]),
        ttl_steps=st.sampled_from([None, 2]),
    )
    def make(self, capacity, evict, admit_after, ttl_steps):
        self.capacity, self.admit_after, self.ttl_steps = capacity, admit_after, ttl_steps
        self.evict, self.folder = evict if capacity else "lru", tempfile.mkdtemp()
        self.build(seed=1)
        self.model, self.firsts = DictTable(2, "Adam", lr=0.1), kr.Table(2, seed=1)
        self.waiting, self.uses, self.last_call, self.last_step = Counter(), Counter(), {}, {}
        self.calls = self.steps = 0
        self.pinned, self.pending = set(), False

    def build(self, seed):
        limits = {
            name: getattr(self, name) for name in ("capacity", "evict", "admit_after", "ttl_steps")
        }
        self.table = kr.Table(2, seed=seed, **limits)
        self.optimizer = kr.optim.Adam(self.table, lr=0.1)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def forget(self, key):
        self.model.remove(key)
        self.pinned.discard(key)
        self.uses.pop(key, None)

    def note_use(self, ids):
        """Then evict. Among equally bad rows the table may choose, so its choice is checked."""
        self.calls += 1
        for key in ids:
            self.uses[key] += 1
            self.last_call[key], self.last_step[key] = self.calls, self.steps
        gone = self.model.rows.keys() - set(self.table.ids().tolist())
        assert len(gone) == max(len(self.model.rows) - (self.capacity or 99), 0)
        candidates = self.model.rows.keys() - self.pinned - set(ids)
        assert gone <= candidates

        def worth(key):
            return self.uses[key] * (self.evict == "lfu"), self.last_call[key]

        assert sorted(map(worth, gone)) == sorted(map(worth, candidates))[: len(gone)]
        for key in gone:
            self.forget(key)

    @rule(ids=IDS, backward=st.booleans())
    def look_up(self, ids, backward):
        actual = self.table(torch.tensor(ids, dtype=torch.int64))
        self.pinned |= self.model.rows.keys() & ids
        self.waiting.update(key for key in ids if key not in self.model.rows)
        for key in dict.fromkeys(ids):
            if self.waiting[key] >= self.admit_after and len(self.pinned) < (self.capacity or 99):
                self.model.write([key], self.firsts(torch.tensor([key])).detach())
                self.pinned.add(key)
                del self.waiting[key]
        self.note_use([key for key in ids if key in self.model.rows])
        expected, gradient = self.model(ids), torch.randn(len(ids), 2)
        assert_near(actual, expected)
        if backward and expected.requires_grad:
            actual.backward(gradient)
            expected.backward(gradient.double())
            self.pending = True

    @rule()
    def step(self):
        self.optimizer.step()
        self.model.step()
        self.steps, self.pinned, self.pending = self.steps + 1, set(), False
        for key in list(self.model.rows):
            if self.steps - self.last_step[key] > (self.ttl_steps or 10**9):
                self.forget(key)

    @rule(ids=IDS)
    def write(self, ids):
        if len(self.pinned | set(ids)) <= (self.capacity or 99):
            rows = torch.randn(len(ids), 2)
            self.table.write(ids, rows)
            self.model.write(ids, rows)
            self.waiting -= Counter(dict.fromkeys(ids, 10**6))
            self.note_use(ids)

    @precondition(lambda self: not self.pending)
    @rule(ids=IDS)
    def remove(self, ids):
        assert self.table.remove(ids) == len(self.model.rows.keys() & ids)
        for key in ids:
            self.forget(key)
            self.waiting.pop(key, None)

    @precondition(lambda self: not self.pending)
    @rule(incremental=st.booleans(), load=st.booleans())
    def save(self, incremental, load):
        kr.save(self.folder, self.table, optimizers=[self.optimizer], incremental=incremental)
        if load:
            self.build(seed=2)
            kr.load(self.folder, self.table, optimizers=[self.optimizer])

    @invariant()
    def rows_agree(self):
        assert_same_rows(self.table, self.model, 1e-3)


TestTableAndDict = TableAndDict.TestCase
TestTableAndDict.settings = settings(max_examples=60, stateful_step_count=40)
