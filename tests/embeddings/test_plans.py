"""What a plan does ahead of a batch must hold for every batch, mode and source."""

import cProfile
import pstats
import threading

import pytest
import torch
from torch import nn

import keyrow as kr
from keyrow.kernels.cpu import threads
from tests.reference import POOLS, assert_near, contents, pool_bags, table_of


def calls_in_a_step(count, value):
    emb = kr.Embeddings({str(n): kr.Feature(kr.Table(2)) for n in range(count)})
    optimizer, batch = kr.optim.Adam(emb), dict.fromkeys(emb.features, value)
    for _ in range(2):
        with cProfile.Profile() as profile:
            emb(batch).concat().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "value", [torch.arange(4), torch.ones(4, 2).long(), kr.Ragged.from_lists([[1, 2], []])]
)
def test_a_further_feature_costs_a_step_at_most_eight_calls(value):
    assert calls_in_a_step(30, value) - calls_in_a_step(10, value) <= 8 * 20


@pytest.mark.parametrize("pool", [*POOLS, "tile", None])
def test_mapped_tables_of_every_stored_type_pool_beside_a_table(device, pool, tmp_path):
    values, ids, lengths = torch.randn(6, 21), torch.tensor([5, 0, 9, 0, 3, 2]), [3, 0, 1, 2]
    dtypes = ["float32", "float16", "int8"] if pool in ("sqrtn", "max") else ["int8"]
    sources = [kr.MappedTable.create(tmp_path / d, range(6), values, dtype=d) for d in dtypes]
    sources.insert(1, table_of({0: [1.0] * 21}, device).requires_grad_(False))
    options = {"length": 2} if pool == "tile" else {}
    features = {
        str(n): kr.Feature(s, pool=pool, column="x", **options) for n, s in enumerate(sources)
    }
    weights, own = ((torch.arange(1.0, 7) / 4).requires_grad_() for _ in range(2))
    out = kr.Embeddings(features)({"x": kr.Ragged.from_lengths(ids, lengths, weights)})
    actual = torch.stack([each if pool else each.values for each in out.values()])
    expected = torch.stack(
        [pool_bags(s.read(ids)[0].cpu(), own, lengths, pool, **options) for s in sources]
    )
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_near(actual, expected)
    assert_near(weights.grad, own.grad, 1e-3)


def test_a_large_batch_of_many_shapes_gives_the_same_bits_on_any_number_of_threads(set_threads):
    lengths = torch.randint(0, 30, (1500,))
    bags = kr.Ragged.from_lengths((torch.rand(int(lengths.sum())) ** 3 * 9000).long(), lengths)
    batch = {"bags": bags, "one": torch.randint(99, (1500,)), "few": torch.randint(999, (1500, 3))}
    gradient = torch.randn(1500, 15)

    def train(count):
        set_threads(count)
        shared, other = kr.Table(5, seed=1), kr.Table(5, seed=2)
        emb = kr.Embeddings({n: kr.Feature(other if n == "one" else shared) for n in batch})
        optimizer = kr.optim.SGD(emb, lr=1)
        emb(batch).concat().backward(gradient)
        norm = kr.optim.clip_grad_norm_(emb, 1e9)
        optimizer.step()
        return shared.read(torch.arange(9000))[0], norm

    rows, norm = train(1)
    assert all(a.equal(b) for n in (2, 7) for a, b in zip(train(n), (rows, norm), strict=True))
    ids = torch.cat([bags.values, batch["few"].flatten()])
    terms = gradient[:, :5].repeat_interleave(lengths, 0), gradient[:, 10:].repeat_interleave(3, 0)
    expected = kr.Table(5, seed=1)(torch.arange(9000)).index_add(0, ids, -torch.cat(terms))
    assert_near(rows[ids], expected[ids], 1e-3)


def test_a_plan_follows_each_tables_own_mode():
    first, second = kr.Table(1), kr.Table(1)
    emb = kr.Embeddings({"a": kr.Feature(first), "b": kr.Feature(second, transform=nn.Identity())})
    sizes = []
    for key, change in enumerate([first.eval, emb.train, lambda: second.requires_grad_(False)]):
        change()
        emb(dict.fromkeys("ab", torch.tensor([key])))
        sizes.append((len(first), len(second)))
    assert sizes == [(0, 1), (1, 2), (2, 2)]


def test_the_caller_may_reuse_its_ids_and_offsets_even_if_rows_then_leave(device):
    table = table_of({1: 0, 2: 0, 3: 0}, device)
    optimizer, bags = kr.optim.SGD(table, lr=1), kr.Ragged.from_lists([[1], [2, 2]])
    out = kr.Embeddings({"x": kr.Feature(table)})({"x": bags}).concat()
    bags.values.fill_(3), bags.offsets.zero_(), table.remove([1])
    out.sum().backward()
    optimizer.step()
    assert contents(table) == {2: [-2], 3: [0]}


def test_another_thread_fans_out_to_train_but_not_to_serve(set_threads, monkeypatch):
    set_threads(2)
    table, teams, fan_out = kr.Table(4), [], threads.fan_out
    optimizer, ids, seen = kr.optim.SGD(table), torch.arange(20_000), []
    monkeypatch.setattr(threads, "fan_out", lambda *a: teams.append(a[2]) or fan_out(*a))

    def work():
        for call in lambda: table(ids).sum().backward(), optimizer.step, lambda: table.eval()(ids):
            call()
            seen.append(set(teams))
            teams.clear()

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert seen == [{2}, {2}, set()]


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        (lambda ids: (ids, ids), 0),
        (lambda ids: (ids, ids[:]), 3),
        (lambda ids: [ids.int()] * 2, 3),
        (lambda ids: [ids[:, None]] * 2, 3),
    ],
)
def test_two_columns_count_as_one_only_if_they_are_one_flat_tensor(columns, rows):
    table = kr.Table(1, admit_after=2)
    emb = kr.Embeddings({name: kr.Feature(table) for name in "ab"})
    emb(dict(zip("ab", columns(torch.arange(3)), strict=True)))
    assert len(table) == rows


def test_a_lazy_batch_is_asked_once_for_each_column_and_features_may_be_subclassed():
    class Lazy:
        keys = __iter__ = lambda _: iter("x")

        def __getitem__(self, column):
            return torch.arange(3)

    class OnX(kr.Feature):
        def __init__(self, source):
            super().__init__(source, column="x")

    table = kr.Table(1, admit_after=2)
    kr.Embeddings({"a": OnX(table), "b": OnX(table)})(Lazy())
    assert (len(table), table.stats()["waiting"]) == (0, 3)


def test_a_gradient_that_has_no_memory_counts_as_zeros():
    table = table_of({1: 2})
    optimizer = kr.optim.SGD(table, lr=1, weight_decay=0.25)
    table(torch.tensor([1])).sgn().sum().backward()
    optimizer.step()
    assert contents(table) == {1: [1.5]}
