"""A training step against FBGEMM's static CPU tables, and against `nn.EmbeddingBag`."""

import argparse
import statistics

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.workloads import DISTRIBUTIONS, SHAPES, Keyrow, Shape

BATCHES = 66


class Fbgemm:
    def __init__(self, shape: Shape):
        self.model = SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, shape.width, EmbeddingLocation.HOST, ComputeDevice.CPU)] * shape.tables,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=workloads.LR,
            eps=1e-8,
            stochastic_rounding=False,
        )
        for numbers, rows in workloads.first_rows(shape):
            for weight in self.model.split_embedding_weights():
                weight[numbers] = rows
        self.shape = shape

    def prepare(self, numbers: torch.Tensor) -> None:
        self.batches = numbers.flatten(1)
        self.offsets = torch.arange(0, self.batches.shape[1] + 1, self.shape.bag)
        self.gradient = workloads.gradient_for(self.shape)[: numbers.shape[2] // self.shape.bag]

    def forward(self, step: int) -> torch.Tensor:
        return self.model(self.batches[step % len(self.batches)], self.offsets)

    def __call__(self, step: int) -> torch.Tensor:
        out = self.forward(step)
        out.backward(self.gradient)
        return out


def compare(ours, theirs, shape: Shape, distribution: str, check=True, forward_only=False):
    """Both sides' median seconds, and the batches."""
    numbers = workloads.draw(shape, distribution, BATCHES)
    ours.prepare(numbers), theirs.prepare(numbers)
    if check:
        workloads.check_same(ours, theirs)
    sides = {"ours": ours, "theirs": theirs}
    with torch.set_grad_enabled(not forward_only):
        times = harness.alternate(
            {k: v.forward if forward_only else v for k, v in sides.items()},
            blocks=18 if isinstance(theirs, Fbgemm) else 6,
        )
    return times["ours"], times["theirs"], numbers


def least_traffic(shape: Shape, numbers: torch.Tensor) -> int:
    """Bytes that must cross the memory bus: each distinct row is read twice and written once, with
    a line of the index read and a line of state read and written; then ids, output and gradient."""
    distinct = sum(len(own.unique()) for own in numbers[0])
    dense = 2 * shape.batch * shape.tables * shape.width * 4
    return distinct * 3 * (shape.width * 4 + 64) + numbers[0].numel() * 8 + dense


def report(title: str, results: dict, extra: dict | None = None) -> None:
    print(f"\n{title}\n")
    header = ["Shape", "Ids", "keyrow ms", "Peer ms", "Ratio", *["Of bandwidth"] * bool(extra)]
    rows = [
        [*case, *harness.cells(*times), extra[case]] if extra else [*case, *harness.cells(*times)]
        for case, times in results.items()
    ]
    harness.print_table(header, rows)
    ratios = [theirs / ours for ours, theirs in results.values()]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def against_fbgemm() -> None:
    bandwidth = 2 * harness.copy_bandwidth()  # a copy reads and writes
    steps, shares, small, serving = {}, {}, {}, {}
    for shape in SHAPES:
        ours, theirs = Keyrow(shape), Fbgemm(shape)
        for distribution in DISTRIBUTIONS:
            case = shape.name, distribution
            *steps[case], numbers = compare(ours, theirs, shape, distribution)
            shares[case] = f"{least_traffic(shape, numbers) / steps[case][0] / bandwidth:.0%}"
            small[case] = compare(ours, theirs, shape._replace(batch=256), distribution)[:2]
            serving[case] = compare(ours, theirs, shape, distribution, False, True)[:2]
        del ours, theirs
    report(f"Against FBGEMM. Memory moves {bandwidth / 1e9:.0f} GB/s in a copy.", steps, shares)
    report("At batch 256", small)
    report("Forward only, without gradients", serving)


def against_others(title: str, shapes, make_ours, make_theirs) -> None:
    results = {}
    for shape in shapes:
        ours, theirs = make_ours(shape), make_theirs(shape)
        for distribution in DISTRIBUTIONS:
            results[shape.name, distribution] = compare(ours, theirs, shape, distribution)[:2]
        del ours, theirs
    report(title, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="10,000,000 rows a table; takes 16 GB")
    print(harness.describe_machine("fbgemm-gpu-cpu"))
    if parser.parse_args().large:
        # Fewer tables, so that both sides fit in memory together. At width 128, FBGEMM's update
        # differs from plain PyTorch's once a table has over 2**23 rows, so that shape stays below.
        sizes = (2, 10_000_000), (8, 10_000_000), (1, 8_000_000)
        shapes = [
            s._replace(tables=n, rows=rows) for s, (n, rows) in zip(SHAPES, sizes, strict=True)
        ]
        against_others("Against FBGEMM, with large tables", shapes, Keyrow, Fbgemm)
        return
    against_fbgemm()
    against_others(
        "Against nn.EmbeddingBag, both with Adagrad",
        SHAPES,
        lambda shape: Keyrow(shape, kr.optim.Adagrad),
        workloads.EmbeddingBags,
    )


if __name__ == "__main__":
    main()
