"""A training step against FBGEMM's static CPU tables, and against `nn.EmbeddingBag`."""

from contextlib import ExitStack
from itertools import product

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.worker import versions
from benchmarks.workloads import DISTRIBUTIONS, MANY_FEATURES, SHAPES, Keyrow, Shape

BATCHES = 66
# Each section against FBGEMM: its title and its shapes.
SECTIONS = {
    "steps": ("Against FBGEMM", SHAPES),
    "many": ("Many features, at batch 4,096", [MANY_FEATURES]),
    "small": ("At batch 256", [*SHAPES, MANY_FEATURES]),
    "forward": ("Forward only, without gradients", SHAPES),
}


class Fbgemm:
    def __init__(self, shape: Shape, **options):
        self.model = SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, shape.width, EmbeddingLocation.HOST, ComputeDevice.CPU)] * shape.tables,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=workloads.LR,
            eps=1e-8,
            stochastic_rounding=False,
            **options,
        )
        for numbers, rows in workloads.first_rows(shape):
            for weight in self.model.split_embedding_weights():
                weight[numbers] = rows.to(weight.dtype)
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


def compare(sides: dict, shape: Shape, distribution: str, forward_only=False):
    """Each side's median seconds, and the batches."""
    numbers = workloads.draw(shape, distribution, BATCHES)
    for side in sides.values():
        side.prepare(numbers)
    calls = {name: side.forward if forward_only else side for name, side in sides.items()}
    with torch.set_grad_enabled(not forward_only):
        workloads.check_same(*calls.values())
        times = harness.alternate(calls, blocks=8)
    return times, numbers


def least_traffic(shape: Shape, numbers: torch.Tensor) -> int:
    """Bytes that must cross the memory bus: each distinct row is read twice and written once, with
    a line of the index read and a line of state read and written; then ids, output and gradient."""
    distinct = sum(len(own.unique()) for own in numbers[0])
    dense = 2 * shape.batch * shape.tables * shape.width * 4
    return distinct * 3 * (shape.width * 4 + 64) + numbers[0].numel() * 8 + dense


def against_fbgemm(sections: list[str], options) -> None:
    bandwidth = 2 * harness.copy_bandwidth()  # a copy reads and writes
    results, shares = {name: {} for name in sections}, {}
    for whole in *SHAPES, MANY_FEATURES:
        wanted = [name for name in sections if whole in SECTIONS[name][1]]
        for shape in workloads.chosen([whole] if wanted else [], options):
            with ExitStack() as stack:
                sides = versions(stack, "benchmarks.workloads:Keyrow", options.baseline, shape)
                sides["theirs"] = Fbgemm(shape)
                for distribution, name in product(DISTRIBUTIONS, wanted):
                    sized = shape._replace(batch=256) if name == "small" else shape
                    times, numbers = compare(sides, sized, distribution, name == "forward")
                    results[name][case := (shape.name, distribution)] = times
                    if name == "steps":
                        share = least_traffic(shape, numbers) / times["ours"] / bandwidth
                        shares[case] = f"{share:.0%}"
                del sides
    print(f"Memory moves {bandwidth / 1e9:.0f} GB/s in a copy.")
    for name in sections:
        workloads.report(SECTIONS[name][0], results[name], shares if name == "steps" else None)


def against_others(title: str, shapes, make_ours, make_theirs) -> None:
    results = {}
    for shape in shapes:
        sides = {"ours": make_ours(shape), "theirs": make_theirs(shape)}
        for distribution in DISTRIBUTIONS:
            results[shape.name, distribution] = compare(sides, shape, distribution)[0]
        del sides
    workloads.report(title, results)


def main() -> None:
    parser = workloads.parser(__doc__)
    names = [*SECTIONS, "torch"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--large", action="store_true", help="10,000,000 rows a table; takes 16 GB, without 0.1"
    )
    options = parser.parse_args()
    print(harness.describe_machine("fbgemm-gpu-cpu"))
    if options.large:
        # Fewer tables, so that both sides fit in memory together. At width 128, FBGEMM's update
        # differs from plain PyTorch's once a table has over 2**23 rows, so that shape stays below.
        sizes = (2, 10_000_000), (8, 10_000_000), (1, 8_000_000)
        shapes = [
            s._replace(tables=n, rows=rows) for s, (n, rows) in zip(SHAPES, sizes, strict=True)
        ]
        shapes = workloads.chosen(shapes, options)
        against_others("Against FBGEMM, with large tables", shapes, Keyrow, Fbgemm)
        return
    if sections := [name for name in SECTIONS if name in options.only]:
        against_fbgemm(sections, options)
    if "torch" in options.only:
        against_others(
            "Against nn.EmbeddingBag, both with Adagrad",
            workloads.chosen(SHAPES, options),
            lambda shape: Keyrow(shape, kr.optim.Adagrad),
            workloads.EmbeddingBags,
        )


if __name__ == "__main__":
    main()
