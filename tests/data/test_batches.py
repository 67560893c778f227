"""Which rows go into which batch: ranks, shuffles, groups and resuming."""

import gc
import itertools
import json
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import keyrow as kr
from tests.ranks import run as run_on_ranks
from tests.waiting import until

ROW = {"row": kr.Int()}
PIECES = st.lists(st.integers(0, 9), min_size=1, max_size=4)


def tables(sizes, **columns):
    whole = pa.table({"row": np.arange(sum(sizes)), **columns})
    starts = itertools.accumulate(sizes, initial=0)
    return [whole.slice(start, size) for start, size in zip(starts, sizes, strict=False)]


def loader_of(sizes, batch_size=2, **options):
    return kr.Loader(tables(sizes), columns=ROW, batch_size=batch_size, **options)


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def flat(lists):
    return [row for rows in lists for row in rows]


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "keyrow-loader"]


@given(PIECES, st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans())
def test_ranks_get_disjoint_rows_in_equally_many_batches(sizes, size, ranks, shuffle, drop_last):
    options = {"shuffle": shuffle, "drop_last": drop_last, "world_size": ranks}
    options |= {"shuffle_window": 5} if shuffle else {}
    loaders = [loader_of(sizes, size, rank=rank, **options) for rank in range(ranks)]
    by_rank = [rows_of(iter(loader)) for loader in loaders]
    assert {len(own) for own in by_rank} == {len(loader) for loader in loaders} == {len(by_rank[0])}
    rows, lengths = flat(flat(by_rank)), {len(batch) for batch in flat(by_rank)}
    if drop_last:
        assert len(set(rows)) == len(rows) == sum(sizes) // (size * ranks) * size * ranks
        assert lengths <= {size}
    else:
        assert (sorted(rows) if shuffle else rows) == list(range(sum(sizes)))
        assert max(lengths, default=0) <= size
        assert 0 not in lengths or sum(sizes) < ranks * len(by_rank[0])


@pytest.mark.parametrize(("sizes", "ranks"), [([7, 2], 2), ([9], 3)])
def test_uneven_files_are_dealt_evenly(tmp_path, sizes, ranks):
    for number, table in enumerate(tables(sizes)):
        pq.write_table(table, tmp_path / f"{number}.parquet")
    by_rank = [
        rows_of(kr.Loader(tmp_path, columns=ROW, batch_size=2, rank=rank, world_size=ranks))
        for rank in range(ranks)
    ]
    assert len({len(own) for own in by_rank}) == 1
    assert flat(flat(by_rank)) == list(range(9))


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=12),
    st.integers(1, 3),
    st.booleans(),
    st.data(),
)
def test_groups_stay_whole(lengths, ranks, shuffle, data):
    groups = np.arange(len(lengths)).repeat(lengths)
    cut = data.draw(st.integers(0, len(groups)))
    files = tables([cut, len(groups) - cut], session=groups % 2)
    options = {"group_by": "session", "shuffle": shuffle, "world_size": ranks}
    loaders = [kr.Loader(files, columns=ROW, batch_size=4, rank=r, **options) for r in range(ranks)]
    for _ in range(2):
        by_rank = [rows_of(loader) for loader in loaders]
        assert {len(own) for own in by_rank} == {len(loaders[0])}
        assert sorted(flat(flat(by_rank))) == list(range(len(groups)))
        for batch in flat(by_rank):
            runs = [(group, len(list(run))) for group, run in itertools.groupby(groups[batch])]
            assert all(lengths[group] == length for group, length in runs)
            assert len(batch) <= 4 or len(runs) == 1


def test_grouped_batches_are_mixed_anew_and_drop_last_drops_the_short_one():
    files = tables([202], session=np.arange(202) // 2)
    options = {"columns": ROW, "batch_size": 8, "group_by": "session"}
    loader = kr.Loader(files, shuffle=True, **options)
    first, second = ({frozenset(rows) for rows in rows_of(loader)} for _ in range(2))
    assert len(first & second) < 3
    assert flat(rows_of(kr.Loader(files, drop_last=True, **options))) == list(range(200))


def test_each_epoch_has_its_own_shuffle_which_the_seed_decides():
    loader, twin, other = (loader_of([30, 30], shuffle=True, seed=seed) for seed in (1, 1, 2))
    epochs = [rows_of(loader), rows_of(loader)]
    assert loader.epoch == 2
    assert epochs[0] != epochs[1] != rows_of(other) != epochs[0]
    twin.set_epoch(1)
    assert rows_of(twin) == epochs[1]


def test_drop_last_drops_other_rows_in_each_epoch():
    loader = loader_of([5], shuffle=True, drop_last=True)
    assert {row for _ in range(8) for row in flat(rows_of(loader))} == set(range(5))


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "shuffle_window": 4}, {"group_by": "row"}, {"rank": 1, "world_size": 2}],
    ids=str,
)
@pytest.mark.parametrize("taken", [0, 2, 3, 5])
def test_a_state_resumes_after_the_last_batch_handed_out(options, taken):
    sizes = [3, 7] * options.get("world_size", 1)
    whole, first, second = (loader_of(sizes, **options) for _ in range(3))
    expected = rows_of(whole) + rows_of(whole)
    seen = rows_of(itertools.islice(batches := iter(first), taken))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for epoch in range(second.epoch, 2):
        second.set_epoch(epoch)
        seen += rows_of(second)
    assert seen == expected
    assert rows_of(batches) == expected[taken:5]


