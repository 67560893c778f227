"""A `pyarrow.dataset.Dataset` gives the rows that Arrow's own scan of it gives."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyarrow import feather
from torch.utils.data import DataLoader

import keyrow as kr
from keyrow.data.files import arrow_dataset
from tests.data.storage import parquet_of, values
from tests.versions import NEEDS_STREAMED_PAGES, has, needs

ROWS = pa.table(
    {
        "user": range(60),
        "day": [n // 20 for n in range(60)],
        "score": [None if n % 7 == 0 else n % 10 for n in range(60)],
    }
)
COLUMNS = {"user": kr.Id(), "day": kr.Int(fill=-1), "score": kr.Int(fill=-1)}
HIGH = ds.field("score") > 3


def loader_of(files, **options):
    return kr.Loader(files, **{"columns": COLUMNS, "batch_size": 4, **options})


def forked(loader, workers):
    """From Python 3.14 on, workers are not forked by default."""
    return DataLoader(loader, batch_size=None, num_workers=workers, multiprocessing_context="fork")


def rows_of(batches):
    return [row for b in batches for row in zip(*(b[n].tolist() for n in COLUMNS), strict=True)]


def scanned(dataset):
    table = dataset.to_table(list(COLUMNS), use_threads=False)
    return [tuple(-1 if v is None else v for v in row.values()) for row in table.to_pylist()]


def written(folder, kind="parquet"):
    layout = {"format": kind, "partitioning": ["day"], "partitioning_flavor": "hive"}
    ds.write_dataset(ROWS, folder, max_rows_per_group=6, use_threads=False, **layout)
    return ds.dataset(folder, format=kind, partitioning="hive")


def evolved(folder):
    pq.write_table(pa.table({"user": pa.array([70, 71], pa.int32())}), folder / "a.parquet")
    pq.write_table(ROWS.select([2, 1, 0]), folder / "b.parquet", row_group_size=25)
    return ds.dataset(folder, schema=ROWS.schema)


def union(folder):
    if not hasattr(ds, "FilteredDataset"):  # this Arrow unites only data sets without a filter
        inner = ds.dataset([ds.dataset(ROWS[:9]), ds.dataset(ROWS.select(["user"])[9:12])])
        return ds.dataset([evolved(folder), inner]).filter(ds.field("user") != 30)
    inner = ds.dataset([ds.dataset(ROWS[:9]).filter(HIGH), ds.dataset(ROWS.select(["user"])[9:12])])
    return ds.dataset([evolved(folder).filter(ds.field("user") > 30), inner])


def some_row_groups(folder):
    whole = written(folder)
    parts = [part.subset(row_group_ids=[1, 3]) for part in whole.get_fragments()]
    return ds.FileSystemDataset(parts, whole.schema, whole.format, whole.filesystem)


def in_buffers(folder):
    pq.write_table(ROWS, sink := pa.BufferOutputStream())
    fragment = ds.ParquetFileFormat().make_fragment(sink.getvalue())
    return ds.FileSystemDataset([fragment], ROWS.schema, fragment.format)


def delta(folder):
    write_deltalake(folder, ROWS.select(["user", "day"])[:30], partition_by=["day"])
    write_deltalake(folder, ROWS[30:], mode="append", schema_mode="merge")
    DeltaTable(folder).delete("user % 5 = 0")
    DeltaTable(folder).update({"user": "user + 100", "day": "NULL"}, predicate="user = 41")
    return DeltaTable(folder).to_pyarrow_dataset()


MAKERS = {
    "parquet": written,
    "csv": lambda folder: written(folder, "csv"),
    "arrow": lambda folder: written(folder, "ipc"),
    "memory": lambda _: ds.dataset(ROWS.to_batches(7)),
    **{make.__name__: make for make in (evolved, union, some_row_groups, in_buffers, delta)},
}
FILTERS = {
    "whole": None,
    "rows": HIGH,
    "partitions and row groups": (ds.field("day") != 1) & (ds.field("user") > 8),
    "nulls": ds.field("score").is_null() | ds.field("day").is_null(),
    "nothing": ds.field("user") < 0,
}


@pytest.fixture(scope="module", params=MAKERS)
def whole(request, tmp_path_factory):
    return MAKERS[request.param](tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("condition", FILTERS.values(), ids=FILTERS)
def test_rows_ranks_and_resuming(whole, condition):
    dataset = whole if condition is None else whole.filter(condition)
    expected = scanned(dataset)
    assert rows_of(loader_of(dataset)) == expected
    assert values(dataset, "day", COLUMNS["day"]) == [day for _, day, _ in expected]
    assert len(loader_of(dataset)) == -(-len(expected) // 4)
    ranks = [loader_of(dataset, shuffle=True, rank=n, world_size=2) for n in range(2)]
    assert sorted(rows_of(ranks[0]) + rows_of(ranks[1])) == sorted(expected)

    first, second = (loader_of(dataset, shuffle=True, shuffle_window=8) for _ in range(2))
    batches = iter(first)
    if len(first) > 1:
        next(batches)
        second.load_state_dict(first.state_dict())
        assert rows_of(pickle.loads(pickle.dumps(second))) == rows_of(batches)


def test_forked_workers_share_the_rows(whole):
    workers = forked(loader_of(whole.filter(HIGH)), 2)
    assert sorted(rows_of(workers)) == sorted(scanned(whole.filter(HIGH)))


def test_a_state_fits_only_a_filter_that_keeps_the_same_rows(whole):
    def state(condition):
        return loader_of(whole.filter(condition), columns={"user": kr.Id()}).state_dict()

    user = ds.field("user")
    assert state(user.isin([46, 47])) == state(user.isin([47, 46, 999]))
    assert state(user.isin([46, 47])) == state((user > 45) & (user < 48))
    assert state(user == 46) != state(user == 47)


def test_a_delta_table_resumes_in_another_process_but_not_at_another_version(tmp_path):
    loader = loader_of(delta(tmp_path).filter(HIGH), shuffle=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    script = """if True:
        import json, sys, keyrow as kr
        list(kr.Loader(sys.argv[3], columns={"user": kr.Id()}, batch_size=9))
        assert "pyarrow._dataset" not in sys.modules
        import deltalake, pyarrow.dataset as ds
        rows = deltalake.DeltaTable(sys.argv[1]).to_pyarrow_dataset().filter(ds.field("score") > 3)
        columns = {"user": kr.Id(), "day": kr.Int(fill=-1), "score": kr.Int(fill=-1)}
        loader = kr.Loader(rows, columns=columns, batch_size=4, shuffle=True)
        loader.load_state_dict(json.loads(sys.argv[2]))
        print([user for batch in loader for user in batch["user"].tolist()])
    """
    command = [sys.executable, "-c", script, tmp_path, json.dumps(state)]
    printed = subprocess.check_output([*command, DeltaTable(tmp_path).file_uris()[0]])
    assert json.loads(printed) == [user for user, _, _ in rows_of(batches)]

    DeltaTable(tmp_path).update({"day": "7"}, predicate="day = 2")
    later = loader_of(DeltaTable(tmp_path).to_pyarrow_dataset().filter(HIGH), shuffle=True)
    with pytest.raises(ValueError, match="saved for other files"):
        later.load_state_dict(state)


def test_a_delta_table_has_its_current_rows(tmp_path):
    users = [n + 100 * (n == 41) for n in range(60) if n % 5]
    assert sorted(values(delta(tmp_path))) == sorted(users)
    assert sorted(values(DeltaTable(tmp_path, version=0).to_pyarrow_dataset())) == list(range(30))


def test_partitions_keep_their_types_and_odd_characters(tmp_path):
    towns, days = ["New York", "a/b%20", None], [datetime.date(1970, 1, n) for n in (2, 3, 4)]
    table = pa.table({"user": [0, 1, 2], "town": towns, "day": days})
    write_deltalake(tmp_path / "a b", table, partition_by=["town", "day"])
    columns = {"user": kr.Id(), "town": kr.Id(keep_keys=True), "day": kr.Int()}
    loader = loader_of(DeltaTable(tmp_path / "a b").to_pyarrow_dataset(), columns=columns)
    [batch] = DataLoader(loader, batch_size=None, num_workers=1)
    assert batch["town.keys"] == [towns[user] for user in batch["user"]]
    assert batch["day"].tolist() == [86_400 * (user + 1) for user in batch["user"].tolist()]


def test_deltalakes_own_file_system_is_read_but_not_after_a_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_dataset, "_local_delta_root", lambda _: None)
    dataset = delta(tmp_path)
    assert rows_of(loader_of(dataset)) == scanned(dataset)
    with pytest.raises(RuntimeError, match="multiprocessing_context='spawn'"):
        list(forked(loader_of(dataset), 1))


@needs("pyarrow", "20", "a cast that adds a field to a struct")
def test_a_filter_may_test_a_field_or_a_place_and_a_struct_may_gain_a_field(tmp_path):
    pq.write_table(pa.table({"user": [1], "page": [{"id": 5}]}), tmp_path / "a.parquet")
    later = pa.table({"user": [2, 3], "page": [{"id": 6, "size": 8}, {"id": 4, "size": 9}]})
    pq.write_table(later, tmp_path / "b.parquet")
    dataset = ds.dataset(tmp_path, schema=later.schema)
    assert values(dataset.filter(ds.field("page", "id") > 4)) == [1, 2]
    assert values(dataset.filter(ds.field(0) > 1), "page.id") == [6, 4]
    assert values(dataset, "page.size", kr.Int(fill=-1)) == [-1, 8, 9]


def test_string_views_are_filtered_and_a_filter_that_fails_is_named(tmp_path):
    table = pa.table({"user": pa.array(["7", "ann"], pa.string_view()), "score": [5, 1]})
    feather.write_feather(table, tmp_path / "a.arrow")
    assert values(ds.dataset(tmp_path / "a.arrow", format="ipc").filter(HIGH)) == [7]
    if not has("pyarrow", "21"):
        pytest.skip("this Arrow cannot write views to Parquet")
    pq.write_table(table, tmp_path / "a.parquet")
    assert values(ds.dataset(tmp_path / "a.parquet").filter(HIGH)) == [7]
    with pytest.raises(kr.KeyrowError, match=r"a\.parquet \(filtered\) cannot be scanned.*ann"):
        values(
            ds.dataset(tmp_path / "a.parquet").filter(
                ds.field("user").cast("string").cast("int64") > 1
            )
        )


def test_data_sets_in_a_list_and_in_a_join(tmp_path):
    dataset = written(tmp_path / "rows")
    (tmp_path / "more.csv").write_text("user\n77\n")
    files = [dataset.filter(ds.field("user") < 2), tmp_path / "more.csv", ds.dataset(ROWS[45:46])]
    join = kr.JoinFile(dataset.filter(ds.field("user") > 0), on="user", columns={"day": kr.Int()})
    [batch] = loader_of(files, columns={"user": kr.Id()}, joins=[join])
    assert batch["user"].tolist() == [0, 1, 77, 45]
    assert batch["day"].tolist() == [0, 0, 0, 2]
    assert batch["day.found"].tolist() == [False, True, False, True]


def test_another_librarys_data_set_is_read_by_its_own_fragments():
    class Fragment:
        def __init__(self, rows):
            self.count_rows = lambda: len(rows)
            self.to_batches = lambda columns, batch_size: rows.select(columns).to_batches(
                batch_size
            )

    class Foreign(ds.Dataset):
        schema = ROWS.schema

        def __init__(self, *parts):
            self.get_fragments = lambda: map(Fragment, parts)

    assert sorted(values(Foreign(ROWS[:9], ROWS[50:]), shuffle=True)) == [*range(9), *range(50, 60)]
    assert loader_of(Foreign(ROWS[:9])).state_dict() != loader_of(Foreign(ROWS[1:10])).state_dict()


@NEEDS_STREAMED_PAGES
def test_a_large_row_group_is_streamed(tmp_path):
    users = np.random.default_rng(0).integers(2**62, size=3_000_000)
    (tmp_path / "a.parquet").write_bytes(parquet_of(users, row_group_size=len(users)))
    dataset, before = ds.dataset(tmp_path).filter(ds.field("user") > 0), pa.total_allocated_bytes()
    loader = loader_of(dataset, columns={"user": kr.Id()}, batch_size=1 << 16, prefetch=0)
    assert max(pa.total_allocated_bytes() for _ in loader) - before < users.nbytes / 3


def test_mistakes_are_named(tmp_path):
    dataset = written(tmp_path / "rows")
    for files, advice in [
        (dataset.scanner(), "Pass its data set"),
        (dataset.scanner().to_reader(), r"read_all\(\)"),
        (pa.ipc.open_stream(ROWS.schema.serialize()), r"read_all\(\)"),
    ]:
        with pytest.raises(TypeError, match=advice):
            loader_of(files)
    write_deltalake(tmp_path / "delta", ROWS)
    with pytest.raises(TypeError, match=r"Call to_pyarrow_dataset\(\)"):
        loader_of(DeltaTable(tmp_path / "delta"))
    with pytest.raises(kr.KeyrowError, match=r"(?s)data set cannot be scanned.*scor"):
        loader_of(dataset.filter(ds.field("scor") > 1))
    with pytest.raises(KeyError, match="Did you mean 'user'"):
        values(dataset, "users")

    pq.write_table(pa.table({"user": ["ann"]}), tmp_path / "text.parquet")
    with pytest.raises(kr.KeyrowError, match=r"text\.parquet, column 'user', is string.*int64"):
        values(ds.dataset(tmp_path / "text.parquet", schema=ROWS.schema))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_that_changes_or_goes_is_named(tmp_path, kind):
    dataset = written(tmp_path, kind)
    loader, path = loader_of(dataset), tmp_path / f"day=1/part-0.{kind}"
    path.write_bytes(path.read_bytes() + b"0,0\n")
    with pytest.raises(OSError, match=r"day=1/part-0.* changed while it was in use"):
        list(loader)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="day=1/part-0"):
        loader_of(dataset)
