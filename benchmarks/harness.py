"""Timing and reporting that all benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch


def alternate(
    contenders: Mapping[str, Callable[[int], object]], *, blocks: int = 6, steps: int = 10
) -> dict[str, float]:
    """Median seconds of each contender's `call(step)`, timed in alternating blocks.

    Alternating spreads the machine's drift over all sides. Each block opens with an untimed call,
    which takes the cost of the caches that the previous contender left behind.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for block in range(blocks):
        first = block * (steps + 1)
        for name, call in contenders.items():
            call(first)
            for step in range(first + 1, first + 1 + steps):
                start = time.perf_counter()
                call(step)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def copy_bandwidth() -> float:
    """Bytes a second that torch copies between two buffers far larger than the caches."""
    # NumPy asks for huge pages, as keyrow does.
    source, target = (torch.from_numpy(np.ones(1 << 27, np.float32)) for _ in range(2))
    seconds = alternate({"copy": lambda _: target.copy_(source)}, blocks=1, steps=9)["copy"]
    return source.nbytes / seconds


def zipf(rng: np.random.Generator, items: int, size: int, exponent: float = 1.05) -> np.ndarray:
    """Ranks in [0, items), where rank r has weight (r + 1) ** -exponent."""
    cumulative = np.cumsum(np.arange(1, items + 1, dtype=np.float64) ** -exponent)
    return np.searchsorted(cumulative, rng.random(size) * cumulative[-1])


def memory_bytes(field: str = "RssAnon") -> int:
    """A figure of this process from /proc, such as RssAnon, or VmHWM for the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def describe_machine(*peers: str) -> str:
    """The hardware and the versions, to print above the results."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", *peers))
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, "
        f"{torch.get_num_threads()} threads; Python {platform.python_version()}, {versions}"
    )


def cells(ours: float, theirs: float) -> list[str]:
    """Both times in milliseconds, and how many times as fast ours is."""
    return [f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