def test_a_state_is_refused_for_other_files_and_within_an_epoch_for_other_settings():
    loader = loader_of([10])
    next(iter(loader))
    with pytest.raises(ValueError, match="other files"):
        loader_of([11]).load_state_dict(loader.state_dict())
    wider = loader_of([10], rank=0, world_size=2)
    with pytest.raises(ValueError, match="world_size=1"):
        wider.load_state_dict(loader.state_dict())
    rows_of(loader)
    wider.load_state_dict(loader.state_dict())
    assert wider.epoch == 2


def test_a_long_text_file_gives_the_same_batches_counted_or_not(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("row,pad\n" + "".join(f"{row},{'x' * 40}\n" for row in range(60_000)))
    streamed = kr.Loader(path, columns=ROW, batch_size=7000)
    next(batches := iter(streamed))
    resumed = kr.Loader(path, columns=ROW, batch_size=7000)
    resumed.load_state_dict(streamed.state_dict())
    assert flat(rest := rows_of(batches)) == list(range(7000, 60_000))
    assert rows_of(resumed) == rest


@pytest.mark.parametrize("persistent", [False, True])
def test_data_loader_workers_share_the_rows_and_reshuffle(persistent):
    loader = loader_of([11, 12], shuffle=True)
    wrapped = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=persistent)
    epochs = [flat(rows_of(wrapped)) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))
    assert epochs[0] != epochs[1]
    with pytest.raises(kr.KeyrowError, match="does not know its position"):
        loader.state_dict()


def test_a_loader_with_joins_can_be_pickled(tmp_path):
    (tmp_path / "rows.csv").write_text("row\n1\n2\n")
    joins = [kr.JoinFile({"row": [2], "x": [5.0]}, on="row", columns={"x": kr.Float()})]
    loader = kr.Loader(tmp_path / "rows.csv", columns=ROW, batch_size=2, joins=joins)
    assert [batch["x"].tolist() for batch in pickle.loads(pickle.dumps(loader))] == [[0, 5]]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_in_the_background_reaches_the_consumer_in_its_turn(prefetch):
    files = [{"row": [1, 2, 3, 4]}, {"row": [5, None]}]
    batches = iter(kr.Loader(files, columns=ROW, batch_size=2, prefetch=prefetch))
    assert next(batches)["row"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="row 2, column 'row'"):
        list(batches)
    assert not loader_threads()


def test_an_abandoned_pass_ends_its_threads_and_its_epoch():
    gc.collect()
    loader = loader_of([50] * 20)
    next(batches := iter(loader))
    assert loader_threads()
    del batches
    assert not loader_threads()
    assert next(iter(loader))["row"].tolist() == [0, 1]
    assert loader.epoch == 1


def test_any_part_of_a_batch_keeps_its_buffer(tmp_path):
    table = kr.MappedTable.create(
        tmp_path, range(64), torch.arange(64.0)[:, None].expand(-1, 32768)
    )
    loader = loader_of([64], joins=[kr.Join(table, on="row", name="wide")])
    kept = [batch["wide"][1, 5:7].numpy() for n, batch in enumerate(loader) if n % 8 == 0]
    assert np.array(kept).tolist() == [[row, row] for row in (1, 17, 33, 49)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"world_size": 2}, "needs a rank"),
        ({"shuffle_window": 9}, "without shuffle"),
        ({"group_by": "nothing"}, "no column 'nothing'"),
        ({"csv": kr.Csv(";")}, "for text files"),
        ({"device": "nonsense"}, "device"),
        ({"joins": ["movies.csv"]}, "Join and JoinFile"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(kr.KeyrowError, match=message):
        loader_of([3], **options)


def test_set_epoch_reaches_workers_that_outlive_a_pass():
    loader = loader_of([20], shuffle=True)
    wrapped = DataLoader(loader, batch_size=None, num_workers=1, persistent_workers=True)
    first, second = rows_of(wrapped), rows_of(wrapped)
    loader.set_epoch(0)
    assert [rows_of(wrapped), rows_of(wrapped)] == [first, second]


def test_the_garbage_collector_may_drop_a_pass_from_inside_its_own_thread():
    class Dropping:
        dim, dtype = 1, torch.float32

        def read(self, ids):
            if ids[0] == 2:
                assert taken.wait(30)
                passes.clear()
            return torch.zeros(len(ids), 1), torch.ones(len(ids), dtype=torch.bool)

    taken = threading.Event()
    passes = [iter(loader_of([50], joins=[kr.Join(Dropping(), on="row", name="v")]))]
    next(passes[0])
    taken.set()
    until(lambda: not loader_threads())
    assert not passes


def test_the_window_allows_for_lists_that_grow_along_the_data():
    files = [{"x": [[1]] * 2000}, {"x": [[1] * 1000] * 50}]
    loader = kr.Loader(files, columns={"x": kr.IdList()}, batch_size=10, shuffle=True)
    assert loader.state_dict()["settings"]["shuffle_window"] * 8000 <= 128 << 20


def test_a_loader_that_was_made_before_the_process_group_follows_it():
    by_rank = run_on_ranks(2, rows_of, loader_of([6]))
    assert by_rank == [[[0, 1], [2]], [[3, 4], [5]]]
