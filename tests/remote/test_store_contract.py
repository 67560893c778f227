"""What every store promises, and publishing to it."""

import itertools
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import keyrow as kr
from keyrow.storage import changes
from tests.faults import start_child
from tests.reference import EXTREME_IDS, contents, table_of
from tests.remote.stores import DictStore

_prefixes = itertools.count()


@pytest.fixture(scope="module", params=["custom", "sqlite", "redis", "cluster"])
def make_store(request, tmp_path_factory):
    if request.param == "custom":
        yield lambda key: DictStore(key=key)
    elif request.param == "sqlite":
        yield lambda key: kr.SqliteStore(tmp_path_factory.mktemp("store") / "rows.db", key=key)
    elif request.param == "redis":
        with request.getfixturevalue("servers").Server() as server:
            yield lambda key: kr.RedisStore(server.url, key=key)
    else:
        with request.getfixturevalue("servers").cluster() as nodes:
            yield lambda key: kr.RedisStore(nodes[0].url, key=key, cluster=True)


@pytest.fixture
def store(make_store):
    return make_store(f"{next(_prefixes)}:{{id}}")


def published(store, ids, payload, keys=None):
    with kr.Cache(store, payload) as cache:
        rows, found = cache.read(ids, keys)
    return {key: row for key, row, ok in zip(ids, rows.tolist(), found, strict=True) if ok}


@pytest.mark.parametrize("field", [None, "f"])
def test_bytes_come_back_in_order(store, field):
    keys = [f"{store.key} {field} {name}" for name in ("", "é'\"%", "x", "00", *range(1200))]
    values = [b"", bytes(range(256)), b"\0", *(b"%d" % n for n in range(1201))]
    store.put(keys, values, field, 5)
    store.put(keys[3:4], [b"new"], field, 5)
    store.delete([keys[4], "nothing"], field, 5)
    values[3:5] = b"new", None
    assert store.fetch([*keys, "nothing", keys[1]], field, 5) == [*values, None, values[1]]
    assert store.fetch([], field, 5) == []


def test_fields_of_one_key_are_apart(store):
    for field in "ab":
        store.put([store.key], [field.encode()], field, 5)
    store.delete([store.key], "a", 5)
    assert [store.fetch([store.key], field, 5) for field in "abc"] == [[None], [b"b"], [None]]


def test_threads_children_and_copies_each_get_their_own_answers(store):
    keys = [f"{store.key}{n}" for n in range(50)]
    store.put(keys, [key.encode() for key in keys], None, 5)

    def check(store=store):
        for key in keys:
            assert store.fetch([key], None, 5) == [key.encode()]

    check()
    child = start_child(check)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, [store, store, pickle.loads(pickle.dumps(store))]))
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("format", list(kr.PayloadFormat))
def test_publishing_whole_and_then_only_the_changes(store, format, tmp_path):
    table, payload, sizes = kr.Table(3, init=1), kr.Payload(3, format=format), []
    table(torch.tensor(EXTREME_IDS))
    version = kr.publish(table, store, payload)
    assert published(store, EXTREME_IDS, payload) == contents(table)

    optimizer = kr.optim.SGD(table, lr=1)
    table(torch.tensor([0, 5])).sum().backward()
    optimizer.step()
    table.remove([-1, -2])
    table.write([-2], torch.ones(1, 3))
    kr.save(tmp_path, table)
    kr.load(tmp_path, table := kr.Table(3))
    for _ in range(2):
        latest = kr.publish(
            table, store, payload, since=version, progress=lambda _, n: sizes.append(n)
        )
    kr.publish(table, store, payload, since=latest, progress=lambda _, n: sizes.append(n))
    assert published(store, [*EXTREME_IDS, 5], payload) == contents(table)
    assert sizes == [4] * 4


def test_publishing_by_original_key_into_fields(make_store):
    store, keys = make_store(f"{next(_prefixes)}:{{key}}"), ["user_7", 42, "0042"]
    ids = kr.to_ids(keys).tolist()
    table = table_of({key: [n, 1, 2] for n, key in enumerate(ids)})
    parts = [
        kr.Payload(1, field="a", dtype=torch.float16),
        kr.Payload(2, field=7, dtype=torch.float16),
    ]
    with pytest.raises(KeyError, match="lacks the original keys of 1 rows"):
        kr.publish(table, store, parts, keys=keys[1:])
    assert published(store, ids, parts, keys) == {}
    kr.publish(table, store, parts, keys=["unused", *reversed(keys)])
    assert published(store, ids, parts, keys) == contents(table)


def test_evicted_and_expired_rows_are_deleted_until_their_record_overflows(monkeypatch):
    monkeypatch.setattr(changes, "_FEWEST_REMOVALS_KEPT", 6)
    table, store = kr.Table(1, capacity=3, ttl_steps=2), DictStore()
    optimizer, first = kr.optim.SGD(table), kr.publish(table, store)
    version = first
    for ids in [1, 2, 3], [4, 5], [5], [5], [6, 7, 8], [9, 10, 11]:
        table(torch.tensor(ids))
        optimizer.step()
        version = kr.publish(table, store, since=version)
        assert sorted(map(int, store.values)) == sorted(table.ids().tolist())
    for unknown in first, "nonsense":
        with pytest.raises(ValueError, match="unknown to this table, or has expired"):
            kr.publish(table, store, since=unknown)


@pytest.mark.parametrize(
    ("row", "payload", "message"),
    [
        (float("nan"), None, "id 2 is not finite"),
        (1e6, kr.Payload(1, dtype=torch.float16), "id 2 is not finite"),
        (1, kr.Payload(2), "dim 2"),
        (1, kr.Payload(1, dtype=torch.int64), "cannot be published as"),
        (1, kr.Payload(1, index=3), "no index"),
    ],
)
def test_a_refused_publish_writes_nothing(row, payload, message):
    with pytest.raises(kr.KeyrowError, match=message):
        kr.publish(table_of({1: 1, 2: row}), store := DictStore(), payload)
    assert not store.values


def test_version_1_of_the_sqlite_store_and_of_each_format_still_reads(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures/store-v1.sqlite", tmp_path)
    for format in "raw", "json", "thrift":
        store, payload = (
            kr.SqliteStore(path, key="item:{id}"),
            kr.Payload(2, format=format, field=format),
        )
        assert published(store, [-1, 3, 2**63 - 1], payload) == {-1: [0, 1], 2**63 - 1: [5, 6]}
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    with pytest.raises(kr.KeyrowError, match="format version 2"):
        kr.SqliteStore(path)


def test_sqlite_leaves_other_files_alone(tmp_path):
    (tmp_path / "text").write_text("These are notes, and no database at all.")
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE mine (x)")
    for name, message in ("text", "not a SQLite file"), ("other", "another program's"):
        with pytest.raises(kr.KeyrowError, match=message):
            kr.SqliteStore(tmp_path / name)


def test_a_row_that_leaves_during_a_publish_is_not_written_as_zeros():
    table, store = table_of(dict.fromkeys(range(2001), 1)), DictStore()
    kr.publish(table, store, progress=lambda *_: table.remove([2000]))
    assert sorted(map(int, store.values)) == list(range(2000))
