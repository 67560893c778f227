"""What only a new process shows: importing, and the kernel cache."""

import os
import subprocess
import sys

ONE_STEP = """
import sys, torch, keyrow as kr
for name in sys.argv[1:]:
    table = kr.Table(1, init=0)
    optimizer = getattr(kr.optim, name)(table, lr=1)
    (3 * table(torch.tensor([7]))).sum().backward()
    optimizer.step()
    print(round(table.read([7])[0].item()))
"""


def start(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def printed(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.split()


def test_importing_compiles_nothing_starts_no_thread_and_changes_no_setting():
    script = """if True:
        import logging, os, sys, threading, warnings
        import keyrow
        print("torch" in sys.modules)
        import numba, pyarrow, torch
        def state():
            torchs = torch.get_num_threads(), torch.get_rng_state().tolist()
            return torchs, dict(os.environ), threading.active_count(), logging.root.handlers[:]
        before = state()
        with numba.core.event.install_recorder("numba:compile") as recorder:
            from keyrow import *
        print(state() == before, len(recorder.buffer), "triton" in sys.modules)
    """
    assert printed(start(script)) == ["False", "True", "0", "False"]


def test_kernels_that_other_processes_and_cpus_cached_are_kept_apart(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    apart = [start(ONE_STEP, name, **cache) for name in ("SGD", "Adagrad")]
    assert list(map(printed, apart)) == [["-3"], ["-1"]]
    files = set(tmp_path.rglob("*.nbc"))
    assert printed(start(ONE_STEP, "SGD", "Adagrad", **cache)) == ["-3", "-1"]
    assert set(tmp_path.rglob("*.nbc")) == files
    assert printed(start(ONE_STEP, "SGD", NUMBA_CPU_NAME="generic", **cache)) == ["-3"]
    assert set(tmp_path.rglob("*.nbc")) > files
