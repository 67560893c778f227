"""An Encoder in a server: bad requests, wrong settings, threads and processes."""

import collections
import io
import multiprocessing
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import keyrow as kr

COLUMNS = {"user": kr.Id(), "age": kr.Float(column="years"), "seen": kr.IdList()}
GOOD = {"user": 1, "years": 30, "seen": [2]}


def plain(batch):
    return {name: column.tolist() for name, column in batch.items()}


@pytest.fixture
def side(tmp_path):
    return kr.MappedTable.create(tmp_path / "side", range(100), torch.arange(100.0)[:, None])


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        (GOOD | {"user": 1.5}, ValueError, ", field 'user': 1.5 is not a whole number"),
        (GOOD | {"user": [1]}, TypeError, ", field 'user': it holds lists"),
        (GOOD | {"user": {"id": 1}}, TypeError, ", field 'user': its type, map"),
        (GOOD | {"user": object()}, TypeError, ", field 'user': this object cannot be read"),
        (GOOD | {"user": "\ud800"}, ValueError, ", field 'user': this str cannot be read"),
        (GOOD | {"user": 10**5000}, ValueError, ", field 'user': the integer has too many"),
        (GOOD | {"years": None}, ValueError, ", field 'years': .* Give the column a fill="),
        (GOOD | {"years": "old"}, ValueError, ", field 'years': 'old' is not a number"),
        (GOOD | {"years": 1e39}, ValueError, ", field 'years': 1e\\+39 is too large"),
        (GOOD | {"seen": [1, [2]]}, TypeError, ", field 'seen': lists of lists"),
        (GOOD | {"seen": ["a", 0.5]}, ValueError, ", field 'seen': 0.5 is not a whole"),
        (GOOD | {"seen": "['a', 'b]"}, ValueError, ", field 'seen': .* not a well-formed"),
        (GOOD | {"seen": "['a', {1}]"}, ValueError, ", field 'seen': .* not a flat list"),
        (GOOD | {"seen": r'["\ud800"]'}, ValueError, ", field 'seen': .* not valid text"),
        ({"user": 1, "yeras": 3, "seen": []}, KeyError, " has no field 'years'.* mean 'yeras'"),
        ({}, KeyError, " has no field 'user'. Send None for a null"),
        (collections.defaultdict(int, user=1, seen=[]), KeyError, " has no field 'years'"),
        ({"USER": 1, "User": 2}, ValueError, " has several fields that 'user' may mean"),
        ([1, 30, [2]], TypeError, " must be a dict of fields, not list"),
        (None, TypeError, " must be a dict of fields, not NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_index_and_field(record, error, message):
    with pytest.raises(error, match=rf"^records\[5\]{message}") as caught:
        kr.Encoder(COLUMNS)([GOOD] * 5 + [record, GOOD, record])
    assert isinstance(caught.value, kr.KeyrowError)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (GOOD, r"'user' is a single int. Put one record in a list"),
        (GOOD | {"user": "a", "years": "3"}, "'user' is a single str"),
        (GOOD | {"user": torch.tensor(1)}, "'user' is a single Tensor"),
        ({"user": [1], "years": [3, 4], "seen": [[]]}, "differ in length: {'user': 1, 'years': 2"),
        (pa.table({"user": [1], "seen": [[1]]}), "the request has no field 'years'"),
        ('[{"user": 1}]', "records must be a list of dicts.* not str"),
        (None, "records must be a list of dicts.* not NoneType"),
        (pl.LazyFrame([GOOD]), r"Call collect\(\)"),
    ],
)
def test_a_request_of_the_wrong_shape_is_refused(records, message):
    with pytest.raises(kr.KeyrowError, match=message):
        kr.Encoder(COLUMNS)(records)


