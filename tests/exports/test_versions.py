"""What a version holds, and when it is a delta."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import keyrow as kr
from keyrow.errors import FormatError, InvalidTypeError, InvalidValueError, UsageError
from keyrow.exports import writing
from tests.checkpoint.jobs import Job
from tests.exports.models import BATCH, Ranker, Trainer, evaluated, every_pool, files_in, is_delta
from tests.reference import EXTREME_IDS, assert_near, contents, splitmix64, table_of
from tests.remote.stores import DictStore

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEYS = [*EXTREME_IDS, *range(1, 40)]
some_ids = st.lists(st.sampled_from(KEYS), max_size=30, unique=True)


def served_contents(path, dim=1, **options):
    with kr.Served(path, kr.Table(dim), verify=True, **options).pinned() as table:
        assert len(table) == len(table.ids())
        return contents(table)


def rounded(rows, dtype):
    if dtype != "int8":
        return rows.to(getattr(torch, dtype)).float()
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales).round() * scales


@given(st.lists(st.tuples(some_ids, some_ids, st.booleans()), min_size=1, max_size=5))
def test_every_version_holds_what_a_dict_does(tmp_path_factory, history):
    path, table, model, served = tmp_path_factory.mktemp("export"), kr.Table(2), {}, None
    for number, (written, removed, incremental) in enumerate(history, 1):
        rows = torch.randn(len(written), 2)
        table.write(written, rows)
        table.remove(removed)
        model |= dict(zip(written, rows.tolist(), strict=True))
        model = {key: row for key, row in model.items() if key not in removed}
        assert kr.export(path, table, incremental=incremental) == number
        assert is_delta(path, number) == (incremental and number > 1)
        served = served or kr.Served(path, kr.Table(2))
        assert served.refresh() == (number > 1)
        assert served(torch.tensor(KEYS)).tolist() == [model.get(key, [0, 0]) for key in KEYS]
        with served.pinned() as pinned:
            assert pinned.read(KEYS)[1].tolist() == [key in model for key in KEYS]
            assert sorted(pinned.ids().tolist()) == sorted(model)
            assert len(pinned) == len(model)


@pytest.mark.parametrize(
    ("dtype", "dim"), [("float32", 5), ("float16", 21), ("bfloat16", 21), ("int8", 16)]
)
def test_every_pool_reads_base_and_delta_in_every_dtype(tmp_path, monkeypatch, dtype, dim):
    """So many ids that some of those in the base pass the delta's filter."""
    monkeypatch.setattr(writing, "_PIECE_BYTES", 50_000)
    ids = torch.randint(-(2**62), 2**62, (9000,))
    model = every_pool(table := kr.Table(dim))
    table.write(ids[:6000], torch.randn(6000, dim))
    kr.export(tmp_path, model, dtype=dtype)
    table.write(ids[5000:7000], torch.randn(2000, dim))
    table.remove(ids[4500:5500])
    kr.export(tmp_path, model, dtype=getattr(torch, dtype), incremental=True)
    assert is_delta(tmp_path, 2)

    table.write(table.ids(), rounded(table.read(table.ids())[0], dtype))
    served = kr.Served(tmp_path, every_pool(kr.Table(dim)))
    offsets = torch.cat([torch.tensor([0, 0]), torch.arange(0, 9001, 4)])
    for weights in None, torch.randn(9000):
        batch = {"bags": kr.Ragged(ids[torch.randperm(9000)], offsets, weights)}
        got, expected = served(batch), evaluated(model, batch)
        assert_near(got.concat(), expected.concat(), 1e-3)
        assert_near(got["tile"], expected["tile"])
        assert_near(got["rows"].values, expected["rows"].values)


def test_evicted_and_expired_rows_are_gone_after_a_delta(tmp_path):
    trainer = Trainer().train(5)
    trainer.export(tmp_path)
    served, before = kr.Served(tmp_path, Ranker()), contents(trainer.model.users)
    trainer.train(4)
    for _ in range(5):  # only one user comes, and the others' time runs out
        trainer.model(
            {"user": torch.tensor([1, 1]), "items": torch.tensor([1, 2])}
        ).sum().backward()
        trainer.optimizers[0].step()
        trainer.optimizers[0].zero_grad()
    _, answer = trainer.export(tmp_path, incremental=True)
    assert min(trainer.model.users.stats()[kind] for kind in ("evictions", "expiries")) > 0
    assert served.refresh()
    assert is_delta(tmp_path, 2)
    assert torch.equal(served(BATCH), answer)
    with served.pinned() as model:
        assert contents(model.users) == contents(trainer.model.users)
        assert before.keys() - contents(model.users).keys()


