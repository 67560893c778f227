"""Bags as a tuple `(values, lengths)` or `(values, lengths, weights)`."""

import pytest
import torch

import keyrow as kr
from tests import ranks
from tests.reference import POOLS, assert_near, contents, pool_bags, table_of

IDS, LENGTHS, WEIGHTS = torch.tensor([1, 2, 2, 3]), torch.tensor([1, 0, 3]), torch.arange(4.0) + 1


@pytest.mark.parametrize("pool", [*POOLS, None])
@pytest.mark.parametrize("weights", [(), (None,), (WEIGHTS,)], ids=["two", "none", "weights"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_tuple_pools_and_trains(pool, weights, dtype):
    rows = torch.randn(4, 2, requires_grad=True)
    table = table_of(dict(enumerate(rows.tolist())))
    optimizer, other = kr.optim.SGD(table, lr=1), kr.Table(1).requires_grad_(False)
    features = {"bags": kr.Feature(table, pool=pool), "other": kr.Feature(other)}
    batch = {"bags": (IDS.to(dtype), LENGTHS.to(dtype), *weights), "other": (IDS, LENGTHS.flip(0))}
    out = kr.Embeddings(features)(batch)["bags"]
    expected = pool_bags(rows[IDS], (*weights, None)[0], LENGTHS.tolist(), pool)
    assert_near(out if pool else out.values, expected)
    (out if pool else out.values).square().sum().backward()
    expected.square().sum().backward()
    optimizer.step()
    assert_near(table.read(torch.arange(4))[0], rows - rows.grad)


def test_a_table_gives_a_ragged_for_a_tuple():
    table = table_of({1: 10.0, 2: 20.0}).eval()
    assert table((IDS, LENGTHS, WEIGHTS)).tolist() == [[[10]], [], [[40], [60], [0]]]


def test_two_tuples_with_one_tensor_of_values_count_once():
    table = kr.Table(1, admit_after=2)
    model = kr.Embeddings({"a": kr.Feature(table), "b": kr.Feature(table)})
    model({"a": (IDS, LENGTHS), "b": (IDS, LENGTHS.flip(0))})
    assert table.ids().tolist() == [2]


def _rows_after_a_sharded_step():
    model = kr.shard(kr.Embeddings({"bags": kr.Feature(kr.Table(1, init=0))}))
    optimizer = kr.optim.SGD(model, lr=1)
    model({"bags": (IDS, LENGTHS, WEIGHTS)}).concat().sum().backward()
    optimizer.step()
    return contents(model.source_bags)


def test_a_sharded_table_takes_a_tuple():
    first, second = ranks.run(2, _rows_after_a_sharded_step)
    assert first | second == {1: [-1], 2: [-5], 3: [-4]}


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        ((IDS, torch.tensor([5, -1])), "bag 1 of .* has the negative length -1"),
        ((IDS, torch.tensor([1, 2])), "add up to 3, but there are 4 values"),
        ((IDS, torch.tensor([2**63 - 1, 2**63 - 1, 6])), f"add up to {2**64 + 4}"),
        ((IDS, LENGTHS[:0]), "add up to 0"),
        ((IDS, LENGTHS.float()), "lengths of .* must be integers"),
        ((IDS.float(), LENGTHS), "must be an integer tensor"),
        ((IDS, LENGTHS, WEIGHTS[:3]), r"4 ids, but weights of shape \(3,\)"),
        ((IDS[None], LENGTHS), "must be 1-D"),
        ((IDS, [1, 3]), r"not \(Tensor, list\)"),
        ((IDS,), r"not \(Tensor\)"),
    ],
)
def test_a_bad_tuple_is_refused_and_adds_no_row(bags, message):
    table = kr.Table(1)
    for call in table, lambda bags: kr.Embeddings({"bags": kr.Feature(table)})({"bags": bags}):
        with pytest.raises(kr.KeyrowError, match=message):
            call(bags)
    assert len(table) == 0