@pytest.mark.parametrize("kind", [kr.Id(), kr.Float(), kr.FloatList(1)])
def test_a_column_of_maps_is_refused_by_its_type(kind):
    maps = pa.array([[(1, 2)]] * 2, pa.map_(pa.int8(), pa.int8()))
    with pytest.raises(kr.KeyrowError, match=r"^records\[0\], field 'x': its type, map"):
        kr.Encoder({"x": kind})({"x": maps})


def test_fields_match_as_a_files_columns_do_and_others_are_ignored():
    records = [
        GOOD | {"USER": 9, "trace": object(), 5: 5},
        types.MappingProxyType({"Seen": [2], "User": 1, "years": 30}),
    ]
    expected = {"user": [1, 1], "age": [30, 30], "seen": [[2], [2]]}
    assert plain(kr.Encoder(COLUMNS)(records)) == expected


@pytest.mark.parametrize(
    "nothing",
    [
        *([], {name: [] for name in GOOD}, pd.DataFrame([GOOD])[:0], pl.DataFrame([GOOD])[:0]),
        *(pd.DataFrame([]), pl.DataFrame([]), pa.Table.from_pylist([])),
    ],
)
def test_no_records_give_a_batch_of_no_rows(nothing, side):
    batch = kr.Encoder(COLUMNS, joins=[kr.Join(side, on="user", name="v")])(nothing)
    assert list(batch) == [*COLUMNS, "v", "v.found"]
    assert {len(column) for column in batch.values()} == {0}
    assert (batch["user"].dtype, batch["v"].shape) == (torch.int64, (0, 1))


def test_an_unmatched_key_is_named_by_its_record(side):
    encode = kr.Encoder(COLUMNS, joins=[kr.Join(side, on="seen", name="v", missing="error")])
    with pytest.raises(KeyError, match=r"^records\[1\]: the id 500 in column 'seen'.*'zeros'\.$"):
        encode([GOOD | {"seen": [1, 2, 3]}, GOOD | {"seen": [4, 500]}])


def test_a_join_that_drops_rows_is_refused(side):
    joins = [kr.Join(side, on="user", name="v", missing="drop")]
    loader = kr.Loader(pd.DataFrame([GOOD]), columns=COLUMNS, batch_size=1, joins=joins)
    for make in loader.encoder, lambda: kr.Encoder(COLUMNS, joins=joins):
        with pytest.raises(ValueError, match="the join on 'user' has missing='drop'"):
            make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"user": kr.Id}}, "with the brackets"),
        ({"joins": ["side"]}, "joins must be a list of Join"),
        (
            {"joins": [kr.JoinFile({"k": [1]}, on="k", columns={"x": kr.Id(column="k")})]},
            "is on 'k'",
        ),
        ({"csv": {"decimal": ","}}, "csv must be a keyrow.Csv"),
        ({"device": "abacus"}, "device must name a device"),
    ],
)
def test_wrong_settings_are_refused_before_any_request(options, message):
    with pytest.raises(kr.KeyrowError, match=message):
        kr.Encoder(**{"columns": COLUMNS} | options)


def test_without_leaves_out_columns_that_no_join_needs(side):
    joins = [kr.Join(side, on="user", name="v")]
    loader = kr.Loader(pd.DataFrame([GOOD]), columns=COLUMNS, batch_size=1, joins=joins)
    assert list(loader.encoder(without="age")([GOOD])) == ["user", "seen", "v", "v.found"]
    assert list(loader.encoder(without=("age", "seen"))([{"user": 1}])) == ["user", "v", "v.found"]
    assert "age" in next(iter(loader))
    for without, message in [
        (["years"], "one of 'user', 'age', 'seen', not 'years'"),
        (["user"], "a join is on that column"),
        (3, "must be a list of column names"),
    ]:
        with pytest.raises(kr.KeyrowError, match=message):
            loader.encoder(without=without)
    with pytest.raises(ValueError, match="leaves nothing to encode"):
        kr.Loader(pd.DataFrame([GOOD]), columns=COLUMNS, batch_size=1).encoder(COLUMNS)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.triton)])
