"""Timing and reporting that all benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

# An idle OpenMP team spins for some milliseconds, on cores that another process's turn needs.
REST_S = 0.04
_AMD_FAMILIES = {23: "Zen 1 or 2", 25: "Zen 3", 26: "Zen 5"}


def alternate(
    contenders: Mapping[str, Callable[[int], object]],
    *,
    blocks: int = 6,
    steps: int = 10,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds of each contender's `call(step)`, timed in alternating blocks.

    Alternating spreads the machine's drift over all sides. Each block opens with an untimed call,
    which takes the cost of the caches that the previous contender left behind. If a contender is a
    `Worker`, every side's block follows a rest, and opens with three. The first two of three
    sides swap places in every other block, so that neither always follows the third.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    resting = any(hasattr(call, "time_block") for call in contenders.values())
    untimed = 3 if resting else 1
    order = list(contenders.items())
    for block in range(blocks):
        if len(order) == 3:
            order[:2] = order[1::-1]
        for name, call in order:
            if resting:
                time.sleep(REST_S)
            timer = getattr(call, "time_block", partial(time_block, call))
            times[name] += timer(block * (steps + untimed), steps, untimed, clock)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def time_block(call, first: int, steps: int, untimed: int, clock=time.perf_counter) -> list[float]:
    seconds = []
    for step in range(first, first + untimed + steps):
        start = clock()
        call(step)
        seconds.append(clock() - start)
    return seconds[untimed:]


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
    cpu = {name.strip(): value.strip() for name, _, value in (s.partition(":") for s in lines)}
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", *peers))
    return (
        f"{_processor(cpu)}, {os.cpu_count()} cores, "
        f"{torch.get_num_threads()} threads; Python {platform.python_version()}, {versions}"
    )


def _processor(cpu: Mapping[str, str]) -> str:
    """A virtual machine's processor often has a name that does not tell its generation."""
    if "cpu family" not in cpu:
        return platform.machine()
    family, wide = int(cpu["cpu family"]), "avx512f" in cpu["flags"].split()
    facts = [f"family {family}, model {cpu['model']}", "AVX-512" if wide else "no AVX-512"]
    if cpu["vendor_id"] == "AuthenticAMD" and family in _AMD_FAMILIES:
        is_zen_4 = int(cpu["model"]) >> 4 in (1, 6, 7, 10)
        facts.insert(0, "Zen 4" if family == 25 and is_zen_4 else _AMD_FAMILIES[family])
    return f"{cpu['model name']} ({', '.join(facts)})"


def cells(ours: float, theirs: float) -> list[str]:
    """Both times in milliseconds, and how many times as fast ours is."""
    return [f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
