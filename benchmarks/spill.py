"""Tables that spill to disk: a step, the stores that were weighed, and a table beyond memory."""

import argparse
import mmap
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.memory_peak import PeakMemory
from benchmarks.workloads import SHAPES, Keyrow
from keyrow.storage import residency, swapping
from keyrow.tables import prefetching
from keyrow.tables.state import state_of

# So many batches that none comes again while its rare rows are still resident.
SHAPE, BATCHES, WARM_UP = SHAPES[0], 120, 60
# Long enough for the system to write the changed pages to the disk twice.
SUSTAINED_S = 70
BIG_ROWS, BIG_WIDTH, PIECE = 8_000_000, 256, 1 << 14


def seconds_of(call, *arguments) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def drop_page_cache(side: Keyrow) -> None:
    for table in side.tables:
        for column in residency.spilled_among(state_of(table).storage.columns.values()):
            descriptor = column.backing._opened[1].fileno()
            column.backing._memory.madvise(mmap.MADV_DONTNEED)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def traffic_of(side: Keyrow, steps: range) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each step and table, the slots that were written to disk and those that were read."""
    with patch.object(swapping, "_swap", side_effect=swapping._swap) as swap:
        for step in steps:
            side(step)
    return [(s.dirty_slots, s.missed) for call in swap.call_args_list for s in call.args[0]]


def store_seconds(kind, folder: Path, traffic) -> float:
    """A step's median. One value holds a row and its optimizer state."""
    width, stores = SHAPE.width + 1, []
    for number in range(SHAPE.tables):
        stores.append(store := kind(folder / str(number), SHAPE.rows, width))
        for slots in np.array_split(np.arange(SHAPE.rows, dtype=np.int32), 20):
            rows = torch.from_numpy(slots).float()[:, None].repeat(1, width)
            store.run(*store.prepare(slots, rows, slots[:1]))
        store.settle()
    seconds = []
    for number, (written, read) in enumerate(traffic):
        store, rows = stores[number % SHAPE.tables], torch.from_numpy(written).float()[:, None]
        work, start = store.prepare(written, rows.repeat(1, width), read), time.perf_counter()
        answer = store.run(*work)
        seconds.append(time.perf_counter() - start)
        assert number > 8 or store.rows_from(answer)[:, -1].tolist() == read.tolist()
    return float(np.median(np.reshape(seconds, (-1, SHAPE.tables)).sum(1)))