def test_batches_go_where_the_loaders_do_unless_told_otherwise(side, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    options = {"joins": [kr.Join(side, on="user", name="v")], "device": device}
    loader = kr.Loader(pd.DataFrame([GOOD]), columns=COLUMNS, batch_size=1, **options)
    batch = loader.encoder()([GOOD, GOOD])
    assert {t.device.type for t in (batch["age"], batch["seen"].values, batch["v"])} == {device}
    assert batch["v"].shape == (2, 1)
    assert loader.encoder(device="cpu")([GOOD])["v"].tolist() == [[1]]


@pytest.mark.parametrize("size", [1, 40_000])
def test_a_batch_shares_memory_with_neither_its_request_nor_another_batch(side, size):
    attributes = kr.JoinFile({"id": [1], "n": [5]}, on="id", columns={"n": kr.Int()})
    columns = {"id": kr.Id(), "x": kr.Float(), "vector": kr.FloatList(2)}
    encode = kr.Encoder(columns, joins=[attributes, kr.Join(side, on="id", name="v")])
    request = {
        "id": torch.ones(size).long(),
        "x": np.ones(size, "f"),
        "vector": torch.ones(size, 2),
    }
    first = encode(request)
    expected = {name: column.clone() for name, column in first.items()}
    for column in encode(request).values():
        column.zero_()
    torch.testing.assert_close(encode(request), expected)
    request["id"] += 1
    request["x"] += 1
    encode(request)
    torch.testing.assert_close(first, expected)


def test_threads_share_an_encoder(side):
    encode = kr.Encoder(COLUMNS, joins=[kr.Join(side, on="user", name="v")])

    def serve(user):
        return encode([{"user": str(user), "years": str(user), "seen": [user]}] * (user % 3 + 1))

    users = list(range(100)) * 2
    with ThreadPoolExecutor(8) as threads:
        batches = list(threads.map(serve, users))
    for user, batch in zip(users, batches, strict=True):
        row = {"user": user, "age": user, "seen": [user], "v": [user], "v.found": True}
        assert plain(batch) == {name: [value] * (user % 3 + 1) for name, value in row.items()}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_copy_and_a_forked_worker_need_none_of_the_files(tmp_path):
    (tmp_path / "log.csv").write_text("user;price\nann;1,5\n")
    (tmp_path / "users.csv").write_text("user,age\nann,30\n")
    joins = [kr.JoinFile(tmp_path / "users.csv", on="user", columns={"age": kr.Int()})]
    columns = {"user": kr.Id(), "price": kr.Float()}
    encode = kr.Loader(tmp_path / "log.csv", columns=columns, batch_size=1, joins=joins).encoder()
    for path in tmp_path.iterdir():
        path.unlink()

    def check(encoder):
        batch = plain(encoder([{"user": " ann", "price": "1.500"}]))
        assert (batch["price"], batch["age"]) == ([1500], [30])

    check(encode)
    check(pickle.loads(pickle.dumps(encode)))
    worker = multiprocessing.get_context("fork").Process(target=check, args=(encode,), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_a_pickle_names_only_public_classes_and_has_a_version():
    columns = {"a": kr.Id(), "b": kr.Bucket([1.5]), "c": kr.IdList(), "x": kr.Cross("a", "b")}
    encode, modules = kr.Encoder(columns, csv=kr.Csv(decimal=",")), set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    copy = Unpickler(io.BytesIO(pickle.dumps(encode))).load()
    assert copy([{"a": " 7", "b": "1,75", "c": None}])["b"].tolist() == [1]
    assert modules == {"keyrow.data.encoder", "keyrow.data.columns", "torch"}
    with pytest.raises(kr.errors.FormatError, match=r"version 2.*upgrade"):
        copy.__setstate__(encode.__getstate__() | {"_pickle_format": 2})
