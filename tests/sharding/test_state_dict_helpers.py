"""Torch's `get_state_dict` and its kin keep every row or are refused, and never step a table."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions as Options
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import keyrow as kr
from tests import ranks
from tests.reference import contents
from tests.sharding.fsdp_jobs import mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

IDS = torch.arange(8).repeat(2)
refused = partial(pytest.raises, kr.KeyrowError, match=r"keyrow\.save")
GETTING = [{}, {"full_state_dict": True}, {"cpu_offload": True}, {"ignore_frozen_params": True}]
WRAPPERS = {
    "plain": lambda model: model,
    "compiled": partial(torch.compile, backend="eager"),
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh_of(2)),
}


def new_model():
    """One step without a lookup would empty its table."""
    table = kr.Table(2, capacity=50, ttl_steps=1, admit_after=2)
    return nn.Sequential(table, nn.Linear(2, 1))


def trained(model, dense=torch.optim.Adam):
    optimizers = kr.optim.Adam(model, lr=0.1), dense(model.parameters(), lr=0.01)
    model(IDS).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return optimizers


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", GETTING, ids=str)
@pytest.mark.parametrize("wrapper", ["plain", "compiled"])
def test_a_models_state_goes_there_and_back(wrapper, options):
    trained(model := new_model())
    expected, wrap = copy.deepcopy(model.state_dict()), WRAPPERS[wrapper]
    state = helpers.get_model_state_dict(wrap(model), options=Options(**options))
    assert_same(dict(state), dict(expected))
    helpers.set_model_state_dict(wrap(other := new_model()), state, options=Options(**options))
    assert len(other[0]) == 8
    assert_same([other.state_dict(), model.state_dict()], [expected] * 2)


def test_a_table_under_two_names_and_a_lone_one():
    def twice(table):
        return torch.compile(nn.ModuleDict({"a": table, "b": nn.Sequential(table)}))

    trained(model := new_model())
    for build in twice, torch.compile, lambda table: table:
        state = helpers.get_model_state_dict(build(model[0]))
        helpers.set_model_state_dict(build(other := new_model()[0]), state)
        assert contents(other) == contents(model[0])


def test_a_frozen_table_cannot_be_ignored():
    (model := new_model())[0].requires_grad_(False)
    for whole in model, model[0]:
        with refused():
            helpers.get_model_state_dict(whole, options=Options(ignore_frozen_params=True))


def ask_for_optimizers(form, is_pending):
    """Gives the table after a later step. The form None asks nothing."""
    torch.manual_seed(0)
    own, dense = trained(model := kr.shard(new_model()))
    if is_pending:
        model(IDS).sum().backward()
    given = {"own": own, "both": [dense, own], "combined": kr.optim.Combined(dense, own)}
    whole, optimizers = (model[1], own) if form == "apart" else (model, given.get(form))
    state = helpers.get_optimizer_state_dict(model, dense)
    state["param_groups"][0]["lr"] = 7
    for helper in [
        helpers.get_state_dict,
        helpers.get_optimizer_state_dict,
        partial(helpers.set_optimizer_state_dict, optim_state_dict=state),
        partial(helpers.set_state_dict, model_state_dict={}, optim_state_dict=state),
    ] * bool(form):
        with refused():
            helper(whole, optimizers)
    assert [each.param_groups[0]["lr"] for each in (own, dense)] == [0.1, 0.01]
    assert len(model[0]) > 0
    model(IDS).square().sum().backward()
    own.step()
    return contents(model[0])


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("form", ["own", "both", "combined", "apart"])
def test_keyrows_optimizers_are_refused_before_anything_changes(form, is_pending):
    assert ask_for_optimizers(form, is_pending) == ask_for_optimizers(None, is_pending)
    asked, left = (ranks.run(2, ask_for_optimizers, each, is_pending) for each in (form, None))
    assert asked == left


def move_dense_optimizer(folder, wrapper, kind, options):
    """As torch's tutorial does it: the state of a new optimizer is the template to load into."""
    options, wrap = Options(**options), WRAPPERS[wrapper]
    _, dense = trained(model := wrap(kr.shard(new_model())), kind)
    state = helpers.get_optimizer_state_dict(model, dense, options=options)
    fresh = kind((other := wrap(kr.shard(new_model()))).parameters(), lr=5)
    if not options.full_state_dict:
        dcp.save(state, checkpoint_id=folder)
        state = helpers.get_optimizer_state_dict(other, fresh, options=options)
        dcp.load(state, checkpoint_id=folder)
    helpers.set_optimizer_state_dict(other, fresh, state, options=options)
    actual, expected = (
        [{k: getattr(v, "_local_tensor", v) for k, v in each.state[p].items()} for p in parameters]
        for each, parameters in ((fresh, other.parameters()), (dense, model.parameters()))
    )
    assert_same(actual, expected)
    assert fresh.param_groups[0]["lr"] == 0.01


