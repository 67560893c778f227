"""Exports against checkpoints, lookups through a delta, and calls during refreshes."""

import argparse
import itertools
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.memory_peak import PeakMemory
from benchmarks.workloads import SHAPES, Shape

SERVED_ROWS, BATCH_SIZES = 500_000, [64, 512, 4096]
DTYPES = ["float32", "float16", "int8"]


class Ranker(nn.Module):
    def __init__(self, shape: Shape, filled: bool = False):
        super().__init__()
        self.tables = [kr.Table(shape.width) for _ in range(shape.tables)]
        self.emb = kr.Embeddings({str(n): kr.Feature(t) for n, t in enumerate(self.tables)})
        width = shape.tables * shape.width
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))
        for numbers, rows in workloads.first_rows(shape) if filled else ():
            self.change(numbers, rows)

    def forward(self, batch, only_lookup: bool = False):
        vectors = self.emb(batch).concat()
        return vectors if only_lookup else self.head(vectors)

    def change(self, numbers: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        for table in self.tables:
            own = torch.rand(len(numbers), table.dim) - 0.5 if rows is None else rows
            table.write(workloads.id_of(numbers), own)


def seconds_of(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def writing(shape: Shape, folder: Path) -> list[list[str]]:
    model = Ranker(shape, filled=True)
    optimizer = kr.optim.RowwiseAdagrad(model, lr=workloads.LR)
    ids = workloads.id_of(torch.arange(shape.rows))
    for piece in ids.split(1 << 16):  # so that every row has its optimizer state
        model.emb({str(n): piece for n in range(shape.tables)}).concat().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    times, extra = {}, {}
    for dtype in DTYPES:  # apart from the times, since watching the memory slows a thread down
        with PeakMemory() as peak:
            kr.export(folder / "export", model, dtype=dtype)
        extra[dtype] = peak.added
        shutil.rmtree(folder / "export")
    # Each round writes into new folders, so that no side's time has the removal of older files.
    for _, dtype in itertools.product(range(3), DTYPES):
        own, path = times.setdefault(dtype, []), folder / "export"
        saved = seconds_of(lambda: kr.save(folder / "saved", model, optimizers=[optimizer]))
        shutil.rmtree(folder / "saved")
        full = seconds_of(lambda: kr.export(path, model, dtype=dtype))
        model.change(torch.randperm(shape.rows)[: shape.rows // 100])
        delta = seconds_of(lambda: kr.export(path, model, dtype=dtype, incremental=True))
        opened = seconds_of(lambda: kr.Served(path, model))
        own.append((saved, full, delta, opened))
        with kr.Served(path, model).pinned() as served:
            rows, expected = served.tables[0].read(ids)[0], model.tables[0].read(ids)[0]
        torch.testing.assert_close(rows, expected, rtol=0, atol=0 if dtype == "float32" else 0.005)
        del served
        shutil.rmtree(path)
    return [
        [
            *(shape.name, dtype, f"{saved:.2f}", f"{full:.2f}", f"{full / saved:.2f}"),
            *(f"{delta:.3f}", f"{delta / full:.3f}", f"{extra[dtype] / 1e6:.0f}"),
            f"{opened * 1e3:.0f}",
        ]
        for dtype, own in times.items()
        for saved, full, delta, opened in [map(statistics.median, zip(*own, strict=True))]
    ]


def lookups(shape: Shape, folder: Path) -> list[list[str]]:
    shape, lines = shape._replace(rows=SERVED_ROWS), []
    model, count = Ranker(shape, filled=True), SERVED_ROWS // 20
    hottest = torch.from_numpy(np.random.default_rng(0).permutation(shape.rows)[:count])
    changed = {"none": None, "any": torch.randperm(shape.rows)[:count], "hottest": hottest}
    for dtype in "float32", "int8":
        sides = {}
        for name, numbers in changed.items():
            kr.export(path := folder / dtype / name, model, dtype=dtype)
            if numbers is not None:  # the same values again, so that all sides must agree
                for table in model.tables:
                    table.write(ids := workloads.id_of(numbers), table.read(ids)[0])
                kr.export(path, model, dtype=dtype, incremental=True)
            sides[name] = kr.Served(path, model, verify=True)
        for size in BATCH_SIZES:
            numbers = workloads.draw(shape._replace(batch=size), "Zipf", 66 if size > 512 else 512)
            batches = workloads.batches_of(numbers, shape.bag)
            calls = {
                name: lambda step, served=served: served(batches[step % len(batches)], True)
                for name, served in sides.items()
            }
            assert all(call(0).equal(calls["none"](0)) for call in calls.values())
            base, *others = harness.alternate(calls, blocks=18, steps=20).values()
            ratios = [f"{seconds / base:.2f}" for seconds in others]
            lines.append([shape.name, dtype, f"{size:,}", f"{base * 1e3:.3f}", *ratios])
    return lines


def refreshes(shape: Shape, folder: Path) -> list[list[str]]:
    """One thread calls without a pause, as a busy server's does, while another refreshes."""
    shape, lines = shape._replace(rows=SERVED_ROWS), []
    model = Ranker(shape, filled=True)
    for incremental in False, False, True, True:
        model.change(torch.randperm(shape.rows)[: shape.rows // 20])
        kr.export(folder, model, incremental=incremental, keep=4)
    served = kr.Served(folder, model, verify=True)
    kinds = {"full": (1, 2), "delta": (3, 4)}
    for size, (kind, versions) in itertools.product(BATCH_SIZES[:2], kinds.items()):
        numbers = workloads.draw(shape._replace(batch=size), "Zipf", 512)
        batches, done, windows = workloads.batches_of(numbers, shape.bag), threading.Event(), []
        served.refresh(version=versions[1])
        served(batches[0])  # which may compile
        with ThreadPoolExecutor(1) as pool:
            calling = pool.submit(call_until, done, served, batches)
            for turn in range(12 if kind == "full" else 40):
                time.sleep(0.15)
                start = time.perf_counter()
                assert served.refresh(version=versions[turn % 2])
                windows.append((start, time.perf_counter()))
            done.set()
        starts, ends = np.array(calling.result()[10:]).T
        # The first calls on a new version count as well.
        during = np.any([(ends > a) & (starts < b + 0.003) for a, b in windows], axis=0)
        quiet, busy = (np.percentile((ends - starts)[own], 99) for own in (~during, during))
        length = statistics.median(b - a for a, b in windows)
        figures = [f"{length * 1e3:.0f}", *harness.cells(quiet, busy)]
        lines.append([shape.name, size, kind, *figures])
    return lines


def call_until(done: threading.Event, served: kr.Served, batches: list) -> list[tuple]:
    torch.set_num_threads(1)
    spans = []
    for batch in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(batches)):
        start = time.perf_counter()
        served(batch)
        spans.append((start, time.perf_counter()))
    return spans


HEADERS = {
    writing: "Shape|Rows|kr.save s|Full s|Over the save|1% delta s|Over the full|Memory MB|Open ms",
    lookups: "Shape|Rows|Batch|No delta ms|With any 5%|With the hottest 5%",
    refreshes: "Shape|Batch|Version|Refresh ms|p99 ms otherwise|p99 ms meanwhile|Ratio",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[each.__name__ for each in HEADERS], help="one section")
    only = parser.parse_args().only
    print(harness.describe_machine())
    for section in [each for each in HEADERS if only in (None, each.__name__)]:
        lines = []
        for shape in SHAPES[:2]:
            with tempfile.TemporaryDirectory() as folder:
                lines += section(shape, Path(folder))
        print()
        harness.print_table(HEADERS[section].split("|"), lines)


if __name__ == "__main__":
    main()
