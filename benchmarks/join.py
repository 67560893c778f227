"""A shuffled epoch with a mapped table joined at run time: against Merlin, and its memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import keyrow as kr
from benchmarks import harness
from benchmarks.memory_peak import PeakMemory

ITEMS, BATCH, GROUP_ROWS = 62_423, 4096, 500_000
COLUMNS = {"user": kr.Id(), "item": kr.Id(), "rating": kr.Float()}
# Merlin looks ids up in a sorted table, so that is how they lie.
ITEM_IDS = np.sort(np.random.default_rng(0).choice(209_171, ITEMS, replace=False))


def write_ratings(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(1)
    by_popularity = rng.permutation(ITEM_IDS)
    schema = pa.schema({"user": pa.int64(), "item": pa.int64(), "rating": pa.float32()})
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(rows // GROUP_ROWS):
            items = by_popularity[harness.zipf(rng, ITEMS, GROUP_ROWS)]
            columns = [
                rng.integers(162_541, size=GROUP_ROWS),
                items,
                rng.integers(1, 11, GROUP_ROWS) / 2,
            ]
            writer.write_table(pa.table(columns, schema=schema))
    return path


def write_items(folder: Path, width: int) -> None:
    """Both ends of a row hold its id, so that each side's join can be checked."""
    rows = np.random.default_rng(2).random((ITEMS, width), np.float32)
    rows[:, 0] = rows[:, -1] = ITEM_IDS
    np.save(folder / "rows.npy", rows)
    np.save(folder / "ids.npy", ITEM_IDS)
    kr.MappedTable.create(folder / "table", ITEM_IDS, rows)


def loader_of(folder: Path, ratings: Path) -> kr.Loader:
    join = kr.Join(kr.MappedTable(folder / "table"), on="item", name="features")
    return kr.Loader(ratings, columns=COLUMNS, batch_size=BATCH, shuffle=True, joins=[join])


def epoch(loader: kr.Loader, check: bool = False) -> float:
    """Rows a second."""
    start, rows = time.perf_counter(), 0
    for batch in loader:
        rows += len(batch["features"])
        assert not check or (batch["features"][:, [0, -1]] == batch["item"][:, None]).all()
    return rows / (time.perf_counter() - start)


def against_merlin(folder: Path, ratings: Path, python: str) -> list[float]:
    """Merlin runs in its own environment, and does an epoch for each line that it is sent."""
    command = [python, Path(__file__).with_name("merlin_side.py"), folder, ratings, str(BATCH)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as merlin:

        def theirs(check: bool = False) -> float:
            print(int(check), file=merlin.stdin, flush=True)
            return float(merlin.stdout.readline())

        loader = loader_of(folder, ratings)
        epoch(loader, check=True), theirs(check=True)
        speeds = [(epoch(loader), theirs()) for _ in range(5)]
    return [statistics.median(side) for side in zip(*speeds, strict=True)]


def memory_of_an_epoch(folder: Path, ratings: Path) -> dict[str, float]:
    """In a new process, so that the figure is all of its anonymous memory."""
    command = [sys.executable, "-m", "benchmarks.join", "--one-epoch", folder, ratings]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--merlin", help="the Python of an environment with Merlin")
    parser.add_argument("--one-epoch", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_epoch:
        before = harness.memory_bytes()
        with PeakMemory() as peak:
            speed = epoch(loader_of(*arguments.one_epoch))
        print(json.dumps({"bytes": before + peak.added, "speed": speed}))
        return
    print(harness.describe_machine("pyarrow"), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = Path(scratch), []
        ratings = write_ratings(folder / "small.parquet", 2_500_000)
        for width in 128, 3072:
            write_items(folder, width)
            ours, theirs = against_merlin(folder, ratings, arguments.merlin)
            bandwidth, moved = harness.copy_bandwidth(), ours * width * 4
            speeds = f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"
            results.append(
                [
                    f"{width:,}",
                    *speeds,
                    f"{moved / 1e9:.1f}",
                    f"{moved / bandwidth:.0%} of {bandwidth / 1e9:.1f}",
                ]
            )
        harness.print_table(
            ["Width", "keyrow rows/s", "Merlin rows/s", "Ratio", "GB/s", "Of a copy's GB/s"],
            results,
        )
        for rows in 2_500_000, 25_000_000:
            figures = memory_of_an_epoch(folder, write_ratings(folder / "large.parquet", rows))
            print(
                f"\n{rows:,} rows × 3,072: {figures['bytes'] / 1e6:.0f} MB of anonymous memory, "
                f"{rows / figures['speed']:.1f} s"
            )


if __name__ == "__main__":
    main()
