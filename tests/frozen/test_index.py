import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keyrow.frozen.index import FrozenIndex
from tests.reference import EXTREME_IDS

COUNT = 50_000
STEPS = np.arange(COUNT)


def check(ids, others):
    ids = np.array(ids, np.int64)
    index, distinct = FrozenIndex(ids), np.unique(ids)
    slots = index(torch.from_numpy(distinct))
    assert len(set(slots.tolist()) - {0}) == len(distinct) == index.id_count
    assert sorted(index.ids().tolist()) == distinct.tolist()
    assert not index(torch.from_numpy(np.setdiff1d(np.array(others, np.int64), ids))).any()
    return index


ids = st.lists(st.sampled_from(EXTREME_IDS) | st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9))


@given(ids, ids)
def test_each_id_has_a_slot_of_its_own_and_no_other_has_one(known, others):
    check(known, [*others, *EXTREME_IDS])


def first_bucket_count():
    return len(FrozenIndex(STEPS).moduli)


PATTERNS = {
    "random": lambda: np.random.default_rng(0).integers(-(2**63), 2**63, COUNT),
    "sequential": lambda: STEPS - COUNT // 2,
    "multiples of 2**16": lambda: STEPS << 16,
    "multiples of 2**47": lambda: STEPS << 47,
    "a grid": lambda: (STEPS // 250 << 32) + STEPS % 250,
    "multiples of the bucket count": lambda: STEPS * first_bucket_count(),
    "multiples of the small moduli": lambda: STEPS * math.lcm(*range(1, 32)),
    "full buckets": lambda: (
        STEPS // 24 + STEPS % 24 * first_bucket_count() * math.lcm(*range(1, 28))
    ),
    "one id": lambda: STEPS * 0,
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_pattern_of_ids_costs_more_than_12_bytes_an_id_or_another_result(pattern):
    ids = PATTERNS[pattern]()
    index = check(ids, ids + 1)
    assert sum(buffer.nbytes for buffer in index.buffers()) <= 12 * COUNT
    torch.testing.assert_close(FrozenIndex(ids).state_dict(), index.state_dict())
