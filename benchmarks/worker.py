"""A side of a benchmark in a process of its own, for another version of keyrow or other threads."""

import os
import pickle
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import keyrow as kr
from benchmarks import harness


class Worker:
    """Stands for `make(*arguments)` in another process, which times its own blocks.

    `make` is a name such as "benchmarks.workloads:Keyrow". With `checkout`, the process imports
    keyrow from there. With `in_thread`, its main thread only waits.
    """

    def __init__(self, make: str, *arguments, checkout=None, in_thread=False, env=None):
        source = Path(checkout, "src").resolve() if checkout else Path(kr.__file__).parents[1]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", *["--in-thread"] * in_thread],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env={**os.environ, **(env or {}), "PYTHONPATH": str(source)},
        )
        _send(self._process.stdin, (source, make, arguments))

    def __getattr__(self, method: str):
        call = partial(self._ask, method, False)
        call.time_block = partial(self._ask, method, True)
        return call

    def __call__(self, step: int):
        return self._ask("__call__", False, step)

    def time_block(self, *arguments) -> list[float]:
        return self._ask("__call__", True, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def _ask(self, method: str, timed: bool, *arguments):
        _send(self._process.stdin, (method, timed, torch.is_grad_enabled(), arguments))
        return pickle.load(self._process.stdout)


def versions(stack: ExitStack, make: str, baseline: Path | None, *arguments) -> dict:
    """The side "ours" and perhaps "baseline". If both, neither shares a process with the peer."""
    if not baseline:
        return {"ours": pkgutil.resolve_name(make)(*arguments)}
    return {
        side: stack.enter_context(Worker(make, *arguments, checkout=checkout))
        for side, checkout in (("ours", None), ("baseline", baseline))
    }


def _send(pipe, message) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    questions, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the answers
    source, make, arguments = pickle.load(questions)
    assert Path(kr.__file__).parents[1] == source, f"there is no keyrow in {source}"
    side = pkgutil.resolve_name(make)(*arguments)
    while questions.peek(1):
        method, timed, gradients, arguments = pickle.load(questions)
        call = getattr(side, method)
        with torch.set_grad_enabled(gradients):
            result = harness.time_block(call, *arguments) if timed else call(*arguments)
        _send(answers, result.detach() if isinstance(result, torch.Tensor) else result)


if __name__ == "__main__":
    if "--in-thread" in sys.argv:
        ThreadPoolExecutor(1).submit(_serve).result()
    else:
        _serve()
