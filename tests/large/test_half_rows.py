"""Rows that are stored in half precision."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import keyrow as kr
from keyrow.errors import InvalidValueError
from tests.exports.models import every_pool, files_in, is_delta
from tests.reference import OPTIMIZERS, contents, splitmix64, table_of

HALVES = [torch.bfloat16, torch.float16]
FIXTURES = Path(__file__).parents[1] / "fixtures"
halves = pytest.mark.parametrize("dtype", HALVES, ids=str)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def stochastically_rounded(values, dtype, ids, seed, step):
    """By the rule in docs/formats.md, from the two neighbours and in float64."""
    salt = splitmix64(splitmix64(~seed) + step)
    keys = np.array([splitmix64(key % 2**64 ^ salt) for key in ids.tolist()], np.uint64)[:, None]
    noise = ((keys >> 32) * np.arange(values.shape[1], dtype=np.uint64) + keys) % 2**32
    bits = 13 if dtype == torch.float16 else 16
    chances = torch.from_numpy((noise >> 32 - bits) / 2**bits)
    sizes = every_value(dtype).double().abs()
    sizes = sizes[sizes.isfinite()].unique()
    below = torch.searchsorted(sizes, values.abs().double(), right=True) - 1
    low, high = sizes[below], sizes[(below + 1).clamp(max=len(sizes) - 1)]
    goes_up = (values.abs() - low) / (high - low) + chances >= 1
    return torch.where(goes_up, high, low).float().copysign(values)


def step(table, optimizer, ids, gradient):
    table(ids).backward(gradient.to(table.device))
    optimizer.step()


@halves
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_that_of_float32_and_then_rounded(device, dtype, name):
    ids, bags = torch.tensor([-(2**63), -1, 0, 7, 2**63 - 1]), kr.Ragged.from_lists([[0, 7, 7], []])
    half = kr.Table(21, init=1.0, seed=-5, stored_dtype=dtype, device=device)
    full = kr.Table(21, init=1.0, seed=-5, device=device)
    assert half(ids).equal(full(ids).to(dtype).float())
    models, weights = [every_pool(half), every_pool(full)], torch.rand(3)
    models[1].transform_transformed = models[0].transform_transformed
    optimizers = [getattr(kr.optim, name)(m, lr=0.1, weight_decay=0.1) for m in models]
    for number in range(2):
        full.write(ids, half.read(ids)[0])
        seen = []
        for model, optimizer, table in zip(models, optimizers, (half, full), strict=True):
            own = weights.clone().requires_grad_()
            out = model.to(device)({"bags": kr.Ragged(bags.values, bags.offsets, own)})
            loss = out.concat().sin().sum() + out["tile"].sum() + out["rows"].values.sum()
            (loss + table(ids).square().sum()).backward()
            optimizer.step()
            seen.append(torch.cat([out.concat().flatten().cpu(), own.grad]))
        assert seen[0].equal(seen[1])
        expected = stochastically_rounded(full.read(ids)[0].cpu(), dtype, ids, -5, number)
        assert half.read(ids)[0].cpu().equal(expected)
    assert (half.dtype, half.stored_dtype) == (torch.float32, dtype)


@halves
@pytest.mark.parametrize("start", [1.0, -1.5, 0.0])
def test_updates_far_below_the_precision_add_up(dtype, start):
    """10,000 of a twentieth each. At zero, float16 is subnormal, and bfloat16 has no limit."""
    table, ids = kr.Table(64, stored_dtype=dtype), torch.arange(16)
    table.write(ids, torch.full((16, 64), start))
    size = torch.finfo(dtype).eps * (1 if start else 2**-14) / 20
    optimizer, gradient = kr.optim.SGD(table, lr=size), -torch.ones(16, 64)
    for _ in range(10_000):
        step(table, optimizer, ids, gradient)
    moved = (table.read(ids)[0] - start) / (10_000 * size)
    assert moved.mean() == pytest.approx(1, abs=0.015)
    # If the columns or the rows shared their random bits, their means would not settle.
    assert moved.mean(1).std() < moved.std() / 4
    assert moved.mean(0).std() < moved.std() / 2


@halves
def test_every_value_is_read_and_kept_exactly(device, dtype):
    values = every_value(dtype).view(-1, 256).float()
    table, ids = kr.Table(256, stored_dtype=dtype, device=device), torch.arange(256)
    table.write(ids, values)
    expected = values.clamp(-65504, 65504) if dtype == torch.float16 else values
    step(table, kr.optim.SGD(table, lr=1), ids, torch.zeros(256, 256))
    for rows in table(ids), table.read(ids)[0]:
        torch.testing.assert_close(rows.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_float16_saturates_and_a_write_rounds_to_nearest(device):
    table = table_of({1: [1e9, -65000, 1 + 2**-11 + 2**-20, 0]}, device, stored_dtype="float16")
    assert contents(table) == {1: [65504, -64992, 1 + 2**-10, 0]}
    gradient = torch.tensor([[-20, 1e30, 0, -torch.inf]])
    step(table, kr.optim.SGD(table, lr=1), torch.tensor([1]), gradient)
    assert contents(table) == {1: [65504, -65504, 1 + 2**-10, 65504]}


def test_the_bits_do_not_depend_on_threads_neighbours_or_a_resume(tmp_path, set_threads):
    def train(threads, resume=False, beside=False):
        set_threads(threads)
        tables = {"a": kr.Table(16, seed=1, stored_dtype="bfloat16")}
        if beside:
            tables |= {"b": kr.Table(3), "c": kr.Table(16, stored_dtype="float16")}
            tables["a"](torch.arange(999, 0, -1))  # other slots
        emb = kr.Embeddings({name: kr.Feature(t, column="x") for name, t in tables.items()})
        optimizer, random = kr.optim.Adagrad(emb), torch.Generator().manual_seed(0)
        for _ in range(3):
            emb({"x": torch.randint(1000, (900, 20), generator=random)}).concat().sum().backward()
            optimizer.step()
            if resume:
                kr.save(tmp_path, emb, optimizers=[optimizer], incremental=True)
                kr.load(tmp_path, emb, optimizers=[optimizer])
        return contents(tables["a"])

    assert train(1) == train(4) == train(2, resume=True) == train(2, beside=True)


@pytest.mark.parametrize("saved", [torch.float32, *HALVES], ids=str)
def test_what_is_saved_loads_into_any_stored_type(tmp_path, saved):
    table, ids = kr.Table(5, init=9e4, stored_dtype=saved), torch.arange(9)
    optimizer = kr.optim.Adagrad(table)
    step(table, optimizer, ids, torch.randn(9, 5))
    kr.export(tmp_path / "export", table, dtype="float32")
    kr.save(tmp_path / "saved", table, optimizers=[optimizer])
    version = json.loads((tmp_path / "saved/manifest.json").read_text())["version"]
    header = json.loads(bytes(table.state_dict()["header"]))
    assert version == header["version"] == (1 if saved == torch.float32 else 2)
    for twin in copy.deepcopy(table), pickle.loads(pickle.dumps(table)):
        assert (twin.stored_dtype, contents(twin)) == (saved, contents(table))

    for dtype in torch.float32, *HALVES:
        expected = table.read(ids)[0].clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        own = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-{dtype}"))
        first, second, third = (kr.Table(5, stored_dtype=dtype) for _ in range(3))
        first.load_state_dict(table.state_dict())
        kr.warm_start(own / "saved", second)
        kr.load(own / "saved", third, optimizers=[optimizer := kr.optim.Adagrad(third)])
        for loaded in first, second, third:
            assert loaded.read(ids)[0].equal(expected.to(dtype).float())
        assert third.state_dict()["adagrad_sum"].equal(table.state_dict()["adagrad_sum"])
        # Neither an increment nor a delta may build on rows that rounding has changed.
        kr.save(own / "saved", third, incremental=True)
        kr.load(own / "saved", full := kr.Table(5))
        kr.export(own / "export", third, dtype="float32", incremental=True)
        assert contents(full) == contents(third)
        assert is_delta(own / "export", 2) == (dtype in (saved, torch.float32))


@halves
def test_half_rows_take_half_the_memory_and_disk(tmp_path, dtype):
    def sizes(dtype):
        table, folder = kr.Table(256, stored_dtype=dtype), tmp_path / str(dtype)
        table(torch.arange(2000))
        kr.save(folder / "saved", table)
        kr.export(folder / "export", table)
        assert table.export(folder / "mapped").stored_dtype == dtype
        assert kr.freeze(table).stored_dtype == dtype
        assert kr.Served(folder / "export", table)(table.ids()).equal(table(table.ids()))
        on_disk = [sum(f.stat().st_size for f in files_in(own)) for own in sorted(folder.iterdir())]
        return torch.tensor([table.stats()["bytes"], *on_disk])

    assert (sizes(dtype) / sizes(torch.float32)).tolist() == pytest.approx([0.51] * 4, abs=0.02)


def test_an_export_keeps_each_tables_own_type(tmp_path):
    model = torch.nn.ModuleList(
        table_of({1: 0.1}, stored_dtype=t) for t in [torch.float32, *HALVES]
    )
    kr.export(tmp_path, model)
    for table in model:
        table.write([2], [[0.3]])
    kr.export(tmp_path, model, incremental=True)
    with kr.Served(tmp_path, model).pinned() as served:
        for own, table in zip(served, model, strict=True):
            assert (own.stored_dtype, contents(own)) == (table.stored_dtype, contents(table))
    assert is_delta(tmp_path, 2)


def test_version_2_still_loads(tmp_path):
    shutil.unpack_archive(FIXTURES / "half-rows-v2.zip", tmp_path)
    expected = [{7: [1.5, -(2.0**100)]}, {7: [1.5, -(2.0**-24)]}]
    pickled = pickle.loads((tmp_path / "model.pickle").read_bytes())
    first, second = (torch.nn.ModuleList([kr.Table(2), kr.Table(2)]) for _ in range(2))
    kr.load(tmp_path / "checkpoint", first)
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert [table.stored_dtype for table in pickled] == HALVES
    for model in pickled, first, second:
        assert list(map(contents, model)) == expected


@pytest.mark.parametrize("wrong", ["int8", torch.float64, None, 16])
def test_another_type_is_refused(wrong):
    with pytest.raises(
        InvalidValueError, match="stored_dtype must be one of 'float32', 'bfloat16'"
    ):
        kr.Table(2, stored_dtype=wrong)


WITHOUT_F16C = """
import sys, torch, keyrow as kr
values = torch.arange(-2**15, 2**15).short().view(torch.float16).view(-1, 4)
ids = torch.arange(len(values))
mapped = kr.MappedTable.create(sys.argv[1] + "/mapped", ids, values)
table = kr.Table(4, seed=0, stored_dtype="float16")
table.write(ids, values)
optimizer = kr.optim.SGD(table, lr=1e-7)
table(ids).sum().backward()
optimizer.step()
torch.save([mapped.read(ids)[0], table.read(ids)[0]], sys.argv[1] + "/rows.pt")
"""


def test_float16_gives_the_same_on_a_processor_without_instructions_for_it(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", WITHOUT_F16C, tmp_path], env=environment, check=True)
    mapped, trained = torch.load(tmp_path / "rows.pt")
    values = every_value(torch.float16).view(-1, 4).float()
    torch.testing.assert_close(mapped, values, rtol=0, atol=0, equal_nan=True)
    moved = (values.clamp(-65504, 65504) - 1e-7).nan_to_num()
    expected = stochastically_rounded(moved, torch.float16, torch.arange(len(values)), 0, 0)
    assert trained[~values.isnan()].equal(expected[~values.isnan()])
    assert trained[values.isnan()].isnan().all()
