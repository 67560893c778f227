import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import keyrow as kr
from tests.checkpoint.jobs import LIMITS, Job
from tests.reference import EXTREME_IDS, OPTIMIZERS, contents, table_of

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v1"


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("stops", [[3], [0, 2, 3, 2]], ids=["full", "increments"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, optimizer, stops):
    settings = {"momentum": 0.9} if optimizer == "SGD" else {}
    expected = Job(optimizer, **settings).train(12).state()
    torch.manual_seed(0)
    job = Job(optimizer, **settings)
    for steps in stops:
        job.train(steps).save(tmp_path, incremental=len(stops) > 1)
        job = Job(optimizer, **settings).load(tmp_path)
    assert job.train(12 - sum(stops)).state() == expected
    assert len(list(tmp_path.glob("save-*"))) == len(stops)
    assert min(expected[2]["evictions"], expected[2]["expiries"]) > 0


def test_rows_on_a_device_resume_and_load_on_the_host(tmp_path, device, monkeypatch):
    job = Job(device=device).train(2).save(tmp_path).train(1).save(tmp_path, incremental=True)
    saved, expected = job.state(), job.train(2).state()
    assert Job(device=device).load(tmp_path).train(2).state() == expected
    monkeypatch.setitem(kr.pooling.ENGINES, "cpu", "cpu")
    assert Job().load(tmp_path).state() == saved


def test_an_increment_holds_only_changes_and_a_full_save_ends_the_chain(tmp_path):
    table, twin = kr.Table(32), kr.Table(32)
    table(torch.arange(20_000))
    kr.save(tmp_path, table)
    full = size_of(tmp_path)
    optimizer = kr.optim.Adagrad(table)
    table(torch.tensor([5, -5])).sum().backward()
    optimizer.step()
    table.remove([6, 7])
    kr.save(tmp_path, table, incremental=True)
    assert size_of(tmp_path) - full < full / 50
    kr.load(tmp_path, twin)
    assert contents(twin) == contents(table)
    table.remove(torch.arange(100, 20_000))
    kr.save(tmp_path, table)
    assert size_of(tmp_path) < full / 20


def test_an_increment_never_follows_a_save_that_is_not_its_past(tmp_path):
    table, twin = table_of({1: 1}), kr.Table(1)
    kr.save(tmp_path / "a", table)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    table.write([2], [[2.0]])
    kr.save(tmp_path / "b", table, incremental=True)
    kr.load(tmp_path / "a", table)
    table.write([3], [[3.0]])
    for source in table, table_of({4: 4}):
        kr.save(tmp_path / "b", source, incremental=True)
        kr.load(tmp_path / "b", twin)
        assert contents(twin) == contents(source)


def test_extra_and_random_states_come_back(tmp_path):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()  # noqa: NPY002

    extra = {
        "a": [1, None, "é", (2**70, -math.inf)],
        3: {"tensor": torch.ones(2, dtype=torch.bfloat16)},
    }
    table, twin = table_of(dict.fromkeys(EXTREME_IDS, 1)), kr.Table(1)
    kr.save(tmp_path, table, extra=extra)
    expected, loaded = draws(), kr.load(tmp_path, twin)
    assert draws() == expected
    assert loaded["a"] == extra["a"]
    torch.testing.assert_close(loaded[3], extra[3])
    assert contents(twin) == contents(table)


def test_a_server_loads_the_model_with_mapped_tables_in_place(tmp_path):
    job = Job().train(6).save(tmp_path / "saved")
    sources = {"user": job.users.export(tmp_path / "users"), "item": kr.Table(2)}
    emb = kr.Embeddings({name: kr.Feature(source) for name, source in sources.items()})
    server = nn.ModuleDict({"emb": emb, "head": Job().model.head}).eval()
    kr.load(tmp_path / "saved", server)
    batch = {"user": torch.arange(30), "item": torch.arange(30) - 15}
    served, trained = (m.head(m.emb(batch).concat()) for m in (server, job.model.eval()))
    assert served.equal(trained)


def test_an_optimizer_that_is_not_passed_starts_afresh(tmp_path):
    def after_a_step(table):
        optimizer = kr.optim.Adagrad(table, lr=1)
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
        return optimizer

    table, twin = table_of({1: 0}), kr.Table(1)
    kr.save(tmp_path, table, optimizers=[after_a_step(table)])
    kr.load(tmp_path, twin)
    after_a_step(twin)
    assert contents(twin) == {1: [pytest.approx(-2)]}


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    job, twin = Job().train(1), Job()
    kr.save(tmp_path, torch.compile(job.model, backend="eager"), optimizers=job.optimizers)
    kr.load(tmp_path, twin.model, optimizers=twin.optimizers[1:])
    assert twin.state() == job.state()


def without(job, name):
    del job.model[name]
    return job


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Job(dim=4), "head.0.weight has shape"),
        (lambda: Job("SGD"), "no optimizer like SGD"),
        (lambda: Job(limits=LIMITS | {"capacity": 2}), "emb.source_user.*raise capacity"),
        (lambda: without(Job(), "emb"), "tables that the model lacks"),
    ],
)
def test_a_mismatch_is_named_and_leaves_the_model_alone(tmp_path, make, message):
    Job().train(6).save(tmp_path)
    before = (job := make()).state()
    with pytest.raises(ValueError, match=message):
        job.load(tmp_path)
    assert job.state() == before


