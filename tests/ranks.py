"""Run a function on real gloo ranks, one process each, on loopback.

    def total(x):                      # at module level: it travels by name
        x = torch.tensor(x + dist.get_rank())
        dist.all_reduce(x)
        return int(x)

    assert ranks.run(2, total, 10) == [21, 21]

The ranks are forked from a server that has imported torch, and serve call after call until one
fails. So a function must put back whatever global it changes, or be run with `fresh=True`.
"""

import atexit
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
# Optimizers and DDP import torch._dynamo when first used, which takes seconds.
_context.set_forkserver_preload(["torch._dynamo", "pytest", "keyrow.embeddings", "keyrow.optim"])
_idle = {}


class RankDied(Exception):
    """A rank's process ended without an answer."""


class RankHung(Exception):
    """A rank had not answered by the deadline."""


def run(world_size, function, *args, **options):
    """Each rank's `function(*args)`, in rank order. The first failure is raised here.

    Options:
        timeout: Seconds for the whole call. The default leaves time to compile kernels.
        group_timeout: Seconds that a collective of the default group may take.
        fresh: Use new processes, and end them afterwards.
    """
    answers = _call(world_size, function, args, stop_at_failure=True, **options)
    for answer in answers.values():
        if isinstance(answer, BaseException):
            raise answer
    return [answers[rank] for rank in range(world_size)]


def outcomes(world_size, function, *args, **options):
    """Like `run`, but a rank's exception, `RankDied` or `RankHung` takes its result's place."""
    answers = _call(world_size, function, args, stop_at_failure=False, **options)
    return [answers[rank] for rank in range(world_size)]


def _call(size, function, args, stop_at_failure, timeout=300, group_timeout=240, fresh=False):
    message = pickle.dumps((function, args))
    key = size, group_timeout
    world = (not fresh and _idle.pop(key, None)) or _World(size, group_timeout)
    answers = {}
    try:
        for rank, answer in world.ask(message, timeout):
            answers[rank] = answer
            if stop_at_failure and isinstance(answer, BaseException):
                break
    finally:
        healthy = sum(not isinstance(answer, BaseException) for answer in answers.values()) == size
        if healthy and not fresh:
            _idle[key] = world
        else:
            world.close()
    return answers


class _World:
    def __init__(self, size, group_timeout):
        self._folder = tempfile.TemporaryDirectory(prefix="keyrow-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            settings = theirs, rank, size, self._folder.name, group_timeout
            process = _context.Process(target=_serve, args=settings, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def ask(self, message, timeout):
        """Yield `(rank, answer)` as the answers come."""
        deadline = time.monotonic() + timeout
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        for pipe in waiting:
            pipe.send_bytes(message)
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    yield rank, pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._processes[rank].join(5)
                    code = self._processes[rank].exitcode
                    yield rank, RankDied(f"rank {rank} ended with exit code {code}")
        for rank in waiting.values():
            yield rank, RankHung(f"rank {rank} gave no answer in {timeout} s")

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()


def _serve(pipe, rank, size, folder, group_timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(os.path.join(folder, "store"), size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=group_timeout),
    )
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args = pickle.loads(message)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                answer = pickle.dumps(function(*args))
        except BaseException as error:
            answer = _pickled_error(error, rank)
        pipe.send_bytes(answer)


def _pickled_error(error, rank):
    story = f"on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    try:
        error.add_note(story)
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(AssertionError(story))
    return pickled


@atexit.register
def _close_idle():
    while _idle:
        _idle.popitem()[1].close()
