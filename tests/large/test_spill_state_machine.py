"""A table that spills against one in memory, bit for bit, through any sequence of calls."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import keyrow as kr
from tests.exports.models import every_pool, is_delta
from tests.large.twins import prefetched
from tests.reference import EXTREME_IDS, contents
from tests.remote.stores import DictStore

pytestmark = pytest.mark.filterwarnings("ignore:this step did not train")
IDS = st.lists(st.sampled_from([*EXTREME_IDS, *range(1, 12)]), max_size=7)
OPTIMIZERS = {
    "SGD": {"momentum": 0.5},
    "Adagrad": {},
    "RowwiseAdagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {},
}


class Side:
    """A table with all that is around it. Each method gives what the two sides must agree on."""

    def __init__(self, folder, optimizer, **options):
        self.folder, self.kind, self.options = folder, optimizer, options
        self.store, self.published, self.losses = DictStore(), None, []
        self.build()

    def build(self):
        torch.manual_seed(0)
        self.table = kr.Table(3, init=1.0, **self.options)
        self.model = every_pool(self.table)
        self.change_optimizer(self.kind)

    def change_optimizer(self, kind):
        self.kind = kind
        self.optimizer = getattr(kr.optim, kind)(self.model, lr=0.1, **OPTIMIZERS[kind])

    def look_up(self, ids, learns):
        weights = torch.linspace(0.5, 2, len(ids), requires_grad=True)
        bags = kr.Ragged.from_lengths(ids, [len(ids) // 2, 0, len(ids) - len(ids) // 2], weights)
        out = self.model.train(learns)({"bags": bags})
        parts = out.concat(), out["tile"], out["rows"].values, self.table(ids)
        whole = torch.cat([part.flatten() for part in parts])
        self.losses.append((whole.sin().sum(), weights))
        return whole.tolist()

    def backward(self):
        loss, weights = self.losses.pop(0)
        loss.backward()
        return weights.grad.tolist()

    def step(self, clip):
        norm = clip == "norm" and kr.optim.clip_grad_norm_(self.table, 0.5).item()
        if clip == "value":
            kr.optim.clip_grad_value_(self.table, 0.5)
        self.optimizer.step()
        self.losses.clear()
        return norm

    def write(self, ids):
        self.losses.clear()
        try:
            return self.table.write(ids, torch.linspace(-1, 1, 3 * len(ids)).view(-1, 3))
        except ValueError as error:  # they do not fit the capacity
            return str(error)

    def remove(self, ids):
        self.losses.clear()
        return self.table.remove(ids)

    def save(self, incremental, load):
        self.optimizer.zero_grad()
        kr.save(self.folder / "saved", self.model, incremental=incremental)
        if load:
            self.losses.clear()
            self.build()
            kr.load(self.folder / "saved", self.model)
        return len(list((self.folder / "saved").iterdir()))

    def publish(self):
        self.published = kr.publish(self.table, self.store, since=self.published)
        return self.store.values

    def export(self, incremental):
        version = kr.export(self.folder / "export", self.table, incremental=incremental)
        with kr.Served(self.folder / "export", self.table).pinned() as served:
            assert contents(served) == contents(self.table)
        return is_delta(self.folder / "export", version)

    def copied(self):
        return contents(copy.deepcopy(self.table))

    def state(self):
        state = self.table.state_dict()
        header = json.loads(bytes(state.pop("header"))) | {
            "changes": None
        }  # which has random names
        return header, {name: tensor.tolist() for name, tensor in state.items()}


class SpilledAndNot(RuleBasedStateMachine):
    @initialize(
        limits=st.fixed_dictionaries(
            {},
            optional={
                "capacity": st.just(9),
                "admit_after": st.just(6),
                "ttl_steps": st.just(3),
                "stored_dtype": st.just("bfloat16"),
            },
        ),
        resident=st.sampled_from([1, 4, 8]),
        on_disk=st.sampled_from([True, True, False]),
        optimizer=st.sampled_from(list(OPTIMIZERS)),
    )
    def make(self, limits, resident, on_disk, optimizer):
        self.folder, self.resident = Path(tempfile.mkdtemp()), resident
        spill = kr.Disk(self.folder / "spill", resident=resident)
        spill = spill if on_disk else kr.HostMemory(resident=resident)
        self.spilled = Side(self.folder / "spilled", optimizer, spill=spill, **limits)
        self.plain = Side(self.folder / "plain", optimizer, **limits)
        for ids in torch.arange(1, 7), torch.arange(7, 12):
            self.look_up(ids.tolist(), learns=True, backward=True)
            self.step(None)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def both(self, method, *arguments):
        assert method(self.spilled, *arguments) == method(self.plain, *arguments)

    @rule(ids=IDS, learns=st.sampled_from([True, True, False]), backward=st.booleans())
    def look_up(self, ids, learns, backward):
        self.both(Side.look_up, torch.tensor(ids, dtype=torch.int64), learns)
        if backward:
            self.both(Side.backward)

    @precondition(lambda self: self.plain.losses)
    @rule()
    def backward(self):
        self.both(Side.backward)

    @rule(clip=st.sampled_from([None, "norm", "value"]))
    def step(self, clip):
        self.both(Side.step, clip)

    @rule(ids=IDS)
    def whole_step(self, ids):
        self.step(None)
        self.look_up(ids, learns=True, backward=True)
        self.step(None)
        assert self.spilled.table.stats()["resident"] <= max(self.resident, len(set(ids)))

    @rule(ids=IDS)
    def prefetch(self, ids):
        prefetched(self.spilled.model, {"bags": torch.tensor(ids, dtype=torch.int64)})

    @rule(method=st.sampled_from([Side.write, Side.remove]), ids=IDS)
    def edit(self, method, ids):
        self.both(method, ids)

    @rule(kind=st.sampled_from(list(OPTIMIZERS)))
    def change_optimizer(self, kind):
        self.both(Side.change_optimizer, kind)

    @rule(incremental=st.booleans(), load=st.booleans())
    def save(self, incremental, load):
        self.both(Side.save, incremental, load)

    @rule(method=st.sampled_from([Side.publish, Side.copied]))
    def read_all(self, method):
        self.both(method)

    @rule(incremental=st.booleans())
    def export(self, incremental):
        self.both(Side.export, incremental)

    @invariant()
    def all_agrees(self):
        self.both(Side.state)


TestSpilledAndNot = SpilledAndNot.TestCase
TestSpilledAndNot.settings = settings(
    max_examples=40, stateful_step_count=30, phases=[Phase.generate]
)
