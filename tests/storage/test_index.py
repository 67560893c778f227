"""The index against a dict, above all while its ids move to new buckets."""

import mmap

import numpy as np
import pytest

from keyrow.kernels.cpu import index as kernels
from keyrow.storage import index as index_module
from keyrow.storage.columns import Column
from keyrow.storage.index import Index
from tests.faults import at_every_moment, failed_at

BUCKETS_A_PAGE = mmap.PAGESIZE // 64
# Shares of the range of hashes into which many ids crowd. Those at the end wrap around.
CROWDS = {"even": (0, 1), "start": (0, 0.01), "middle": (0.5, 0.51), "end": (0.99, 1)}


@pytest.fixture(autouse=True)
def _small_moves(monkeypatch):
    monkeypatch.setattr(index_module, "_SHORTEST_MOVE", 1)
    monkeypatch.setattr(index_module, "_DISCARDED_AT_ONCE", BUCKETS_A_PAGE)


def ids_hashed_into(low, high, count, rng):
    ids = rng.integers(-(2**63), 2**63, int(2 * count / (high - low)))
    mixed = ids.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ids[(low <= mixed / 2**64) & (mixed / 2**64 < high)][:count]


def left_to_move(index):
    old_count, boundary = index._directory[kernels.OLD_COUNT :]
    return max(old_count - boundary, 0)


def in_a_move(size=3000):
    """An index in which each id is its own slot, and that has just begun a move."""
    index = Index()
    while len(index) < size or left_to_move(index):
        index.insert(np.arange(len(index), len(index) + 10))
    while not left_to_move(index):
        index.insert(np.arange(len(index), len(index) + 10))
    return index


def assert_holds_its_slots(index):
    assert index.find(np.arange(len(index) + 1)).tolist() == [*range(len(index)), -1]


class Model:
    """Slots come off a stack of freed ones, and else count upwards."""

    def __init__(self):
        self.slots, self.free = {}, []

    def insert(self, ids):
        for key in ids.tolist():
            if key not in self.slots:
                self.slots[key] = self.free.pop() if self.free else len(self.slots)
        return self.find(ids)

    def erase(self, ids):
        erased = [self.slots.pop(key) for key in ids.tolist() if key in self.slots]
        self.free += erased
        return erased

    def find(self, ids):
        return [self.slots.get(key, -1) for key in ids.tolist()]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("crowd", CROWDS)
def test_an_index_is_a_dict_in_the_middle_of_moves(crowd, seed):
    rng, index, model, steps_in_moves = np.random.default_rng(seed), Index(), Model(), 0
    crowded = ids_hashed_into(*CROWDS[crowd], 2000, rng)
    pool = np.concatenate([[0, -1], crowded, ids_hashed_into(0, 1, 6000, rng)])
    for _ in range(500):
        if rng.random() < 0.7:
            ids = rng.choice(pool, rng.integers(400 if rng.random() < 0.02 else 30))
            assert index.insert(ids).tolist() == model.insert(ids)
        else:
            ids = rng.choice(pool, 60)
            slots = index.find(ids)
            assert index.erase(slots[slots >= 0]).tolist() == model.erase(ids)
        assert index.find(pool).tolist() == model.find(pool)
        steps_in_moves += left_to_move(index) > 0
    assert len(index) == len(model.slots)
    assert steps_in_moves > 30


def test_a_move_keeps_pace_with_the_ids_added_and_gives_pages_back(monkeypatch):
    index, discarded = in_a_move(), []
    monkeypatch.setattr(Column, "discard", lambda _, *rows: discarded.extend(range(*rows)))
    old_count = index._directory[kernels.OLD_COUNT]
    while left := left_to_move(index):
        index.insert(np.arange(len(index), len(index) + 10))
        assert left - left_to_move(index) <= 20
    assert len(index) < 0.72 * kernels.LANES * old_count
    assert len(discarded) == len(set(discarded)) > old_count - 3 * BUCKETS_A_PAGE


def test_a_large_insertion_ends_one_move_and_makes_the_next():
    index = in_a_move()
    index.insert(np.arange(10 * len(index)))
    assert_holds_its_slots(index)


@pytest.mark.parametrize("added", [100, 50_000])
def test_a_reserve_that_fails_leaves_the_index_whole(added):
    def trial(number):
        index = in_a_move()
        has_failed = failed_at(number, lambda: index.reserve(added))
        assert_holds_its_slots(index)
        index.insert(np.arange(len(index) + added))
        assert_holds_its_slots(index)
        # An id that had moved twice would outlive its erasure.
        index.erase(index.used_slots())
        assert (index.find(np.arange(index.extent)) == -1).all()
        return has_failed

    at_every_moment(trial)


def test_a_rebuild_in_the_middle_of_a_move_starts_over():
    index = in_a_move()
    assert index.rebuild(100, np.empty(0, np.int32))
    for size in range(100, 600, 50):
        index.insert(np.arange(size))
        assert_holds_its_slots(index)
