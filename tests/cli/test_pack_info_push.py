import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import keyrow as kr
from tests.faults import flip_byte, killed_at_call
from tests.reference import contents, table_of

ROWS = {7: [1.5, 2], -1: [0, -3]}


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("item_id,a,b\n7,1.5,2\n-1,0,-3\n", []),
        (',movieId,v\n0,7,"[1.5, 2]"\n1,-1,[0 -3]\n', []),
        ("Vectors\n\nID;a;b\r\n7;1,5;2\r\n-1;0;-3\r\n", []),
        ("7\t1.5 2\n-1\t0 -3\n", ["--names", "id,v"]),
        ("sku,title,f_0,f_1\n7,A b,1.5,2\n-1,C,0,-3\n", ["--id", "SKU", "--columns", "f_*"]),
        ("id,b,a\n7,2,1.5\n-1,-3,0\n", ["--columns", "a,b", "--dtype", "float16"]),
    ],
)
def test_pack_text(keyrow, tmp_path, text, options):
    assert "2 rows of 2" in keyrow(
        "pack", write(tmp_path / "a.csv", text), tmp_path / "out", *options
    )
    assert contents(kr.MappedTable(tmp_path / "out")) == ROWS


def test_pack_parquet_npy_and_a_checkpoint(keyrow, tmp_path):
    pq.write_table(pa.table({"id": list(ROWS), "v": list(ROWS.values())}), tmp_path / "a.parquet")
    np.save(tmp_path / "rows.npy", list(ROWS.values()))
    np.save(tmp_path / "ids.npy", list(map(str, ROWS)))
    model = nn.ModuleDict({"movies": table_of({5: [9, 9], 7: [9, 9]}), "users": kr.Table(1)})
    kr.save(tmp_path / "saved", model)
    model["movies"].write(list(ROWS), list(map(list, np.float32(list(ROWS.values())))))
    model["movies"].remove([5])
    kr.save(tmp_path / "saved", model, incremental=True)
    for name, *options in (
        ["a.parquet"],
        ["rows.npy", "--ids", tmp_path / "ids.npy"],
        ["saved", "--table", "movies"],
    ):
        keyrow("pack", tmp_path / name, tmp_path / f"{name}.out", *options)
        assert contents(kr.MappedTable(tmp_path / f"{name}.out")) == ROWS
    assert "choose one with --table" in keyrow("pack", tmp_path / "saved", tmp_path / "out")


def test_pack_keeps_integers_exact(keyrow, tmp_path):
    pq.write_table(pa.table({"id": [1], "v": [[2**53 + 1, -1]]}), tmp_path / "a.parquet")
    text = write(tmp_path / "a.csv", f"id,v\n1,[{2**53 + 1} -1]\n")
    assert "--dtype int64" in keyrow("pack", text, tmp_path / "out")
    for source, *options in [tmp_path / "a.parquet"], [text, "--dtype", "int64"]:
        keyrow("pack", source, tmp_path / "out", *options)
        assert contents(kr.MappedTable(tmp_path / "out")) == {1: [2**53 + 1, -1]}


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("id,x\n1,1\n2,1\n1,1\n", [], "a.csv, row 3 (line 4): the id 1 is a duplicate"),
        (
            "id,v\n1,[1 2]\n2,[1]\n",
            [],
            "row 2 (line 3), column 'v': the vector has 1 numbers, not 2",
        ),
        ("id,x\n1,1\n2,oops\n", [], "row 2 (line 3), column 'x'"),
        ("id,x\n1,1e9\n", ["--dtype", "float16"], "row 1 (line 2), number 1 of the vector"),
        ("a,b\n1,1\n", [], "with --id"),
        ("id,title,x\n1,Toy Story,1\n", [], "--columns"),
        ("id,x\n1,1\n", ["--columns", "y"], "no column 'y'"),
        ("id,x\n1,1\n", ["--table", "t"], "--table does not apply"),
        ("id,x\n", [], "no rows"),
    ],
)
def test_a_failed_pack_says_why_and_leaves_the_old_table(keyrow, tmp_path, text, options, words):
    table_of(ROWS).export(tmp_path / "out")
    assert words in keyrow("pack", write(tmp_path / "a.csv", text), tmp_path / "out", *options)
    assert contents(kr.MappedTable(tmp_path / "out")) == ROWS


def test_a_killed_pack_leaves_the_old_table(keyrow, tmp_path):
    table_of(ROWS).export(tmp_path / "out")
    source = write(tmp_path / "a.csv", "id,x\n1,1\n")
    assert killed_at_call(3, lambda: keyrow("pack", source, tmp_path / "out"))
    assert contents(kr.MappedTable(tmp_path / "out")) == ROWS


def test_info_suggests_no_float_for_times_or_for_numbers_that_start_blank(keyrow, tmp_path):
    late = [None] * 5000 + [1_704_067_201]
    table = pa.table(
        {
            "seconds": late,
            "time": pa.array(late, pa.timestamp("s")),
            "zeros": [0] * 5000 + late[-1:],
            "wait": pa.array([0, 1] * 2500 + late[-1:], pa.duration("s")),
        }
    )
    pq.write_table(table, path := tmp_path / "a.parquet")
    printed = keyrow("info", path)
    columns = eval(printed[printed.index("columns=") + len("columns=") :])
    [batch] = kr.Loader(path, columns=columns, batch_size=len(table))
    assert [column[-1].item() for column in batch.values()] == late[-1:] * 4


