"""Models on `meta`, TorchRec's `state_dict`, and keyrow's own ways to copy, save and shard."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import keyrow as kr
from keyrow import errors
from keyrow.integrations.torchrec import convert, weights
from tests import ranks
from tests.reference import contents
from tests.test_docs import ROOT, TORCHREC_PAGES, run_page
from tests.torchrec.models import (
    DIM,
    KEYS,
    MODELS,
    ROWS,
    assert_same_weights,
    bag_collection,
    converted_copy,
    dlrm,
    inputs,
    optimizers_for,
    sequence_collection,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ITEMS = "embedding_bags.goods.weight"


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 170)


def tables_of(model):
    return model.sparse_arch.embedding_bag_collection.embedding_bags


@pytest.mark.parametrize(
    ("settings", "bound"), [({}, ROWS**-0.5), ({"weight_init_min": -2, "weight_init_max": 2}, 2)]
)
def test_a_meta_collection_becomes_empty_tables_with_its_bound(settings, bound):
    model = convert(bag_collection("meta", **settings))
    assert [len(table) for table in model.embedding_bags.values()] == [0, 0, 0]
    batch = KeyedJaggedTensor(KEYS, torch.arange(800), lengths=torch.ones(800, dtype=int))
    rows = model(batch).values()
    assert -bound <= rows.min() < -0.95 * bound < 0.95 * bound < rows.max() <= bound


@pytest.mark.parametrize("settings", [{"init_fn": nn.init.ones_}, {"weight_init_min": 0.0}])
def test_first_values_that_keyrow_cannot_draw_are_warned_of(settings):
    with pytest.warns(UserWarning, match="init_fn or uneven bounds"):
        convert(bag_collection("meta", **settings))
    model = convert(bag_collection(**settings))
    with pytest.warns(UserWarning, match="init_fn or uneven bounds"):
        model.reset_parameters()
    assert [len(table) for table in model.embedding_bags.values()] == [0, 0, 0]


@pytest.mark.parametrize("way", ["only the collection", "to_empty", "assign"])
def test_a_meta_model_loads_torchrecs_weights_and_trains_on(way):
    original = MODELS["dcn"](bag_collection())
    with torch.device("cpu" if way == "only the collection" else "meta"):
        model = convert(MODELS["dcn"](bag_collection("meta")))
    if way == "to_empty":
        model.to_empty(device="cpu")
    state = copy.deepcopy(original.state_dict())
    model.load_state_dict(state, assign=way == "assign")
    assert state.keys() == original.state_dict().keys()
    assert_close(*(train(m, optimizers_for(m, "SGD"), [[0], [1]]) for m in (model, original)))
    assert_same_weights(model, original)


def test_a_meta_buffer_that_no_load_will_fill_is_warned_of():
    with torch.device("meta"):
        model = nn.Sequential(dlrm("meta"), nn.BatchNorm1d(1))
    with pytest.warns(UserWarning, match=r"buffers \['0.inter_arch.triu_indices'\] are on"):
        convert(model)


def test_a_sequence_collection_loads_too():
    original, model = sequence_collection(), convert(sequence_collection("meta"))
    model.load_state_dict({key: value.half() for key, value in original.state_dict().items()})
    assert_same_weights(model, original.half().float(), atol=0, rtol=0)


@pytest.mark.parametrize("capacity", [None, ROWS])
def test_loading_leaves_no_other_rows(capacity):
    original, model = bag_collection(), convert(bag_collection())
    model.lookup.source_goods = table = kr.Table(DIM, capacity=capacity, evict="lru")
    table.write(torch.tensor([-1, 3, ROWS]), torch.ones(3, DIM))
    model.load_state_dict(original.state_dict())
    assert model.embedding_bags["goods"] is table
    assert_same_weights(model, original, atol=0, rtol=0)


def test_loading_is_strict():
    model, state = convert(bag_collection()), bag_collection().state_dict()
    model.load_state_dict(state)
    state["embedding_bags.other.weight"] = state.pop(ITEMS)
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*source_goods.*Unexpected.*other\.weight"):
        model.load_state_dict(state)
    keys = model.load_state_dict(state, strict=False)
    assert keys == (["lookup.source_goods.header"], ["embedding_bags.other.weight"])
    with pytest.raises(RuntimeError, match=f"Unexpected.*{ITEMS}"):
        model.load_state_dict(model.state_dict() | {ITEMS: torch.ones(ROWS, DIM)})


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(ROWS + 1, DIM), r"shape \(21, 4\) in the state_dict, but \(20, 4\)"),
        (torch.ones(ROWS, 1), r"shape \(20, 1\)"),
        (torch.ones(ROWS, DIM, device="meta"), "meta device"),
        (torch.ones(ROWS, DIM, dtype=torch.uint8), "tensor of floats"),
        ([1.0], "whole tensor, not list"),
    ],
)
def test_a_weight_that_does_not_fit_is_named_and_no_table_changes(weight, message):
    original = bag_collection()
    model = converted_copy(original)
    with pytest.raises(errors.KeyrowError, match=f"{ITEMS}.*{message}"):
        model.load_state_dict(bag_collection().state_dict() | {ITEMS: weight})
    assert_same_weights(model, original)


def test_a_table_that_cannot_take_the_rows_is_named(tmp_path):
    model, state = convert(bag_collection()), bag_collection().state_dict()
    optimizer = kr.optim.SGD(model)
    model(inputs()[1]).values().sum().backward()
    with pytest.raises(errors.UsageError, match="gradients pending"):
        model.load_state_dict(state)
    optimizer.zero_grad()
    model.lookup.source_goods = model.lookup.source_goods.export(tmp_path / "goods")
    with pytest.raises(
        errors.InvalidTypeError, match=f"{ITEMS} cannot be loaded into a MappedTable"
    ):
        model.load_state_dict(state)
    model.lookup.source_goods = kr.Table(DIM, capacity=ROWS - 1)
    with pytest.raises(errors.InvalidValueError, match="more than the capacity"):
        model.load_state_dict(state)
    for dim in DIM - 1, DIM + 1:
        model.lookup.source_goods = kr.Table(dim)
        with pytest.raises(errors.InvalidValueError, match=f"{ITEMS} has rows of width {DIM}"):
            model.load_state_dict(state)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_loading_makes_no_second_copy_of_the_rows(monkeypatch):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    monkeypatch.setattr(weights, "_BYTES_AT_ONCE", 1 << 20)
    weight = torch.ones(100_000, 256, dtype=torch.float16)
    config = EmbeddingBagConfig(*weight.shape, "goods")
    model = convert(EmbeddingBagCollection([config], device=torch.device("meta")))
    model.load_state_dict({ITEMS: weight})
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    model.load_state_dict({ITEMS: weight})
    assert peak() - before < weight.nbytes / 2


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "state_dict", "save"])
def test_a_copy_gives_the_same_outputs_and_is_apart(way, tmp_path):
    model, other = convert(dlrm()), convert(dlrm("meta"))
    train(model, optimizers_for(model), [[0]])
    if way == "state_dict":
        other.load_state_dict(model.state_dict())
    elif way == "save":
        kr.save(tmp_path, model)
        kr.load(tmp_path, other)
    else:
        other = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    expected = model(*inputs())
    assert_close(other(*inputs()), expected, atol=0, rtol=0)
    other.load_state_dict((original := dlrm()).state_dict())
    assert_same_weights(other, original)
    assert_close(model(*inputs()), expected, atol=0, rtol=0)


def train_sharded(state, shard_first, folder):
    model = convert(dlrm("meta"))
    if shard_first:
        kr.shard(model)
    model.load_state_dict(state)
    wrapped = DistributedDataParallel(model if shard_first else kr.shard(model))
    seeds = [[2 * step + dist.get_rank()] for step in range(3)]
    train(wrapped, optimizers_for(model, "SGD"), seeds)
    kr.save(folder, wrapped)
    return set(contents(tables_of(model)["goods"]))


@pytest.mark.parametrize("shard_first", [False, True])
def test_two_ranks_train_as_torchrec_does_in_one_process(shard_first, tmp_path):
    original = dlrm()
    first, second = ranks.run(2, train_sharded, original.state_dict(), shard_first, tmp_path)
    assert sorted([*first, *second]) == list(range(ROWS))
    train(original, optimizers_for(original, "SGD"), [[0, 1], [2, 3], [4, 5]])
    kr.load(tmp_path, model := convert(dlrm("meta")))
    assert_same_weights(model, original)


@pytest.mark.parametrize("name", TORCHREC_PAGES)
def test_the_docs_run(name, tmp_path, monkeypatch):
    run_page(ROOT / "docs" / name, tmp_path, monkeypatch)
