"""`clip_grad_value_` against torch's, on dense copies of the tables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import keyrow as kr
from tests import ranks
from tests.reference import assert_near

IDS = torch.arange(6)
BAGS = st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=3, max_size=3)


def model_and_twins(device="cpu"):
    torch.manual_seed(0)
    tables = kr.Table(3, device=device), kr.Table(20, device=device)
    twins = nn.ParameterList([torch.randn(6, table.dim) for table in tables])
    for table, twin in zip(tables, twins, strict=True):
        table.write(IDS, twin)
    features = {"a": kr.Feature(tables[0]), "b": kr.Feature(tables[0], pool="mean")}
    return kr.Embeddings(features | {"c": kr.Feature(tables[1], pool="max")}).to(device), twins


def pooled(twins, bags):
    return torch.cat(
        [
            nn.functional.embedding_bag(
                bags.values.long(), twin, bags.offsets, mode=mode, include_last_offset=True
            )
            for twin, mode in zip([twins[0], *twins], ["sum", "mean", "max"], strict=True)
        ],
        dim=1,
    )


@settings(max_examples=10)
@given(plan=st.lists(st.one_of(BAGS, st.sampled_from(["value", "norm"])), max_size=6))
def test_clipping_and_lookups_in_any_order_match_torch(device, plan):
    emb, twins = model_and_twins(device)
    optimizers = kr.optim.SGD(emb, lr=1), torch.optim.SGD(twins, lr=1)
    for action in [[[0, 0], [1], []], *plan, "value"]:
        if action == "value":
            kr.optim.clip_grad_value_(emb, 0.5)
            nn.utils.clip_grad_value_(twins, 0.5)
        elif action == "norm":
            assert_near(kr.optim.clip_grad_norm_(emb, 2), nn.utils.clip_grad_norm_(twins, 2))
        else:
            bags, gradient = kr.Ragged.from_lists(action), torch.randn(3, 26)
            emb(dict.fromkeys("abc", bags)).concat().backward(gradient.to(device))
            pooled(twins, bags).backward(gradient)
    for optimizer in optimizers:
        optimizer.step()
    for table, twin in zip((emb.source_a, emb.source_c), twins, strict=True):
        assert_near(table.read(IDS)[0], twin)


def test_ids_without_a_row_are_left_out_and_counted_once(device):
    table = kr.Table(1, init=0, admit_after=3, device=device)
    optimizer = kr.optim.SGD(table, lr=1)
    table(torch.tensor([7, 7, 7, 8, 8])).sum().backward()
    kr.optim.clip_grad_value_(table, 2)
    optimizer.step()
    assert table.ids().tolist() == [7]
    assert_near(table.read([7])[0], [[-2]])


def test_no_id_has_a_row(device):
    table = kr.Table(1, admit_after=3, device=device)
    optimizer = kr.optim.SGD(table, lr=1)
    table(torch.tensor([7])).sum().backward()
    kr.optim.clip_grad_value_(table, 2)
    optimizer.step()
    assert len(table) == 0


@pytest.mark.parametrize("sparse", [False, True])
def test_dense_parameters_are_clipped_by_their_sums(sparse):
    dense = nn.Embedding(3, 1, sparse=sparse)
    dense(torch.tensor([0, 0, 0, 1])).sum().backward()
    kr.optim.clip_grad_value_(dense, 2)
    assert dense.weight.grad.to_dense().tolist() == [[2], [1], [0]]


@pytest.mark.parametrize("bound", [-1, float("nan")])
def test_a_bad_bound_is_named(bound):
    with pytest.raises(ValueError, match="clip_value"):
        kr.optim.clip_grad_value_(kr.Table(1), bound)


def bags_of(rank):
    return kr.Ragged.from_lists([[0, 1, rank], [2, 5 - rank], []])


def clip_a_shard():
    emb = kr.shard(model_and_twins()[0])
    optimizer = kr.optim.SGD(emb, lr=1)
    emb(dict.fromkeys("abc", bags_of(torch.distributed.get_rank()))).concat().sum().backward()
    kr.optim.clip_grad_value_(emb, 0.9)
    optimizer.step()
    return emb.source_a.read(IDS)[0]


def test_shards_clip_the_mean_over_the_ranks():
    _, twins = model_and_twins()
    (sum(pooled(twins, bags_of(rank)).sum() for rank in range(2)) / 2).backward()
    assert_near(sum(ranks.run(2, clip_a_shard)), twins[0] - twins[0].grad.clamp(-0.9, 0.9))