FLAT, FULL = {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}
BROADCAST = FULL | {"cpu_offload": True, "broadcast_from_rank0": True}


@pytest.mark.parametrize("options", [{}, FLAT, FULL], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_dense_optimizer_that_was_given_all_parameters(tmp_path, kind, options):
    move_dense_optimizer(tmp_path, "plain", kind, options)


@pytest.mark.parametrize("options", [{}, FLAT, FULL, BROADCAST], ids=str)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_dense_optimizer_on_two_ranks(tmp_path, wrapper, options):
    ranks.run(2, move_dense_optimizer, tmp_path, wrapper, torch.optim.Adam, options)


def move_shards(wrapper):
    wrap = WRAPPERS[wrapper]
    _, dense = trained(wrapped := wrap(model := kr.shard(new_model())))
    with pytest.warns(match="only this rank's rows"):
        state, optimizer_state = helpers.get_state_dict(wrapped, dense)
    fresh = torch.optim.Adam((target := wrap(other := kr.shard(new_model()))).parameters())
    helpers.set_state_dict(target, fresh, model_state_dict=state, optim_state_dict=optimizer_state)
    assert contents(other[0]) == contents(model[0])
    with torch.no_grad():
        assert_same(target(IDS), wrapped(IDS))
    for offload in False, True:
        with refused():
            helpers.get_model_state_dict(wrapped, options=Options(**FULL, cpu_offload=offload))
    return len(other[0])


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp"])
def test_each_rank_gets_and_sets_its_shard_and_none_passes_for_the_whole(wrapper):
    assert sum(ranks.run(2, move_shards, wrapper)) == 8


def set_a_whole_state(state, is_sharded):
    model = kr.shard(new_model()) if is_sharded else new_model()
    own = dict(state) if dist.get_rank() == 0 else {}
    for strict in True, False:
        with refused():
            helpers.set_model_state_dict(model, own, options=Options(**BROADCAST, strict=strict))
    assert not torch.equal(model[1].weight, state["1.weight"])
    dense = {name: tensor for name, tensor in own.items() if name.startswith("1.")}
    helpers.set_model_state_dict(model, dense, options=Options(**BROADCAST, strict=False))
    assert torch.equal(model[1].weight, state["1.weight"])
    if is_sharded:
        with refused():
            helpers.set_model_state_dict(model, state, options=Options(**FULL))
    else:
        helpers.set_model_state_dict(model, state, options=Options(**FULL))
    return len(model[0])


@pytest.mark.parametrize(("is_sharded", "rows"), [(True, 0), (False, 8)])
def test_rank_0_may_broadcast_dense_weights_but_no_rows(is_sharded, rows):
    trained(model := new_model())
    assert ranks.run(2, set_a_whole_state, model.state_dict(), is_sharded) == [rows] * 2


def test_watching_for_the_helpers_breaks_no_graph():
    model = new_model()

    @torch.compile(backend="eager", fullgraph=True)
    def walk(x):
        model.eval()
        return x + len(list(model[0].children()))

    assert walk(torch.ones(1)) == 1
    assert not model[0].training


def test_dense_state_alone_does_not_bring_up_the_tables_anchor():
    _, dense = trained(
        model := new_model(), lambda parameters, lr: torch.optim.Adam([*parameters][1:], lr)
    )
    weights, moments = helpers.get_state_dict(model, dense)
    outcome = helpers.set_state_dict(
        model,
        dense,
        model_state_dict={name: weights[name] for name in ("1.weight", "1.bias")},
        optim_state_dict=moments,
        options=Options(**FULL, strict=False),
    )
    assert outcome == (["0.header"], [])
    assert list(moments["state"]) == ["1.weight", "1.bias"]
