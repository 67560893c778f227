"""Tables that run for a long time: pauses, the cost of eviction, memory, and checkpoints."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.memory_peak import PeakMemory
from benchmarks.workloads import SHAPES, Keyrow, id_of

MILLION = 1_000_000


def train(table, optimizer, numbers):
    rows = table(id_of(numbers))
    rows.backward(rows.detach())
    optimizer.step()


def endless_stream() -> None:
    table, batch, readings = kr.Table(16, capacity=MILLION), 100_000, []
    optimizer, start = kr.optim.RowwiseAdagrad(table), time.perf_counter()
    for first in range(0, 100 * MILLION, batch):
        numbers = torch.arange(first, first + batch)
        numbers[::10] = torch.randint(1000, (batch // 10,))
        train(table, optimizer, numbers)
        if (first + batch) % (10 * MILLION) == 0:
            readings.append(harness.memory_bytes() / 1e6)
    print(
        f"100,000,000 ids through a capacity of 1,000,000 took {time.perf_counter() - start:.0f} s "
        f"and {table.stats()['evictions']:,} evictions. The process held from {min(readings):.0f} "
        f"to {max(readings):.0f} MB, read after each tenth.\n"
    )


def eviction_cost():
    """Both sides get the same ids, of which one in ten is new. One side grows, the other evicts."""
    for shape in SHAPES:
        sides = {
            "none": Keyrow(shape),
            **{p: Keyrow(shape, capacity=shape.rows, evict=p) for p in ("lru", "lfu")},
        }
        numbers = workloads.draw(shape, "Zipf", 66)
        new = numbers[:, :, ::10]
        new[:] = shape.rows + torch.arange(new.numel()).view(new.shape)
        for side in sides.values():
            side.prepare(numbers)
        times = harness.alternate(sides)
        assert sides["lru"].tables[0].stats()["evictions"] >= new[:, 0].numel()
        yield [shape.name, *(f"{t * 1e3:.2f} ({t / times['none']:.2f})" for t in times.values())]


def grown(width, **limits):
    """A table that grew by training. Prints what the process gained beyond rows and state."""
    table = kr.Table(width, **limits)
    optimizer = kr.optim.RowwiseAdagrad(table)
    with PeakMemory() as peak:
        for numbers in torch.arange(10 * MILLION).split(50_000):
            train(table, optimizer, numbers)
    beyond = (peak.added - peak.transient) / len(table) - 4 * width - 4
    print(
        f"10,000,000 rows of {width}, {limits or 'no limits'}: {beyond:.0f} bytes a row beyond "
        f"rows and state; the peak was {peak.transient / peak.added:.0%} above the end."
    )
    return table


def lookup_times(rows: int, batch: int) -> list[float]:
    """Seconds of each lookup in training mode, while new ids grow a table to `rows`."""
    table, times = kr.Table(16), []
    optimizer = kr.optim.RowwiseAdagrad(table)
    for ids in id_of(torch.arange(rows)).split(batch):
        start = time.perf_counter()
        found = table(ids)
        times.append(time.perf_counter() - start)
        found.backward(found.detach())
        optimizer.step()
    assert len(table) == rows
    return times


def pauses() -> None:
    results = []
    for batch in 4096, 81_920:
        lookup_times(4 * batch, batch)  # compiles the kernels
        times = lookup_times(10 * MILLION, batch)
        figures = max(times), statistics.median(times), sum(times)
        results.append([f"{batch:,}", *(f"{seconds * 1e3:.2f}" for seconds in figures)])
    print("Lookups while a table of width 16 grows to 10,000,000 rows\n")
    harness.print_table(["New ids a lookup", "Longest ms", "Median ms", "All ms"], results)
    print()


def checkpoints(table: kr.Table, folder: Path) -> None:
    state, times, memory = table.state_dict(), {}, {}

    def torch_save():
        with (folder / "state.pt").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def load():
        kr.load(folder / "saved", twin := kr.Table(table.dim))
        return twin

    calls = {
        "save": lambda: kr.save(folder / "saved", table),
        "torch.save": torch_save,
        "load": load,
        "torch.load": lambda: torch.load(folder / "state.pt"),
    }
    for _ in range(3):
        for name, call in calls.items():
            # Untimed: a virtual machine's host is slow to hand over memory that was never used.
            call()
            if "save" in name:
                remove = shutil.rmtree if name == "save" else Path.unlink
                remove(folder / ("saved" if name == "save" else "state.pt"))
            with PeakMemory() as peak:
                start = time.perf_counter()
                result = call()
                times.setdefault(name, []).append(time.perf_counter() - start)
            memory[name] = max(memory.get(name, 0), peak.transient if result else peak.added)
            if name == "load":
                assert result.read(state["ids"][::999])[0].equal(state["rows"][::999])
            del result
    size, times = (
        (folder / "state.pt").stat().st_size,
        {k: statistics.median(v) for k, v in times.items()},
    )
    print(f"\nA checkpoint of {size / 1e9:.2f} GB\n")
    harness.print_table(
        ["", "keyrow s", "torch s", "Time over torch's", "Extra memory"],
        [
            [
                name,
                f"{ours:.2f}",
                f"{theirs:.2f}",
                f"{ours / theirs:.2f}",
                f"{memory[name] / size:.1%}",
            ]
            for name in ("save", "load")
            for ours, theirs in [(times[name], times[f"torch.{name}"])]
        ],
    )


def memory() -> None:
    grown(16)
    grown(16, capacity=10 * MILLION, ttl_steps=1000)


def saving() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints(grown(64), Path(scratch))
    print()


def eviction() -> None:
    harness.print_table(["Shape", "Growing ms", "LRU ms", "LFU ms"], list(eviction_cost()))


def main() -> None:
    sections = {each.__name__: each for each in (endless_stream, pauses, memory, saving, eviction)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections, help="run one section")
    only = parser.parse_args().only
    print(harness.describe_machine(), "\n")
    for section in [sections[only]] if only else sections.values():
        section()


if __name__ == "__main__":
    main()