def test_another_width_and_no_checkpoint(tmp_path):
    for folder in tmp_path, tmp_path / "nothing":
        with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
            kr.load(folder, kr.Table(2))
    kr.save(tmp_path, kr.Table(3))
    with pytest.raises(ValueError, match="width 3, not 2"):
        kr.load(tmp_path, kr.Table(2))


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    job = Job()
    with pytest.raises(TypeError, match="extra/when has the type PosixPath"):
        job.save(tmp_path / "a", extra={"when": tmp_path})
    job.items(torch.tensor([1])).sum().backward()
    with pytest.raises(kr.KeyrowError, match="gradients pending"):
        job.save(tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_other_tools_read_the_files(tmp_path):
    kr.save(tmp_path, nn.ModuleDict({"t": table_of({7: [1, 2]})}))
    tensors = load_file(next(tmp_path.glob("*/rank-00000.safetensors")))
    assert [tensors[f"table:t/field/{name}"].tolist() for name in ("ids", "rows")] == [
        [[7]],
        [[1, 2]],
    ]


def fixture_model():
    return nn.ModuleDict({"t": kr.Table(2, seed=1, **LIMITS), "head": nn.Linear(2, 1)})


def test_version_1_still_loads_and_trains_on():
    """A full save and an increment. Adagrad gave id -1 one gradient of 1, at a rate of 1."""
    model = fixture_model()
    optimizer = kr.optim.Adagrad(model, lr=9)
    assert kr.load(FIXTURE, model, optimizers=[optimizer]) == {"note": "fixture"}
    assert contents(model.t) == {-1: [0, 1], 2**63 - 1: [5, 6]}
    assert (model.head.weight.tolist(), model.t.stats()["waiting"]) == ([[0.5, 0.5]], 1)
    model.t(torch.tensor([-1])).sum().backward()
    optimizer.step()
    assert contents(model.t)[-1] == pytest.approx([-(0.5**0.5), 1 - 0.5**0.5])


def test_version_1_of_a_state_dict_still_loads():
    model = fixture_model()
    model.load_state_dict(load_file(FIXTURE.with_name("state-dict-v1.safetensors")))
    assert contents(model.t) == {-1: [0, 1], 2**63 - 1: [5, 6]}


def test_an_export_is_named_as_one(tmp_path):
    kr.export(tmp_path, kr.Table(2))
    with pytest.raises(FileNotFoundError, match=r"it is an export, which keyrow\.Served opens"):
        kr.load(tmp_path, kr.Table(2))
