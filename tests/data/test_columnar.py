"""What is particular to Parquet, ORC and Arrow files, also in a bucket."""

import io
from contextlib import suppress
from datetime import UTC, datetime

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

import keyrow as kr
from keyrow.data.files import parquet
from tests.data.storage import Bucket, values
from tests.versions import NEEDS_STREAMED_PAGES

DAYS = [datetime(1, 1, 1), datetime(1969, 12, 31), datetime(2024, 1, 5), datetime(9999, 12, 31)]
TIMES = pa.table({"end": pa.array(DAYS, pa.timestamp("us"))})


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("opened", [str, ds.dataset])
def test_an_int96_time_may_lie_in_any_year(tmp_path, opened, store_schema):
    path = tmp_path / "a.parquet"
    pq.write_table(TIMES, path, use_deprecated_int96_timestamps=True, store_schema=store_schema)
    expected = [int(day.replace(tzinfo=UTC).timestamp()) for day in DAYS]
    assert values(opened(path), "end", kr.Int()) == expected


def test_a_time_that_arrow_cannot_read_from_orc_is_not_called_damage(tmp_path):
    orc.write_table(TIMES, tmp_path / "a.orc")
    with suppress(pa.ArrowInvalid):
        orc.read_table(tmp_path / "a.orc")
        pytest.skip("this Arrow wraps such a time around without a sign")
    with pytest.raises(kr.KeyrowError, match=r"a\.orc has a time outside the years"):
        values(tmp_path / "a.orc", "end", kr.Int())


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "zstd", "lz4"])
@pytest.mark.parametrize("users", [[], [1, 2]])
def test_orc_needs_no_suffix(tmp_path, compression, users):
    table = pa.table({"user": pa.array(users, pa.int64())})
    orc.write_table(table, tmp_path / "000000_0", compression=compression)
    assert values(tmp_path / "000000_0") == users


def test_text_may_start_like_orc(tmp_path):
    (tmp_path / "people").write_text("ORCID,user\n7,1\n")
    assert values(tmp_path / "people") == [1]


IN_PIECES_OF_TWO = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "a.feather": lambda table, path: feather.write_feather(table, path, chunksize=2),
}


@pytest.mark.parametrize("name", IN_PIECES_OF_TWO)
@pytest.mark.parametrize("index", [range(5), range(1, 11, 2), range(3, -2, -1)], ids=str)
def test_a_pandas_range_index_is_a_column(tmp_path, name, index):
    frame = pd.DataFrame({"price": range(5)}, index=pd.RangeIndex(index, name="item_id"))
    table, path = pa.Table.from_pandas(frame), tmp_path / name
    IN_PIECES_OF_TWO[name](table, path)
    assert values(path, "Item ID") == list(index)
    columns = {"item_id": kr.Id(), "price": kr.Int()}
    [batch] = kr.Loader(path, columns=columns, batch_size=5, shuffle=True)
    assert batch["item_id"].tolist() == [index[row] for row in batch["price"]]

    IN_PIECES_OF_TWO[name](table[1:], path)
    assert values(path, "price") == [1, 2, 3, 4]
    with pytest.raises(kr.KeyrowError, match="4 rows, but its pandas index 'item_id'"):
        values(path, "item_id")


def test_a_stored_column_goes_before_an_index_of_its_name(tmp_path):
    frame = pd.DataFrame({"Item": [7, 8]}, index=pd.RangeIndex(2, name="item"))
    frame.to_parquet(tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet", "item") == [7, 8]


def test_a_data_set_says_that_it_lacks_the_index(tmp_path):
    pd.DataFrame({"x": [7]}, index=pd.RangeIndex(1, name="user")).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(KeyError, match="pandas index 'user'"):
        values(ds.dataset(tmp_path))


NUMBERS = np.random.default_rng(0).integers(2**62, size=(26, 40_000))
WIDE = pa.table({f"c{n}": column for n, column in enumerate(NUMBERS)})
WRITERS = {
    "a.parquet": lambda sink: pq.write_table(WIDE, sink, 20_000, data_page_size=1 << 14),
    "a.orc": lambda sink: orc.write_table(WIDE, sink, compression="zstd"),
    "a.arrow": lambda sink: feather.write_feather(WIDE, sink, chunksize=20_000),
}


def reads_of(name, numbers, opened=str):
    """The sizes of the reads that open a remote file, and of those that load these columns."""
    WRITERS[name](sink := io.BytesIO())
    bucket = Bucket().write({name: sink.getvalue()})
    columns = {f"c{n}": kr.Id() for n in numbers}
    loader = kr.Loader(opened(bucket / name), columns=columns, batch_size=40_000)
    opening = bucket.reads[:]
    len(loader)
    bucket.reads.clear()
    [batch] = loader
    assert np.array_equal(list(batch.values()), NUMBERS[list(numbers)])
    return opening, bucket.reads


@pytest.mark.parametrize("numbers", [range(26), range(0, 26, 2)], ids=["all", "every other"])
@pytest.mark.parametrize(("name", "most"), [("a.parquet", 2), ("a.orc", 4), ("a.arrow", 8)])
def test_a_remote_file_takes_few_requests(name, most, numbers):
    opening, loading = reads_of(name, numbers)
    assert len(opening) <= 3
    assert len(loading) <= most


def test_a_remote_data_set_takes_a_request_for_each_row_group():
    def opened(uri):
        filesystem, path = fsspec.url_to_fs(uri.removeprefix("fsspec+"))
        return ds.dataset(path, filesystem=filesystem)

    assert len(reads_of("a.parquet", range(26), opened)[1]) == 2


@pytest.mark.parametrize("name", WRITERS)
def test_few_columns_of_a_remote_file_take_few_bytes(name):
    assert sum(reads_of(name, [0, 25])[1]) < WIDE.nbytes / 8


@pytest.mark.parametrize("page_bytes", [1 << 12, 1 << 14, 1 << 17])
@pytest.mark.parametrize("columns", [1, 3, 16])
def test_small_pages_are_read_through_a_buffer_of_any_size(page_bytes, columns, tmp_path):
    """Pyarrow 17 and 18 fail on some of these with a buffer."""
    table = WIDE.select(range(columns))
    pq.write_table(table, path := tmp_path / "a.parquet", data_page_size=page_bytes)
    [batch] = kr.Loader(path, columns=dict.fromkeys(table.schema.names, kr.Id()), batch_size=40_000)
    assert np.array_equal(list(batch.values()), NUMBERS[:columns])


@NEEDS_STREAMED_PAGES
def test_a_remote_row_group_that_is_too_large_is_streamed(monkeypatch):
    monkeypatch.setattr(parquet, "_REMOTE_BUFFER_BYTES", 1 << 19)
    _, loading = reads_of("a.parquet", range(3))
    assert max(loading) <= (1 << 19) / 3
    assert len(loading) <= 30
