from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyrow as kr
from tests.reference import EXTREME_IDS, splitmix64

IDS = st.lists(st.sampled_from(EXTREME_IDS) | st.integers(-5, 5), max_size=30)


def longs(values):
    return torch.tensor(values, dtype=torch.int64)


@given(IDS)
def test_unique_matches_a_counter(ids):
    distinct, reverse, counts = kr.ops.unique(longs(ids))
    assert list(zip(distinct.tolist(), counts.tolist(), strict=True)) == list(Counter(ids).items())
    assert distinct[reverse].tolist() == ids


@given(IDS, st.sampled_from([1, 7, 65536]), st.integers(1, 5))
def test_partition_follows_the_documented_hash(ids, partitions, ranks):
    distinct, sizes, reverse = kr.ops.ids_partition(longs(ids), partitions, ranks)
    assert distinct[reverse].tolist() == ids
    assert [part.tolist() for part in distinct.split(sizes.tolist())] == [
        [key for key in dict.fromkeys(ids) if splitmix64(key) % partitions % ranks == rank]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("stride", [1, 2**16])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_patterned_ids_spread_within_two_percent_of_even(stride, ranks):
    sizes = kr.ops.ids_partition(torch.arange(400_000) * stride, 65536, ranks)[1]
    assert (sizes * ranks / 400_000 - 1).abs().max() < 0.02


def test_int32_stays_int32():
    ids = torch.tensor([0, 5, 5], dtype=torch.int32)
    assert kr.ops.unique(ids)[0].dtype == kr.ops.merge_offsets([ids, ids]).dtype == torch.int32


def test_offsets_of_whole_tables_give_the_packed_layout():
    encoded = kr.ops.ids_encode([longs([1]), longs([]), longs([1])], longs([0, 1, 2]) << 52)
    assert encoded.tolist() == [1, 2 << 52 | 1]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("unique", [longs([3, 1, 3])]),
        ("ids_partition", [longs([3, 1, 3]), 16, 2]),
        ("ids_encode", [[longs([3, 1]), longs([2])], longs([0, 10])]),
        ("merge_offsets", [[longs([0, 1]), longs([0, 2, 2])]]),
        ("jagged_segment_ids", [longs([2, 0, 1])]),
        ("jagged_segment_ids", [longs([2, 0, 1]), 3]),
    ],
)
def test_opcheck(name, arguments):
    outcome = torch.library.opcheck(getattr(torch.ops.keyrow, name), tuple(arguments))
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ids_encode", [[longs([2**63 - 1])], [1]], "overflow"),
        ("ids_encode", [[longs([-(2**63)])], [-1]], "overflow"),
        ("ids_encode", [[longs([1])], [0, 1]], "table_ids has length 2"),
        ("ids_encode", [[longs([1])], [2**63]], "int64"),
        ("merge_offsets", [[longs([1, 2])]], "start at 0"),
        ("merge_offsets", [[longs([0, 2, 1])]], "fall"),
        ("merge_offsets", [[torch.tensor([0, 2**30], dtype=torch.int32)] * 2], "overflow"),
        ("merge_offsets", [[]], "empty"),
        ("jagged_segment_ids", [longs([2, -1])], r"lengths\[1\] is -1"),
        ("jagged_segment_ids", [longs([2]), 3], "add up to 2"),
        ("ids_partition", [longs([2]), 8, 0], "world_size"),
        ("unique", [torch.ones(2)], "int32 or int64"),
    ],
)
def test_bad_input_is_named(name, arguments, message):
    with pytest.raises(kr.KeyrowError, match=message):
        getattr(kr.ops, name)(*arguments)
