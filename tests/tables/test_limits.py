"""Capacity, admission and expiry."""

import pytest
import torch

import keyrow as kr
from tests.reference import contents


def train(table, *batches, optimizer=None):
    optimizer = optimizer or kr.optim.SGD(table, lr=1)
    for ids in batches:
        table(torch.as_tensor(ids, dtype=torch.int64)).sum().backward()
        optimizer.step()
    return sorted(table.ids().tolist())


@pytest.mark.parametrize(("evict", "kept"), [("lfu", [1, 3]), ("lru", [2, 3])])
def test_who_leaves(device, evict, kept):
    table = kr.Table(1, capacity=2, evict=evict, device=device)
    assert train(table, [1, 1, 1, 1, 2], [2], [3]) == kept


def test_old_hits_fade_under_lfu():
    table = kr.Table(1, capacity=3, evict="lfu")
    assert 1 in train(table, [1] * 900, [2], [3], [4], [5])
    assert 1 not in train(table, *([key] * 200 for key in range(10, 60)))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_sampling_keeps_the_hot_ids_of_a_large_table(evict):
    table, hot = kr.Table(1, capacity=50_000, evict=evict), torch.arange(8000)
    for step in range(40):
        train(table, hot[step % 2 :: 2], torch.arange(4000) + (step + 2) * 10_000)
    assert len(table) == 50_000
    assert table.stats()["inserts"] == 8000 + 40 * 4000


def test_rows_in_use_stay_and_a_gradient_finds_only_its_own_id(device):
    table = kr.Table(1, init=0, capacity=2, device=device)
    optimizer = kr.optim.SGD(table, lr=1)
    first, second = table(torch.tensor([1, 2])), table(torch.tensor([3, 4]))
    (first.sum() + 5 * second.sum()).backward()
    optimizer.step()
    assert (contents(table), table.stats()["refusals"]) == ({1: [-1], 2: [-1]}, 2)

    late = table(torch.tensor([1, 2]))
    optimizer.step()
    table(torch.tensor([3, 4]))
    late.sum().backward()
    optimizer.step()
    assert contents(table) == {3: [0], 4: [0]}


def test_a_reused_slot_starts_clean(device):
    table = kr.Table(1, init=0, capacity=1, device=device)
    train(table, [1], [1], [2], [3], [4], optimizer=kr.optim.Adagrad(table, lr=1))
    assert contents(table) == {4: [pytest.approx(-1)]}


def test_admission_counts_occurrences_before_dedupe(device):
    table = kr.Table(1, init=1, admit_after=3, device=device)
    assert (table(torch.tensor([1, 1, 1, 2, 2])) != 0).flatten().tolist() == [True] * 3 + [
        False
    ] * 2
    assert table.stats()["waiting"] == 1
    assert table(torch.tensor([2])).item() != 0


def test_the_waiting_room_is_bounded():
    table = kr.Table(1, admit_after=2, max_waiting=1000)
    sizes = []
    for start in range(0, 40_000, 500):
        train(table, torch.arange(start, start + 500))
        sizes.append(table.stats()["bytes"])
    assert (len(table), table.stats()["waiting"], sizes[-1]) == (0, 1000, sizes[20])


def test_rows_expire_after_their_steps(device):
    table = kr.Table(1, ttl_steps=2, device=device)
    assert train(table, [1, 2], [2]) == [1, 2]
    assert train(table, [2]) == [2]
    assert train(table, [], []) == []
    assert table.stats()["expiries"] == 2


def test_a_table_without_limits_keeps_no_counters():
    plain, limited = kr.Table(4), kr.Table(4, capacity=10**6, ttl_steps=9)
    for table in plain, limited:
        train(table, torch.arange(10_000))
    assert limited.stats()["bytes"] - plain.stats()["bytes"] == 16 * 10_000


def test_one_lookup_may_bring_more_ids_than_can_wait():
    table = kr.Table(1, admit_after=2, max_waiting=2)
    assert train(table, [0, 1, 2, 3, 4, 4]) == [4]
    assert table.stats()["waiting"] == 2
