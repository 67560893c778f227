import copy
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyrow as kr
from keyrow.sources import mapped_builder, mapped_writer

EDGES = [0, -1, -2, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int64]
any_id = st.sampled_from(EDGES) | st.integers(-(2**63), 2**63 - 1) | st.integers(0, 30)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(mapped_builder, "_PIECE_ROWS", 4)
    monkeypatch.setattr(mapped_builder, "_PIECE_BYTES", 200)
    monkeypatch.setattr(mapped_writer, "_PIECE_BYTES", 64)


def random_rows(count, dim, dtype):
    if dtype == torch.int64:
        return torch.randint(-(2**63), 2**63 - 1, (count, dim))
    return torch.randn(count, dim)


def as_stored(rows, dtype):
    if dtype == torch.int8:
        scales = rows.abs().amax(1, keepdim=True) / 127
        return (rows / scales).round() * scales
    return rows.to(dtype).float() if dtype.is_floating_point else rows


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    ids=st.lists(any_id, unique=True, max_size=30),
    asked=st.lists(any_id, max_size=30),
    dim=st.sampled_from([1, 3, 16, 17, 100]),
)
def test_reads_like_a_dict(dtype, ids, asked, dim):
    rows = random_rows(len(ids), dim, dtype)
    with tempfile.TemporaryDirectory() as folder:
        table = kr.MappedTable.create(folder, ids, rows, dtype=dtype)
    known = dict(zip(ids, as_stored(rows, dtype).tolist(), strict=True))
    asked = asked + ids[::-1]
    result, found = table.read(asked)
    assert result.tolist() == [known.get(key, [0] * dim) for key in asked]
    assert found.tolist() == [key in known for key in asked]
    assert (len(table), table.dim, table.ids().tolist()) == (len(ids), dim, ids)
    assert (table.stored_dtype, table.dtype, result.dtype) == (dtype, rows.dtype, rows.dtype)
    assert result.shape == (len(asked), dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "shift"), [(3072, 0), (3072, 1), (1025, 0)])
def test_large_reads_into_any_alignment(tmp_path, dtype, dim, shift):
    rows = random_rows(50, dim, dtype)
    table = kr.MappedTable.create(tmp_path, torch.arange(50), rows, dtype=dtype)
    ids = torch.randint(0, 51, (1100,))
    room = torch.full((len(ids) * dim + 2,), 9, dtype=table.dtype)
    out = room[shift:][: len(ids) * dim].view(-1, dim)
    assert table.read(ids, out=out)[0] is out
    assert torch.equal(out, torch.cat([as_stored(rows, dtype), rows[:1] * 0])[ids])
    assert room[:shift].tolist() + room[shift + out.numel() :].tolist() == [9, 9]


def test_special_values_are_ordinary(tmp_path):
    floats = torch.tensor([[0.0, -0.0, 6e-8, float("inf"), float("nan")]]).half()
    rows, found = kr.MappedTable.create(tmp_path, [1], floats).read([1])
    assert str(rows.tolist()) == str(floats.tolist())
    assert found.all()
    # The last is a pair of signalling NaNs, were it read as float32.
    payloads = [[0, -1, 2**24 + 1, 2**53 + 1, 2**63 - 1, 0x7F8000017F800001]]
    assert kr.MappedTable.create(tmp_path, [1], payloads).read([1])[0].tolist() == payloads
    zeros = kr.MappedTable.create(tmp_path, [1], [[0.0, 0.0]], dtype="int8")
    assert [part.tolist() for part in zeros.read([1])] == [[[0, 0]], [True]]


def test_rows_and_ids_in_every_form(tmp_path, small_pieces):
    values, ids = np.arange(30.0).reshape(10, 3), np.arange(10)
    np.save(tmp_path / "rows.npy", values)
    np.save(tmp_path / "ids.npy", ids.astype(str))
    for keys, rows in [
        (np.load(tmp_path / "ids.npy", "r"), np.load(tmp_path / "rows.npy", "r")),
        (ids[::-1], values[::-1]),
        (range(10), np.asfortranarray(values).astype(">f4")),
        (pd.Series(ids), pd.DataFrame(values)),
        (ids, pd.Series(list(values))),
        (ids, torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)),
        (ids, kr.MappedTable.create(tmp_path / "source", ids, values, dtype=np.float16)),
    ]:
        table = kr.MappedTable.create(tmp_path / "table", keys, rows)
        assert table.read(ids)[0].tolist() == values.tolist()
        assert table.stored_dtype == torch.float32


