"""Values that Polars, pandas, NumPy and plain dicts hold keep their identity on the way in."""

import io
import math
from collections import deque
from types import MappingProxyType
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash

import keyrow as kr
from keyrow.data.files.memory import to_arrow
from keyrow.data.numbers import CellError
from keyrow.ids import NULL_ID
from tests.data.batches import hashed


def both_ways(table, kind):
    """What a loader gives for the column `x`, if an encoder gives the same."""
    [batch] = kr.Loader(table, columns={"x": kind}, batch_size=100, prefetch=0)
    assert kr.Encoder({"x": kind})(table)["x"].tolist() == batch["x"].tolist()
    return batch["x"].tolist()


def hashed_bytes(data):
    return int.from_bytes(xxhash.xxh64_digest(data), signed=True)


def objects():
    """Equal values that lie at different addresses."""
    values = ["".join("ann"), "".join("ann"), int("1000"), int("1000"), None, "7"]
    return pl.Series("x", values, dtype=pl.Object)


OBJECT_IDS = [hashed("ann"), hashed("ann"), 1000, 1000, NULL_ID, 7]


def test_equal_polars_objects_are_one_id():
    assert kr.to_ids(objects()).tolist() == both_ways(objects().to_frame(), kr.Id()) == OBJECT_IDS


def test_equal_uuids_in_a_polars_frame_are_one_id():
    keys = [UUID(int=7), UUID(int=8), UUID(int=7)]
    frame = pl.DataFrame({"x": keys})
    assert both_ways(frame, kr.Id()) == [hashed_bytes(key.bytes) for key in keys]
    with pytest.raises(TypeError, match="this has the type UUID"):
        kr.to_ids(frame["x"])


def test_polars_objects_within_lists():
    pairs = objects().reshape((3, 2))
    bags = [OBJECT_IDS[:2], OBJECT_IDS[2:4], [7]]
    assert kr.to_ids(pairs).flatten().tolist() == OBJECT_IDS
    assert both_ways(pairs.to_frame(), kr.IdList()) == bags
    assert both_ways({"x": [objects()[:2], objects()[2:4], objects()[4:]]}, kr.IdList()) == bags


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_integers_of_128_bits(dtype):
    column = pl.Series("x", [2**64 - 2, 5, None], dtype=dtype)
    assert kr.to_ids(column).tolist() == both_ways(column.to_frame(), kr.Id()) == [-2, 5, NULL_ID]
    assert both_ways(column.implode().to_frame(), kr.IdList()) == [[-2, 5]]
    assert both_ways(column[1:].to_frame(), kr.Int(fill=0)) == [5, 0]
    assert both_ways(pl.Series("x", [2**100], dtype).to_frame(), kr.Id()) == [hashed(str(2**100))]


def test_unsigned_ids_that_polars_read_from_text():
    assert both_ways(pl.read_csv(io.StringIO(f"x\n{2**64 - 2}\n5\n")), kr.Id()) == [-2, 5]


def test_a_polars_struct_with_a_field_of_128_bits_stays_a_struct():
    rows = [{"id": 5, "name": "a"}, None]
    array = to_arrow(pl.Series(rows, dtype=pl.Struct({"id": pl.Int128, "name": pl.String})))
    assert pa.types.is_struct(array.type)
    assert array.to_pylist() == rows


@pytest.mark.parametrize("dtype", ["S", "U"])
def test_numpy_text_is_not_cut_at_a_nul(dtype):
    keys, expected = np.array(["a\0b", "a\0c"], dtype), [hashed("a\0b"), hashed("a\0c")]
    assert kr.to_ids(keys).tolist() == both_ways({"x": keys}, kr.Id()) == expected
    for bags in keys[None], [keys]:
        assert both_ways({"x": bags}, kr.IdList()) == [expected]


def test_periods_are_not_taken_for_seconds():
    months = pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M")})
    with pytest.raises(TypeError, match="to_timestamp"):
        both_ways(months, kr.Int())
    # Older releases of Arrow have no type for these.
    with pytest.raises(TypeError, match=r"to_timestamp|this Period cannot be read"):
        both_ways(months.astype("category"), kr.Int())


@pytest.mark.parametrize("unit", "YMDhms")
def test_numpy_times_in_any_unit(unit):
    times = np.array(["1971", "NaT"], f"datetime64[{unit}]")
    assert both_ways({"x": times}, kr.Int(fill=-1)) == [365 * 86_400, -1]


def test_a_history_may_be_a_deque_or_a_range():
    assert both_ways({"x": [deque([1, "a"]), range(2)]}, kr.IdList()) == [[1, hashed("a")], [0, 1]]


def test_an_index_level_beside_one_that_is_also_a_column():
    frame = pd.DataFrame({"user": [1, 2], "x": [3, 4]}).set_index(["user", "x"], drop=False)
    assert both_ways(frame.drop(columns="x"), kr.Id()) == [3, 4]


def test_a_series_of_lists_is_no_series_of_ids():
    with pytest.raises(kr.KeyrowError, match="holds lists"):
        kr.to_ids(pd.Series([[1, 2], [3, 4]]))


@pytest.mark.parametrize("hold", [list, pd.Series, lambda cells: pl.Series(cells, dtype=pl.Object)])
@pytest.mark.parametrize(
    "cells",
    [
        [{7: 0.5, 8: 2.0}, None, {}, {9: None}],
        [{"a": True, 7: 2**60 + 1}, None, {b"a": 0.5, True: "x"}],
        [None, MappingProxyType({"a": 1})],
        [{}, {}],
    ],
    ids=["plain", "mixed", "another mapping", "empty"],
)
def test_dicts_become_a_map_with_each_value_as_it_was(hold, cells):
    array = to_arrow(hold(cells))
    assert pa.types.is_map(array.type)
    array.validate(full=True)
    assert repr(array.to_pylist()) == repr([cell and list(cell.items()) for cell in cells]).replace(
        "{}", "[]"
    )


def test_dicts_with_sparks_four_keys_become_a_struct():
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    sparse = {"size": 3, "type": 0, "indices": np.array([1]), "values": np.array([5.0])}
    array = to_arrow(pd.Series([dense, math.nan, sparse]))
    assert [field.name for field in array.type] == ["type", "size", "indices", "values"]
    assert array.to_pylist() == [dense, None, sparse | {"indices": [1], "values": [5.0]}]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ({1: 1, None: 2}, "None or NaN"),
        ({"a": 1, math.nan: 2}, "None or NaN"),
        ({"a": {"b": 1}}, "dicts of those"),
        ({"a": [1]}, "dicts of those"),
        ([{"a": 1}], "of dicts"),
    ],
)
def test_a_dict_that_is_no_flat_map_is_refused_at_its_row(cell, cause):
    with pytest.raises(CellError, match=cause) as caught:
        to_arrow([{1: 1}, None, cell])
    assert caught.value.position == 2