def test_a_delta_holds_only_the_changes_and_a_reader_needs_no_chain(tmp_path):
    table = table_of({key: key for key in range(5000)})
    kr.export(tmp_path, table)
    slept = kr.Served(tmp_path, kr.Table(1))
    for key in range(7):
        table.write([key], [[-1.0]])
        kr.export(tmp_path, table, incremental=True)
    assert sorted(path.name.split("-")[:2] for path in tmp_path.iterdir()) == [
        *(["delta", "000007"], ["delta", "000008"], ["dense", "000007"], ["dense", "000008"]),
        *(["rows", "000001"], ["version", "000007.json"], ["version", "000008.json"]),
    ]
    with safetensors.safe_open(next(tmp_path.glob("delta-000008-*")), "pt") as delta:
        assert delta.get_tensor("table:/ids").tolist() == list(range(7))
    assert slept.refresh()
    assert slept(torch.arange(9))[:, 0].tolist() == [-1] * 7 + [7, 8]

    for _ in range(3):
        kr.export(tmp_path, table, keep=1)
    assert len(files_in(tmp_path)) == 3
    assert contents(kr.MappedTable(next(tmp_path.glob("rows-*/table-00000")))) == contents(table)
    assert (slept(torch.tensor([8])).item(), slept.version) == (8, 8)
    assert (slept.refresh(), slept.version) == (True, 11)


def test_a_delta_follows_across_a_checkpoint_and_a_full_export_comes_where_none_can(tmp_path):
    path, table = tmp_path / "export", table_of({1: 1, 2: 2})

    def exported_as_delta(table, **options):
        number = kr.export(path, table, incremental=True, **options)
        assert served_contents(path, table.dim) == contents(table)
        return is_delta(path, number)

    kr.save(tmp_path / "before", table)
    assert not exported_as_delta(table)
    table.remove([1])
    kr.save(tmp_path / "after", table)
    table.write([3], [[3.0]])
    assert exported_as_delta(table)
    kr.load(tmp_path / "after", resumed := kr.Table(1))
    assert exported_as_delta(resumed)
    kr.export(tmp_path / "elsewhere", resumed)
    assert exported_as_delta(resumed)
    assert not exported_as_delta(resumed, dtype="float16")
    assert exported_as_delta(resumed, dtype="float16")
    assert not exported_as_delta(table, dtype="float16")
    kr.load(tmp_path / "before", table)
    assert not exported_as_delta(table, dtype="float16")
    assert not exported_as_delta(table_of({1: [1, 2]}), dtype="float16")


def test_tables_that_swap_places_get_a_full_export(tmp_path):
    first, second = table_of({1: 1}), table_of({1: 2})
    kr.export(tmp_path, nn.ModuleList([first, second]))
    kr.export(tmp_path, nn.ModuleList([second, first]), incremental=True)
    with kr.Served(tmp_path, nn.ModuleList([kr.Table(1), kr.Table(1)])).pinned() as model:
        assert [contents(table) for table in model] == [{1: [2]}, {1: [1]}]


def test_exporting_changes_no_later_step_checkpoint_or_publication(tmp_path):
    def run(exports):
        torch.manual_seed(0)
        job, store, since, folder = Job(), DictStore(), None, tmp_path / str(exports)
        for turn in range(6):
            job.train(2)
            if exports:
                kr.export(folder / "export", job.model, incremental=turn % 3 > 0)
            job.train(1).save(folder / "checkpoint", incremental=True)
            since = kr.publish(job.users, store, since=since)
        assert job.model.training
        assert len(list(folder.glob("checkpoint/save-*"))) == 6
        assert Job().load(folder / "checkpoint").state() == job.state()
        return job.state(), store.values, torch.get_rng_state().tolist()

    assert run(exports=True) == run(exports=False)


def test_an_export_in_the_middle_of_a_step_leaves_its_gradients_to_the_next_delta(tmp_path):
    table = table_of({1: 1, 2: 2})
    optimizer = kr.optim.SGD(table, lr=1.0)
    table(torch.tensor([1])).sum().backward()
    kr.export(tmp_path, table)
    optimizer.step()
    kr.export(tmp_path, table, incremental=True)
    assert served_contents(tmp_path, version=1) == {1: [1], 2: [2]}
    assert served_contents(tmp_path) == {1: [0], 2: [2]}


def test_a_table_remembers_only_the_last_base_of_a_folder(tmp_path):
    table = table_of({key: key for key in range(100)})
    for key in range(5):
        table.remove([key])
        kr.export(tmp_path, table)
    table.write([200], [[float("inf")]])
    with pytest.raises(InvalidValueError, match="id 200, inf cannot be stored as int8"):
        kr.export(tmp_path, table, dtype="int8")
    header = json.loads(table.state_dict()["header"].numpy().tobytes())
    assert (len(header["changes"]["versions"]), header["changes"]["removals"]) == (1, [])
    assert is_delta(tmp_path, kr.export(tmp_path, table, incremental=True))


