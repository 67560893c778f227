"""What every `Source` promises."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import keyrow as kr
from tests.faults import start_child
from tests.reference import EXTREME_IDS, table_of

ROWS = {key: [float(n), -1.0 * n] for n, key in enumerate(EXTREME_IDS)}


@pytest.fixture(params=["table", "mapped", "cache"])
def source(request, tmp_path):
    table = table_of(ROWS)
    if request.param == "cache":
        kr.publish(table, store := kr.SqliteStore(tmp_path / "rows.db"))
        with kr.Cache(store, kr.Payload(2), capacity=4) as cache:
            yield cache
    else:
        yield table if request.param == "table" else table.export(tmp_path / "rows")


def assert_reads(source, ids):
    rows, found = source.read(torch.tensor(ids, dtype=torch.int64))
    assert (rows.shape, rows.dtype, found.dtype) == ((len(ids), 2), torch.float32, torch.bool)
    assert rows.tolist() == [ROWS.get(key, [0, 0]) for key in ids]
    assert found.tolist() == [key in ROWS for key in ids]


@pytest.mark.parametrize("ids", [[], [5], [0, 5, 0], [*EXTREME_IDS, 7] * 2])
def test_presence_is_a_bit_of_its_own(source, ids):
    assert isinstance(source, kr.Source)
    assert (source.dim, source.dtype) == (2, torch.float32)
    for _ in range(2):
        assert_reads(source, ids)


def test_ids_may_be_strided_int32_or_a_list_and_rows_are_copies(source):
    for ids in torch.tensor([-1, 9, -2], dtype=torch.int32)[::2], [-1, "-2"]:
        rows, _ = source.read(ids)
        assert rows.tolist() == [ROWS[-1], ROWS[-2]]
        rows.zero_()


@pytest.mark.parametrize("ids", [torch.ones(2), torch.zeros(2, 2, dtype=torch.int64), 5, None])
def test_bad_ids_are_refused(source, ids):
    with pytest.raises(kr.KeyrowError, match="ids"):
        source.read(ids)


def test_threads_forked_children_and_copies_read_the_same(source):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: assert_reads(source, EXTREME_IDS[n % 7 :] * 50), range(40)))
    child = start_child(lambda: assert_reads(source, EXTREME_IDS * 5000))
    child.join(60)
    assert child.exitcode == 0
    for twin in copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        assert_reads(twin, EXTREME_IDS)


def test_a_source_serves_a_feature_a_join_and_a_warm_start(source):
    bags = kr.Ragged.from_lists([[-1, -2, 99], []])
    emb = kr.Embeddings({"f": kr.Feature(source, pool="mean")}).eval()
    assert emb({"f": bags})["f"].tolist() == [[1, -1], [0, 0]]
    join = kr.Join(source, on="k", name="v")
    [batch] = kr.Loader({"k": [-2, 99]}, columns={"k": kr.Id()}, batch_size=2, joins=[join])
    assert (batch["v"].tolist(), batch["v.found"].tolist()) == ([[2, -2], [0, 0]], [True, False])
    warm, cold = kr.Table(2, init=source, seed=3), kr.Table(2, seed=3)
    expected = [ROWS[0], ROWS[-2], *cold(torch.tensor([99])).tolist()]
    assert warm(torch.tensor([0, -2, 99])).tolist() == expected