def steps(folder: Path, with_stores: bool = False) -> None:
    spill = kr.Disk(folder / "spill", resident=SHAPE.rows // 10)
    sides = {"memory": Keyrow(SHAPE), "spilled": (spilled := Keyrow(SHAPE, spill=spill))}
    numbers = workloads.draw(SHAPE, "Zipf", BATCHES)
    for side in sides.values():
        side.prepare(numbers)
    for step in range(BATCHES - WARM_UP, BATCHES):
        assert sides["memory"](step).equal(spilled(step))
    before = spilled.tables[0].stats()
    memory, cached = harness.alternate(sides, blocks=32).values()
    hits, misses = (spilled.tables[0].stats()[n] - before[n] for n in ("hits", "misses"))
    print(f"{misses / (hits + misses):.0%} of a batch's distinct rows are missed.\n")
    lines = [("In memory", memory), ("Spilled, in the page cache", cached)]

    def ahead(step: int) -> None:
        spilled.model.prefetch(spilled.batches[(step + 1) % BATCHES])
        spilled(step)

    def run(call, is_cold: bool) -> list[float]:
        """The medians of a step, and of a step with the wait for its prefetch."""
        seconds = []
        for step in range(12 if is_cold else BATCHES):
            if is_cold:
                drop_page_cache(spilled)
            own = seconds_of(call, step)
            seconds.append((own, own + seconds_of(prefetching.prefetch({}).result)))
        return list(map(statistics.median, zip(*seconds[2:], strict=True)))

    wait = "The same, until its prefetch ends"
    lines += zip(["With `prefetch`", wait], run(ahead, False), strict=True)
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + SUSTAINED_S:
        spilled(count := count + 1)
    lines.append((f"Without it, the mean of {SUSTAINED_S} s", SUSTAINED_S / count))
    traffic = traffic_of(spilled, range(40))
    lines.append(("Page cache dropped before each step", run(spilled, True)[0]))
    lines += zip(["With `prefetch`", wait], run(ahead, True), strict=True)
    rows = [[name, f"{seconds * 1e3:.1f}", f"{memory / seconds:.2f}"] for name, seconds in lines]
    harness.print_table(["Table", "Step ms", "Of the speed in memory"], rows)
    if with_stores:
        from benchmarks import spill_stores

        kinds, rows = [spill_stores.Slots, spill_stores.Lmdb, spill_stores.RocksDb], []
        for kind in kinds:
            (own := folder / kind.__name__).mkdir()
            seconds = store_seconds(kind, own, traffic)
            rows.append([kind.__name__, f"{seconds * 1e3:.1f}", f"{seconds / cached:.1f}"])
            shutil.rmtree(own)
        print()
        harness.print_table(["Store", "Reads and writes ms", "Over keyrow's whole step"], rows)


def stores(folder: Path) -> None:
    steps(folder, with_stores=True)


def beyond_memory(folder: Path) -> None:
    def new_table() -> kr.Table:
        return kr.Table(BIG_WIDTH, spill=kr.Disk(folder / "spill", resident=BIG_ROWS // 100))

    def train() -> None:
        """Every id once, beside as many popular ones."""
        optimizer, rng = kr.optim.RowwiseAdagrad(table), np.random.default_rng(0)
        for start in range(0, BIG_ROWS, PIECE // 2):
            new = np.arange(start, min(start + PIECE // 2, BIG_ROWS))
            numbers = np.concatenate([new, (rng.zipf(1.05, len(new)) - 1) % (new[-1] + 1)])
            table(workloads.id_of(torch.from_numpy(numbers))).backward(gradient[: len(numbers)])
            optimizer.step()

    table, gradient, seconds = new_table(), torch.randn(PIECE, BIG_WIDTH), {}
    ids = workloads.id_of(torch.arange(0, BIG_ROWS, 997))
    with PeakMemory() as peak:
        seconds["Train"], expected = seconds_of(train), table.read(ids)[0]
        seconds["Save"] = seconds_of(kr.save, folder / "saved", table)
        table = new_table()
        seconds["Load"] = seconds_of(kr.load, folder / "saved", table)
        shutil.rmtree(folder / "saved")
        seconds["Export"] = seconds_of(kr.export, folder / "export", table)
        assert kr.Served(folder / "export", table)(ids).equal(expected)
    size = len(table) * BIG_WIDTH * 4
    figures = [f"{size / 1e9:.1f}", f"{peak.total / 1e6:.0f}", f"{size / peak.total:.1f}"]
    header = ["Rows GB", "Peak MB", "Rows over the peak", *(f"{name} s" for name in seconds)]
    harness.print_table(header, [[*figures, *(f"{own:.0f}" for own in seconds.values())]])


def bytes_an_id(folder: Path) -> None:
    """What the process grows by, at the worst and the best size from 2 to 12 million ids."""
    rows, tables = [], []  # none is freed, so that the next cannot reuse its memory
    for name, limits in ("none", {}), ("capacity, ttl_steps", {"capacity": 10**8, "ttl_steps": 99}):
        tables.append(table := kr.Table(4, spill=kr.Disk(folder, resident=1), **limits))
        kr.save(folder / "saved", table)  # which starts the record of changes
        sizes, values = [], torch.zeros(PIECE, 4)
        table.write(workloads.id_of(torch.arange(PIECE)), values)  # loads the kernels
        before = harness.memory_bytes()
        for start in range(0, 12_000_000, PIECE):
            table.write(workloads.id_of(torch.arange(start, start + PIECE)), values)
            state_of(table).storage.residency.frame_of.flat(len(table))[-PIECE:] = 0  # as use would
            if start > 2_000_000:
                sizes.append((harness.memory_bytes() - before) / len(table))
        rows.append([name, f"{min(sizes):.1f}", f"{max(sizes):.1f}"])
    harness.print_table(["Limits", "Fewest bytes an id", "Most"], rows)


def main() -> None:
    sections = {each.__name__: each for each in (steps, stores, beyond_memory, bytes_an_id)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=[*sections][1:])
    parser.add_argument("--folder", help="on the disk to measure, with 25 GB free")
    options = parser.parse_args()
    print(harness.describe_machine(), flush=True)
    for name in options.only:
        print(flush=True)
        # A process for each, so that its memory is its own.
        with (
            tempfile.TemporaryDirectory(dir=options.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            pool.submit(sections[name], Path(folder)).result()


if __name__ == "__main__":
    main()