def test_wrappers_and_a_model_without_tables(tmp_path):
    trainer = Trainer().train(3)
    kr.export(tmp_path / "compiled", torch.compile(trainer.model, backend="eager"))
    answer = evaluated(trainer.model, BATCH)
    assert torch.equal(kr.Served(tmp_path / "compiled", Ranker())(BATCH), answer)
    wrapped = torch.compile(Ranker(), backend="eager")
    assert torch.equal(kr.Served(tmp_path / "compiled", wrapped)(BATCH), answer)

    for _ in range(2):
        kr.export(tmp_path / "dense", linear := nn.Linear(2, 1), incremental=True)
    served = kr.Served(tmp_path / "dense", nn.LazyLinear(1))
    assert torch.equal(served(torch.ones(2)), linear(torch.ones(2)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "int64"}, InvalidValueError, "float32, float16, bfloat16, int8, not 'int64'"),
        ({"dtype": "float16"}, InvalidValueError, "table 'a'.*id 7.*too large"),
        ({"keep": 0}, InvalidValueError, "keep must be at least 1"),
        ({"incremental": "yes"}, InvalidTypeError, "incremental"),
        ({"model": {}}, InvalidTypeError, "nn.Module"),
    ],
)
def test_a_refused_export_leaves_nothing(tmp_path, options, error, words):
    model = nn.ModuleDict({"a": table_of({7: 1e9})})
    with pytest.raises(error, match=words):
        kr.export(tmp_path, **{"model": model} | options)
    assert not list(tmp_path.iterdir())


def test_a_served_model_is_not_exported_without_its_rows(tmp_path):
    kr.export(tmp_path, kr.Table(1))
    with kr.Served(tmp_path, kr.Table(1)).pinned() as model:
        with pytest.raises(UsageError, match="served model"):
            kr.export(tmp_path, copy.deepcopy(model))
        with pytest.raises(UsageError, match="served already"):
            kr.Served(tmp_path, model)


def test_other_files_stay_and_a_newer_format_is_neither_read_nor_pruned(tmp_path):
    (tmp_path / "rows-of-mine").mkdir()
    (tmp_path / "version-notes.json").write_text("mine")
    for _ in range(3):
        kr.export(tmp_path, kr.Table(1), keep=1)
    assert {"rows-of-mine", "version-notes.json"} < {path.name for path in tmp_path.iterdir()}
    manifest = tmp_path / "version-000003.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    before = files_in(tmp_path)
    for call in kr.export, kr.Served:
        with pytest.raises(FormatError, match=r"version-000003.json has format version 2.*upgrade"):
            call(tmp_path, kr.Table(1))
    assert files_in(tmp_path) == before


def test_the_filter_of_a_delta_is_as_documented(tmp_path):
    kr.export(tmp_path, table := kr.Table(1))
    table.write(KEYS, torch.ones(len(KEYS), 1))
    kr.export(tmp_path, table, incremental=True)
    words = [0] * (len(KEYS) // 4 + 1)
    for hashed in map(splitmix64, KEYS):
        for shift in 0, 6, 12, 18:
            words[(hashed >> 32) * len(words) >> 32] |= 1 << (hashed >> shift & 63)
    with safetensors.safe_open(next(tmp_path.glob("delta-*")), "pt") as delta:
        assert [word % 2**64 for word in delta.get_tensor("table:/filter").tolist()] == words


def test_format_version_1_still_opens_and_takes_new_versions(tmp_path):
    def model():
        features = {"user": kr.Feature(kr.Table(2)), "tags": kr.Feature(kr.Table(1), pool="mean")}
        return nn.ModuleDict({"emb": kr.Embeddings(features), "head": nn.Linear(3, 1)})

    def held(version):
        with kr.Served(path, model(), version=version, verify=True).pinned() as served:
            tables = served.emb.source_user, served.emb.source_tags
            return *map(contents, tables), served.head.bias.item()

    shutil.unpack_archive(FIXTURES / "export-v1.zip", path := tmp_path / "export")
    assert held(1) == ({-(2**63): [127, 1], 5: [254, -2]}, {9: [127]}, 1)
    assert held(2) == ({-(2**63): [-127, 3], 6: [0, 127]}, {9: [127]}, 2)
    assert held(3) == ({-(2**63): [-127, 3], 6: [0, 127]}, {9: [127]}, 2)  # a base of bfloat16
    assert kr.export(path, model(), keep=3) == 4
    assert held(2)[2] == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_delta_follows_a_state_dict_only_if_nobody_has_edited_it(tmp_path, is_edited):
    table = table_of({1: 4, 2: 8})
    kr.export(tmp_path, table)
    state = table.state_dict()
    state["rows"] /= 1 + is_edited
    table.load_state_dict(state)
    kr.export(tmp_path, table, incremental=True)
    with kr.Served(tmp_path, table).pinned() as served:
        assert (contents(served), is_delta(tmp_path, 2)) == (contents(table), not is_edited)
