"""From a new process that has imported torch to the end of its first step."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import keyrow
from benchmarks import harness

FIRST_STEP = """
import time, torch
start = time.perf_counter()
import keyrow as kr
features = {"user": kr.Feature(kr.Table(16)), "tags": kr.Feature(kr.Table(16), pool="mean")}
emb = kr.Embeddings(features)
optimizer = kr.optim.Adagrad(emb, lr=0.05)
tags = kr.Ragged.from_lengths(torch.arange(4096 * 20), torch.full((4096,), 20))
emb({"user": torch.arange(4096), "tags": tags}).concat().sum().backward()
optimizer.step()
print(time.perf_counter() - start)
"""


def seconds(package_parent: Path, home: Path) -> float:
    environment = os.environ | {"PYTHONPATH": str(package_parent), "XDG_CACHE_HOME": str(home)}
    command = [sys.executable, "-c", FIRST_STEP]
    return float(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def main() -> None:
    print(harness.describe_machine(), "\n")
    results = []
    for name in "writable", "read-only":
        with tempfile.TemporaryDirectory() as scratch:
            parent, home = Path(scratch) / "site", Path(scratch) / "cache"
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(Path(keyrow.__file__).parent, parent / "keyrow", ignore=ignored)
            if name == "read-only":  # a file in the way stops even root
                (parent / "keyrow/kernels/cpu/__pycache__").touch()
            cold, *cached = (seconds(parent, home) for _ in range(6))
            assert home.exists() == (name == "read-only")
        results.append([name, f"{cold:.1f}", f"{statistics.median(cached):.2f}"])
    harness.print_table(["Package", "First start s", "Later starts s"], results)


if __name__ == "__main__":
    main()
