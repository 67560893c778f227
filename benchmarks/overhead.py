"""What a step costs beyond its rows: in another thread, on many threads, and in Python calls."""

import cProfile
import os
import pstats
import statistics
import threading
import time
from contextlib import ExitStack

import torch

from benchmarks import harness, workloads
from benchmarks.worker import Worker
from benchmarks.workloads import SHAPES, Shape

THREADS, FEATURES = [2, 8, 64], [20, 120]


class Watched(workloads.Keyrow):
    """A step that counts what it uses."""

    def __init__(self, shape: Shape, threads: int | None = None):
        if threads:
            torch.set_num_threads(threads)
        super().__init__(shape)

    def thread_changes(self) -> tuple[float, float]:
        """The threads that the median step starts and ends.

        A listing misses those that do both. Linux numbers threads in sequence, so the gap between
        two new ones counts all in between; the median leaves out those of other processes.
        """
        started, ended = [], []
        for step in range(21):
            before, first = len(os.listdir("/proc/self/task")), _new_thread_number()
            self(step)
            started.append(_new_thread_number() - first - 1)
            time.sleep(harness.REST_S)  # a thread takes a moment to end
            ended.append(started[-1] + before - len(os.listdir("/proc/self/task")))
        return statistics.median(started), statistics.median(ended)

    def calls(self) -> int:
        harness.time_block(self, 0, 5, 0)
        profile = cProfile.Profile()
        profile.runcall(self, 5)
        return pstats.Stats(profile).total_calls


def _new_thread_number() -> int:
    (thread := threading.Thread()).start()
    thread.join()
    return thread.native_id


def start(stack: ExitStack, shape: Shape, variants: dict[object, dict]) -> dict[object, Worker]:
    workers = {}
    for name, options in variants.items():
        settings = {key: value for key, value in options.items() if key != "threads"}
        worker = Worker("benchmarks.overhead:Watched", shape, options.get("threads"), **settings)
        workers[name] = stack.enter_context(worker)
    return workers


def prepare(workers: dict[object, Worker], shape: Shape) -> dict[object, Worker]:
    """Give all the same batches, and check that they agree."""
    numbers = workloads.draw(shape, "Zipf", 66)
    for worker in workers.values():
        worker.prepare(numbers)
    workloads.check_same(*workers.values())
    return workers


def other_thread(versions: dict, options) -> None:
    """In two processes, since OpenMP spins less in one that has two teams."""
    rows = []
    variants = {
        (version, in_thread): {"checkout": checkout, "in_thread": in_thread}
        for version, checkout in versions.items()
        for in_thread in (False, True)
    }
    for shape in workloads.chosen(SHAPES[:2], options):
        with ExitStack() as stack:
            times = harness.alternate(prepare(start(stack, shape, variants), shape), blocks=12)
        rows += [[shape.name, v, *harness.cells(times[v, False], times[v, True])] for v in versions]
    print("\nA step in the main thread and in another, Zipf\n")
    harness.print_table(["Shape", "Version", "Main ms", "Other ms", "Times as long"], rows)


def many_threads(versions: dict, options) -> None:
    """Passive threads sleep when idle, so CPU time is work, however few the cores."""
    rows, passive = [], {"OMP_WAIT_POLICY": "passive"}
    variants = {
        (version, count): {"checkout": checkout, "threads": count, "env": passive}
        for version, checkout in versions.items()
        for count in THREADS
    }
    shape = SHAPES[0]._replace(rows=options.rows or SHAPES[0].rows)
    with ExitStack() as stack:
        workers = start(stack, shape, variants)
        for batch in shape.batch, 256:  # a small step has launches that need few of the threads
            prepare(workers, shape._replace(batch=batch))
            times = harness.alternate(workers, blocks=8, clock=time.process_time)
            for (version, count), worker in workers.items():
                figures = harness.cells(times[version, THREADS[0]], times[version, count])[1:]
                rows.append([f"{batch:,}", version, count, *figures, *worker.thread_changes()])
    print("\nA history step on many threads, Zipf, with OMP_WAIT_POLICY=passive\n")
    harness.print_table(["Batch", "Version", "Threads", "CPU ms", "Of 2", "Started", "Ended"], rows)


def python_calls(versions: dict, _) -> None:
    rows, variants = [], {version: {"checkout": checkout} for version, checkout in versions.items()}
    for name, bag in ("single ids", 1), ("Ragged", 3):
        counts = {version: [] for version in versions}
        for shape in (Shape(name, tables, 16, bag, 256, 1000) for tables in FEATURES):
            with ExitStack() as stack:
                for version, worker in prepare(start(stack, shape, variants), shape).items():
                    counts[version].append(worker.calls())
        for version, (few, many) in counts.items():
            each = (many - few) / (FEATURES[1] - FEATURES[0])
            rows.append([name, version, f"{few:,}", f"{many:,}", f"{each:.1f}"])
    print("\nCalls in a step, by cProfile, with a table for each feature\n")
    sizes = [f"{count} features" for count in FEATURES]
    harness.print_table(["Column", "Version", *sizes, "Each further feature"], rows)


SECTIONS = {"thread": other_thread, "threads": many_threads, "calls": python_calls}


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    print(harness.describe_machine())
    versions = {"keyrow": None} | ({"0.1": options.baseline} if options.baseline else {})
    for name in options.only:
        SECTIONS[name](versions, options)


if __name__ == "__main__":
    main()
