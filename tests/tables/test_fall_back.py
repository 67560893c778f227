import copy
import pickle

import pytest
import torch
from torch import nn

import keyrow as kr
from tests.reference import POOLS, assert_near, contents, pool_bags, table_of
from tests.remote.stores import DictStore

PRETRAINED = {7: [3.0, 4.0], 8: [1.0, -2.0]}
IDS = torch.tensor([7, 8, 9, 8])
EXPECTED = [[5, 6], [1, -2], [0, 0], [1, -2]]


@pytest.fixture
def table(device, tmp_path):
    """It has trained 7. Only its source has 8, and nothing has 9."""
    source = kr.MappedTable.create(tmp_path / "source", list(PRETRAINED), list(PRETRAINED.values()))
    return table_of({7: [5, 6]}, device, init=source, fall_back=True)


@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode", "frozen"])
def test_outside_training_an_unknown_id_reads_the_sources_row(table, mode):
    table.train(mode != "eval").requires_grad_(mode != "frozen")
    with getattr(torch, mode, torch.enable_grad)():
        assert table(IDS).tolist() == EXPECTED
        assert table(IDS[:0]).shape == (0, 2)
    assert contents(table) == {7: [5, 6]}


def test_read_and_copies_fall_back_too(table):
    for each in table, copy.deepcopy(table), pickle.loads(pickle.dumps(table)):
        rows, found = each.read(IDS)
        assert (rows.tolist(), found.tolist()) == (EXPECTED, [True, True, False, True])


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("has_transform", [False, True])
def test_every_pool_sees_the_rows_beside_a_table_that_trains(table, pool, has_transform):
    transform, other = nn.Sigmoid() if has_transform else None, kr.Table(1, device=table.device)
    features = {"a": kr.Feature(other), "b": kr.Feature(table, pool=pool, transform=transform)}
    table.requires_grad_(False)
    weights = torch.tensor([0.5, 2.0, 1.0, 3.0])
    bags = kr.Ragged(IDS, torch.tensor([0, 3, 3, 4]), weights)
    out = kr.Embeddings(features)({"a": torch.arange(3), "b": bags})
    rows = torch.tensor(EXPECTED, dtype=torch.float32)
    rows = rows.sigmoid() * (IDS != 9)[:, None] if has_transform else rows
    assert_near(out["b"], pool_bags(rows, weights, [3, 0, 1], pool))
    assert (len(other), len(table)) == (3, 1)


def test_training_and_the_default_are_as_without_it():
    source = table_of(PRETRAINED)
    assert not kr.Table(2, init=source).eval()(IDS).any()
    waiting = kr.Table(2, init=source, admit_after=2, fall_back=True)
    assert waiting(IDS).tolist() == [[0, 0], [1, -2], [0, 0], [1, -2]]
    assert waiting.eval()(IDS)[0].tolist() == [3, 4]


def test_only_own_rows_are_published_and_exported(table, tmp_path):
    version = kr.publish(table, store := DictStore())
    assert list(store.values) == ["7"]
    with pytest.warns(match="only the table's own rows"):
        assert contents(table.export(tmp_path / "export")) == {7: [5, 6]}
    table.remove([7])
    kr.publish(table, store, since=version)
    assert not store.values


def test_it_needs_a_source():
    with pytest.raises(kr.KeyrowError, match="init must be a Source"):
        kr.Table(2, fall_back=True)
