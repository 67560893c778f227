"""Mapped tables: the gather behind a join, building in bounded memory, and opening."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import keyrow as kr
from benchmarks import harness
from benchmarks.memory_peak import PeakMemory

ITEMS, BATCH, BATCHES = 62_423, 4096, 32
BIG_ROWS, BIG_DIM, BIG_PIECE = 10_000_000, 32, 100_000


def gather(folder: Path, dim: int, dtype: str, copy_bandwidth: float) -> list[list[object]]:
    """Read from a background thread, as a loader does. NumPy is spared the id lookup."""
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(-(2**63), 2**63, ITEMS), rng.random((ITEMS, dim), np.float32)
    table = kr.MappedTable.create(folder / "table", ids, rows, dtype=dtype)
    np.save(folder / "rows.npy", rows)
    rows, out = np.load(folder / "rows.npy", "r"), np.empty((4, BATCH, dim), np.float32)
    rows.sum(), table.read(ids)  # map every page
    popular = rng.permutation(ITEMS)
    draws = {
        "Zipf": popular[harness.zipf(rng, ITEMS, BATCHES * BATCH)],
        "uniform": rng.integers(0, ITEMS, BATCHES * BATCH),
    }
    results = []
    for name, drawn in draws.items():
        numbers = drawn.reshape(BATCHES, BATCH)
        asked, held = torch.from_numpy(ids[numbers]), [None] * 3

        def ours(step, asked=asked, held=held):
            # Like the peer, go round four buffers.
            held[step % 3] = table.read(asked[step % BATCHES])[0]
            return held[step % 3]

        def take(step, numbers=numbers):
            return np.take(rows, numbers[step % BATCHES], 0, out[step % 4], "clip")

        tolerance = 0 if dtype == "float32" else 0.004
        np.testing.assert_allclose(ours(0), take(0), rtol=0, atol=tolerance)
        with ThreadPoolExecutor(1) as background:
            times = background.submit(harness.alternate, {"ours": ours, "take": take}).result()
        speed, peer = (BATCH * dim * 4 / seconds for seconds in times.values())
        figures = [f"{speed / 1e9:.1f}", f"{speed / copy_bandwidth:.0%}", f"{peer / 1e9:.1f}"]
        results.append([f"{dim:,}", dtype, name, *figures])
    return results


def build_and_open(folder: Path) -> None:
    rng = np.random.default_rng(0)
    piece = rng.random((BIG_PIECE, BIG_DIM), np.float32)
    start = time.perf_counter()
    with PeakMemory() as peak, kr.MappedTable.builder(folder) as builder:
        for _ in range(BIG_ROWS // BIG_PIECE):
            builder.append(ids := rng.integers(-(2**63), 2**63, BIG_PIECE), piece)
    built = time.perf_counter() - start
    openings = []
    for _ in range(20):
        start = time.perf_counter()
        table = kr.MappedTable(folder)
        openings.append(time.perf_counter() - start)
    assert len(table) == BIG_ROWS
    assert np.array_equal(table.read(ids)[0], piece)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(
        f"\n{BIG_ROWS:,} rows of {BIG_DIM}, {size / 1e9:.2f} GB: built and synced in {built:.1f} s "
        f"with {peak.added / 1e6:.0f} MB of anonymous memory; opened in "
        f"{openings[0] * 1e3:.2f} ms at first, then {statistics.median(openings) * 1e3:.2f} ms"
    )


def main() -> None:
    print(harness.describe_machine("numpy"))
    bandwidth = harness.copy_bandwidth()
    print(f"Copy bandwidth on all threads: {bandwidth / 1e9:.1f} GB/s\n")
    cases = [(3072, "float32"), (3072, "float16"), (3072, "int8"), (128, "float32")]
    with tempfile.TemporaryDirectory() as scratch:
        harness.print_table(
            ["Width", "Stored as", "Ids", "keyrow GB/s", "Of copy", "`np.take` GB/s"],
            [row for case in cases for row in gather(Path(scratch), *case, bandwidth)],
        )
        build_and_open(Path(scratch) / "big")


if __name__ == "__main__":
    main()