def test_builder_takes_batches(tmp_path, small_pieces):
    with kr.MappedTable.builder(tmp_path, dtype="int8") as builder:
        for start, stop in [(0, 9), (9, 9), (9, 20)]:
            keys = [f"item_{number}" for number in range(start, stop)]
            builder.append(keys, 127 * torch.arange(start, stop)[:, None])
    assert kr.MappedTable(tmp_path).read(["item_19", "item_2"])[0].tolist() == [[2413], [254]]
    with pytest.raises(RuntimeError, match="with"):
        builder.append([1], [[1.0]])


ROWS = torch.ones(10, 2)


def spoil(value):
    rows = ROWS.double()
    rows[7, 1] = value
    return rows


@pytest.mark.parametrize(
    ("ids", "rows", "dtype", "words"),
    [
        ([0, 1, 42, 3, 4, 5, 6, 7, 8, "42"], ROWS, None, "rows 2 and 9 both have the id 42"),
        (np.array([*range(9), 0.5]), ROWS, None, r"ids\[9\]"),
        (range(9), ROWS, None, "9 ids, but 10 rows"),
        (range(10), ROWS[:, 0], None, r"rows\[:, None\]"),
        (range(10), ROWS[:, :0], None, "width from 1"),
        ([1], np.broadcast_to(1.0, (1, 2**20 + 1)), None, "width from 1"),
        ([1, 2], [[1.0], [1.0, 2.0]], None, "same length"),
        ([1], [["a"]], None, "numbers"),
        (range(10), ROWS, torch.float64, "dtype must be one of"),
        (range(10), spoil(1e5), "float16", r"rows\[7, 1\].*too large"),
        (range(10), spoil(1e300), None, r"rows\[7, 1\].*too large"),
        (range(10), spoil(float("nan")), "int8", r"rows\[7, 1\].*finite"),
        (range(10), spoil(0.5), "int64", r"rows\[7, 1\].*integer"),
    ],
)
def test_a_refused_create_changes_nothing(tmp_path, small_pieces, ids, rows, dtype, words):
    kr.MappedTable.create(tmp_path / "old", [1], [[5.0]])
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.raises(kr.KeyrowError, match=words):
            kr.MappedTable.create(tmp_path / name, ids, rows, dtype=dtype)
    assert sorted(tmp_path.rglob("*")) == before
    assert kr.MappedTable(tmp_path / "old").read([1])[0].item() == 5


def test_a_failed_append_cannot_be_swallowed(tmp_path):
    def build():
        with kr.MappedTable.builder(tmp_path) as builder:
            builder.append([1], [[1.0]])
            with pytest.raises(ValueError, match="row 1 has width 2"):
                builder.append([2], [[1.0, 2.0]])

    with pytest.raises(RuntimeError, match="fails"):
        build()
    assert not list(tmp_path.iterdir())


def test_a_source_must_have_every_id(tmp_path):
    source = kr.MappedTable.create(tmp_path / "source", [1], [[5.0]])
    with pytest.raises(KeyError, match="lacks the id 2"):
        kr.MappedTable.create(tmp_path / "copy", [1, 2], source)


@pytest.mark.parametrize(
    "out",
    [
        torch.empty(2, 3),
        torch.empty(2, 2).double(),
        torch.empty(2, 4)[:, ::2],
        torch.empty(2, 2, device="meta"),
        torch.empty(2, 2, requires_grad=True),
        np.empty((2, 2), np.float32),
    ],
)
def test_a_wrong_out_is_refused(tmp_path, out):
    with pytest.raises(kr.KeyrowError, match="out must"):
        kr.MappedTable.create(tmp_path, range(10), ROWS).read([1, 2], out=out)


def test_results_are_not_overwritten_by_later_reads_or_other_threads(tmp_path):
    table = kr.MappedTable.create(tmp_path, range(16), torch.arange(16.0)[:, None].expand(-1, 256))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda key: table.read([key] * 500)[0][::2], range(16)))
    assert [rows.unique().item() for rows in results] == list(range(16))


def test_pickled_by_path_and_copied_for_free(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = kr.MappedTable.create("posters", range(1000), torch.ones(1000, 8))
    monkeypatch.chdir("/")
    pickled = pickle.dumps(table)
    assert len(pickled) < 500
    assert pickle.loads(pickled).read([999])[0].sum() == 8
    assert copy.deepcopy(table) is table
    assert isinstance(table, kr.Source)
