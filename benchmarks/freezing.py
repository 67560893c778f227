"""Freezing: its time and memory for a large table, and a frozen lookup beside keyrow's own."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import keyrow as kr
from benchmarks import harness
from benchmarks.memory_peak import PeakMemory

BIG_ROWS, DIM, PIECE = 10_000_000, 32, 100_000
ROWS, SINGLES, BAG_LENGTH, BATCHES = 250_000, 8, 20, 16


def table_of(ids: torch.Tensor) -> kr.Table:
    table = kr.Table(DIM)
    for piece in ids.split(PIECE):
        table.write(piece, torch.randn(len(piece), DIM))
    return table.eval()


def random_ids(rng: np.random.Generator, count: int) -> torch.Tensor:
    return torch.from_numpy(rng.integers(-(2**63), 2**63, count))


def freezing(pattern: str, dtype: str) -> list[object]:
    """Memory is counted beyond the stored values, so an int8 row's scale is part of it."""
    rng = np.random.default_rng(0)
    ids = random_ids(rng, BIG_ROWS) if pattern == "random" else torch.arange(BIG_ROWS)
    table = table_of(ids)
    kr.freeze(table_of(ids[:100]), dtype=dtype)  # loads the kernels
    with PeakMemory() as memory:
        start = time.perf_counter()
        frozen = kr.freeze(table, dtype=dtype)
        seconds = time.perf_counter() - start
    torch.testing.assert_close(frozen(ids[::97]), table(ids[::97]), rtol=0, atol=0.03)
    rows = BIG_ROWS * DIM * getattr(torch, dtype).itemsize
    held = sum(buffer.nbytes for buffer in frozen.buffers())
    beyond = [f"{(size - rows) / BIG_ROWS:.1f}" for size in (held, memory.added)]
    return [pattern, dtype, f"{seconds:.1f}", *beyond]


class Lookup(torch.nn.Module):
    """Single ids and one pooled history, each with a table of its own."""

    def __init__(self, ids: torch.Tensor) -> None:
        super().__init__()
        features = {f"id{n}": kr.Feature(table_of(ids)) for n in range(SINGLES)}
        features["history"] = kr.Feature(table_of(ids), pool="mean")
        self.embeddings = kr.Embeddings(features)

    def forward(self, batch):
        return self.embeddings(batch).concat()


def batches_of(rng: np.random.Generator, ids: torch.Tensor, size: int) -> list[dict]:
    lengths = rng.integers(0, 2 * BAG_LENGTH + 1, (BATCHES, size))
    counts = [count for own in lengths for count in (*[size] * SINGLES, own.sum())]
    drawn = iter(ids[harness.zipf(rng, ROWS, sum(counts))].split(counts))
    return [
        {f"id{n}": next(drawn) for n in range(SINGLES)}
        | {"history": kr.Ragged.from_lengths(next(drawn), own)}
        for own in lengths
    ]


def lookups(folder: Path) -> list[list[object]]:
    rng = np.random.default_rng(0)
    model = Lookup(ids := random_ids(rng, ROWS)).eval()
    example = kr.as_tuples(batches_of(rng, ids, 8)[0])
    shapes = kr.dynamic_shapes(example)
    program = torch.export.export(kr.freeze(model), (example,), dynamic_shapes=shapes)
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
    exported, compiled = program.module(), torch._inductor.aoti_load_package(package)
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names, results = [place.name for place in session.get_inputs()], []
    for size in 1, 256, 4096:
        raggeds = batches_of(rng, ids, size)
        tuples = kr.as_tuples(raggeds)
        flat = [[*list(batch.values())[:-1], *batch["history"]] for batch in tuples]
        feeds = [{n: t.numpy() for n, t in zip(names, own, strict=True)} for own in flat]
        sides = {
            "keyrow": lambda step: model(raggeds[step % BATCHES]),
            "tuples": lambda step: model(tuples[step % BATCHES]),
            "export": lambda step: exported(tuples[step % BATCHES]),
            "compiled": lambda step: compiled(tuples[step % BATCHES]),
            "onnx": lambda step: session.run(None, feeds[step % BATCHES])[0],
        }
        with torch.inference_mode():
            for side in sides.values():
                torch.testing.assert_close(torch.as_tensor(side(0)), sides["keyrow"](0))
            times = harness.alternate(
                {name: Rested(side) for name, side in sides.items()}, steps=30
            )
        results.append([size, *(f"{seconds * 1e6:,.0f}" for seconds in times.values())])
    return results


class Rested:
    """Has `alternate` rest before each block: ONNX Runtime's idle threads spin, as torch's do."""

    def __init__(self, call) -> None:
        self.time_block = lambda *block: harness.time_block(call, *block)

    def __call__(self, step: int) -> None:
        self.time_block(step, 1, 0)


def main() -> None:
    print(harness.describe_machine("onnxruntime"))
    print(f"\nFreezing {BIG_ROWS:,} rows of {DIM}, with bytes an id beyond the rows\n")
    cases = [("random", "float32"), ("sequential", "float32"), ("random", "int8")]
    # A process for each, so that none reuses the memory that another has freed.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = [pool.submit(freezing, *case).result() for case in cases]
    harness.print_table(["Ids", "dtype", "Seconds", "Held", "Peak"], rows)
    print(f"\nA lookup of {SINGLES} ids and a bag of about {BAG_LENGTH}, in µs\n")
    with tempfile.TemporaryDirectory() as folder:
        header = [
            "Batch",
            "keyrow",
            "keyrow, tuples",
            "torch.export",
            "AOTInductor",
            "ONNX Runtime",
        ]
        harness.print_table(header, lookups(Path(folder)))


if __name__ == "__main__":
    main()
