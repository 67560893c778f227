"""What takes the place of a source or a transform is what runs."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import keyrow as kr
from tests.reference import contents, table_of

BATCH = dict.fromkeys(["user", "a.friend"], torch.tensor([1, 2]))


@pytest.fixture
def emb():
    """Both features share the table and the transform. It has been called."""
    table, transform = table_of({1: 1, 2: -2}), nn.ReLU()
    emb = kr.Embeddings({name: kr.Feature(table, transform=transform) for name in BATCH})
    assert emb(BATCH).concat().tolist() == [[1, 1], [0, 0]]
    return emb


@pytest.mark.parametrize(
    "replace",
    [
        setattr,
        nn.Module.add_module,
        nn.Module.set_submodule,
        lambda emb, name, module: emb._modules.update({name: module}),
    ],
)
def test_a_new_part_serves_every_feature_that_shared_the_old(emb, replace):
    old, new = weakref.ref(emb.source_user), table_of({1: 3, 2: -4})
    replace(emb, "source_user", new)
    replace(emb, "transform_user", nn.LeakyReLU(0.5))
    for each in copy.deepcopy(emb), emb:
        assert each._features["user"].source is each.source_user
        assert each(BATCH).concat().tolist() == [[3, 3], [-2, -2]]
    assert emb.features["a.friend"].source is new
    gc.collect()
    assert old() is None


def test_a_feature_can_be_given_parts_of_its_own_and_lose_them(emb):
    setattr(emb, "source_a%2Efriend", table_of({1: 5, 2: -6}))
    setattr(emb, "transform_a%2Efriend", None)
    assert emb(BATCH).concat().tolist() == [[1, 5], [0, -6]]
    del emb.transform_user
    assert emb(BATCH).concat().tolist() == [[1, 5], [-2, -6]]


def test_a_mapped_table_and_a_table_take_each_others_place(emb, tmp_path):
    table = emb.source_user
    for row in 7.0, 8.0:
        emb.source_user = kr.MappedTable.create(tmp_path, [1], [[row]])
        assert (emb(BATCH)["user"].tolist(), emb.state_dict()) == ([[row], [0]], {})
    emb.source_user = table
    assert emb(BATCH)["user"].tolist() == [[1], [0]]


@pytest.mark.parametrize("wrap", [lambda table: table, torch.compile], ids=["plain", "compiled"])
def test_a_new_table_trains_and_is_saved(emb, wrap, tmp_path):
    stale, new = kr.optim.SGD(emb), table_of({1: 3, 2: 4})
    emb.source_user = wrap(new)
    with pytest.raises(kr.KeyrowError, match="no keyrow optimizer trains it"):
        emb(BATCH).concat().sum().backward()
    optimizer = kr.optim.SGD(emb, lr=1)
    emb(BATCH).concat().sum().backward()
    stale.step(), optimizer.step()
    kr.save(tmp_path, emb)
    emb.source_user = kr.Table(1)
    kr.load(tmp_path, emb)
    assert contents(emb.source_user) == {1: [1], 2: [2]}


def test_a_converted_batch_norm_runs(emb):
    emb.transform_user = nn.BatchNorm1d(1)
    emb(BATCH)
    emb = nn.SyncBatchNorm.convert_sync_batchnorm(emb).eval()
    assert emb(BATCH)["user"].equal(emb.transform_user(torch.tensor([[1.0], [-2.0]])))


@pytest.mark.parametrize("part", [None, nn.Embedding(3, 1)])
def test_what_is_no_source_is_refused_by_its_feature(emb, part):
    emb.source_user = part
    for _ in range(2):
        with pytest.raises(kr.KeyrowError, match=r"feature 'user' was replaced.*source must be"):
            emb(BATCH)