def test_info_suggests_columns_that_load(keyrow, tmp_path):
    text = "userId;score;n;tags;v;name;when;click\n7;1,5;;a|b;[0.5, 1];x y;2024-01-31;0\n"
    text += "8;2;3;c;[1, 2];z;2024-02-01;1\n"
    printed = keyrow("info", path := write(tmp_path / "a.csv", text))
    columns = eval(printed[printed.index("columns=") + len("columns=") :])
    assert columns == {
        "userId": kr.Id(),
        "score": kr.Float(),
        "n": kr.Int(fill=0),
        "tags": kr.IdList(sep="|"),
        "v": kr.FloatList(2),
        "name": kr.Id(),
        "when": kr.Int(),
        "click": kr.Float(),
    }
    assert "rows: 2" in printed
    assert next(iter(kr.Loader(path, columns=columns, batch_size=2)))["score"].tolist() == [1.5, 2]


def test_info_describes_and_verifies_what_keyrow_stores(keyrow, tmp_path):
    model = nn.ModuleDict({"movies": table_of(ROWS)})
    model["movies"].export(tmp_path / "mapped", dtype="int8")
    kr.save(tmp_path / "saved", model, optimizers=[kr.optim.SGD(model)])
    facts = json.loads(keyrow("info", tmp_path / "mapped", "--json"))
    assert facts.items() >= {"rows": 2, "dim": 2, "dtype": "int8"}.items()
    assert "optimizers: SGD\ntable movies: rows 2, dim 2" in keyrow("info", tmp_path / "saved")
    for folder in "mapped", "saved":
        flip_byte(damaged := min((tmp_path / folder).rglob("*.safetensors")), -1)
        assert f"{damaged} is damaged" in keyrow("info", tmp_path / folder)
    assert "no file matches" in keyrow("info", tmp_path / "nothing")


def test_push_to_sqlite_and_redis(keyrow, tmp_path, servers):
    table_of(ROWS).export(tmp_path / "mapped")
    kr.save(tmp_path / "saved", table_of(ROWS))
    payload = kr.Payload(2, dtype=torch.float16, format="json", field="v")
    options = "--key", "item:{id}", "--field", "v", "--format", "json", "--float16"
    with servers.Server() as server:
        for source, url, store in [
            ("mapped", server.url, kr.RedisStore(server.url, key="item:{id}")),
            (
                "saved",
                f"sqlite://{tmp_path}/a.db",
                kr.SqliteStore(tmp_path / "a.db", key="item:{id}"),
            ),
        ]:
            assert "Wrote 2 rows" in keyrow("push", tmp_path / source, url, *options)
            with kr.Cache(store, payload) as cache:
                assert cache.read(list(ROWS))[0].tolist() == list(ROWS.values())
    assert "redis://host" in keyrow(
        "push", tmp_path / "mapped", server.url.removeprefix("redis://")
    )
    assert "cannot reach" in keyrow("push", tmp_path / "mapped", server.url)


def test_push_takes_valkey_and_apache_thrift(keyrow, tmp_path, servers):
    table_of(ROWS).export(tmp_path / "mapped")
    with servers.Server("--unixsocket", "a.sock", password="s3cr@t") as server:
        for url in (
            f"valkey://:s3cr%40t@127.0.0.1:{server.port}",
            f"unix:{server.client.config_get('dir')['dir']}/a.sock?password=s3cr@t",
        ):
            printed = keyrow("push", tmp_path / "mapped", url, "--format", "apache_thrift")
            assert "format='apache_thrift'" in printed
            assert "s3cr" not in printed
            assert server.client.getdel("7") == b"\x19\x27" + np.float64(ROWS[7]).tobytes() + b"\0"


@pytest.mark.parametrize(
    "url",
    [
        "redis:/:s3cr@127.0.0.1",
        "redis//:s3cr@127.0.0.1",
        ":s3cr@127.0.0.1",
        "me:s3/cr@127.0.0.1:1",
        "127.0.0.1?password=s3cr",
        "sqlite://me:s3cr@127.0.0.1",
        "unix://:s3/cr@/a.sock",
    ],
)
def test_push_does_not_show_the_password_of_a_mistyped_url(keyrow, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    table_of(ROWS).export("mapped")
    for printed in keyrow("push", "mapped", url), keyrow("push", url, "mapped"):
        assert printed.startswith("error: ")
        assert "s3" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["mapped"]


def test_info_verifies_every_kept_version_of_an_export(keyrow, tmp_path):
    kr.export(tmp_path, table := table_of(ROWS), dtype="int8")
    table.remove([7])
    kr.export(tmp_path, table, dtype="int8", incremental=True)
    facts = json.loads(keyrow("info", tmp_path, "--json"))
    assert (facts["kind"], facts["newest"]) == ("export", 2)
    assert facts["bytes"] == sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert list(facts["tables"].values()) == [{"rows": 1, "dim": 2, "dtype": "int8"}]
    assert "kept: 1 (full), 2 (delta on 1)" in keyrow("info", tmp_path)
    assert "--delimiter" in keyrow("info", tmp_path, "--delimiter", ";")
    flip_byte(older := next(tmp_path.glob("dense-000001-*")), -1)
    assert f"error: {older} is damaged" in (message := keyrow("info", tmp_path))
    assert message.endswith("Sound versions: 2")
