"""`Embeddings` takes a `KeyedJaggedTensor` as it takes the same bags in a dict."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrec import KeyedJaggedTensor

import keyrow as kr
from keyrow import errors
from tests.remote.stores import DictStore
from tests.torchrec.models import KEYS, jagged


def as_dict(batch):
    columns, inverse = {}, batch.inverse_indices_or_none()
    for number, (key, bags) in enumerate(batch.to_dict().items()):
        picks = inverse[1][number].tolist() if inverse else range(batch.stride())
        parts = bags.to_dense(), bags.to_dense_weights()
        columns[key] = kr.Ragged.from_lists(*(part and [part[n] for n in picks] for part in parts))
    return columns


@given(st.integers(0, 999), st.booleans(), st.sampled_from([None, [3, 1, 2, 5]]), st.booleans())
def test_every_pool_gives_what_it_gives_for_a_dict(seed, weighted, strides, has_unpooled):
    items = kr.Table(3, seed=1)
    features = {
        pool: kr.Feature(items, pool=pool, column=key)
        for pool, key in zip(["sum", "mean", "max"], KEYS[::-1], strict=False)
    }
    if has_unpooled:
        features["tile"] = kr.Feature(items, pool="tile", length=2, column="item")
        features["user"] = kr.Feature(kr.Table(2, seed=2), pool=None)
    emb = kr.Embeddings(features)
    batch = jagged(seed, weighted=weighted, dtype=torch.int32, strides=strides)
    expected, actual = dict(copy.deepcopy(emb)(as_dict(batch))), dict(emb(batch))
    for out in (actual, expected) * has_unpooled:
        out["user"] = out["user"].values, out["user"].offsets
    assert_close(actual, expected)


def test_a_keys_ids_count_once_however_many_features_read_it():
    table = kr.Table(2, admit_after=2)
    columns = {"a": "a", "again": "a", "b": "b"}
    emb = kr.Embeddings({name: kr.Feature(table, column=key) for name, key in columns.items()})
    emb(KeyedJaggedTensor(["a", "b"], torch.tensor([1, 2, 2, 3]), lengths=torch.tensor([2, 2])))
    assert table.ids().tolist() == [2]


def test_a_batch_of_no_examples():
    empty = KeyedJaggedTensor(["a"], torch.empty(0), lengths=torch.empty(0))
    assert kr.Embeddings({"a": kr.Feature(kr.Table(2))})(empty).concat().shape == (0, 2)


UNEVEN = {"stride_per_key_per_rank": [[1], [3]]}
BAD = {
    "lacks ..b.., and has only ..a., .c.": {"keys": ["a", "c"]},
    "must be an integer tensor": {"values": torch.ones(4)},
    "add up to 5": {"lengths": torch.tensor([1, 1, 1, 2])},
    "of -1 or more": {"lengths": torch.tensor([3, -1, 1, 1])},
    "needs 2 lengths": {"lengths": torch.tensor([2, 1, 1])},
    r"weights of shape \(3,\)": {"weights": torch.ones(3)},
    "different batch sizes": UNEVEN,
    "inverse_indices lack ..b": {**UNEVEN, "inverse_indices": (["a"], torch.tensor([[0]]))},
    "past its 1 bags": {**UNEVEN, "inverse_indices": (["a", "b"], torch.tensor([[1], [1]]))},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_batch_is_named_and_adds_no_row(message):
    table, ones = kr.Table(2), torch.ones(4, dtype=torch.int64)
    emb = kr.Embeddings({"a": kr.Feature(table), "b": kr.Feature(table)})
    batch = KeyedJaggedTensor(
        **{"keys": ["a", "b"], "values": ones, "lengths": ones} | BAD[message]
    )
    with pytest.raises(errors.KeyrowError, match=message):
        emb(batch)
    assert len(table) == 0


def test_a_store_that_needs_the_original_keys_says_so():
    with kr.Cache(DictStore(key="{key}"), kr.Payload(2)) as cache:
        emb = kr.Embeddings({"user": kr.Feature(cache)})
        with pytest.raises(errors.MissingKeyError, match=r"needs 'user\.keys'"):
            emb(jagged())
