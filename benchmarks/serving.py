"""Lookups in int8 mapped tables, without gradients, against FBGEMM's int8 inference tables."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.worker import versions
from benchmarks.workloads import SHAPES, Shape

ROWS, BATCH_SIZES = 500_000, [64, 512, 4096]


def quantized(shape: Shape, table: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Steps in ±127 and float16 scales, whose products both formats hold exactly."""
    generator = torch.Generator().manual_seed(table)
    steps = torch.randint(-127, 128, (shape.rows, shape.width), generator=generator).float()
    steps[:, 0] = 127
    return steps, ((torch.rand(shape.rows, 1, generator=generator) + 1) / 256).half()


def write_tables(shape: Shape, folder: Path) -> None:
    ids = workloads.id_of(torch.arange(shape.rows))
    for table in range(shape.tables):
        steps, scales = quantized(shape, table)
        kr.MappedTable.create(folder / str(table), ids, steps * scales, dtype="int8")


class Mapped:
    def __init__(self, shape: Shape, folder: Path):
        tables = {str(n): kr.MappedTable(folder / str(n)) for n in range(shape.tables)}
        for table in tables.values():
            table.read(table.ids())  # map every page, as a server soon has
        self.model = kr.Embeddings({n: kr.Feature(table) for n, table in tables.items()}).eval()
        self.shape = shape

    def prepare(self, numbers: torch.Tensor) -> None:
        self.batches = workloads.batches_of(numbers, self.shape.bag)

    def __call__(self, step: int) -> torch.Tensor:
        return self.model(self.batches[step % len(self.batches)]).concat()


class Fbgemm:
    """With int32 row numbers and no bounds check, which spares it a pass over them."""

    def __init__(self, shape: Shape):
        self.model = IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", shape.rows, shape.width, SparseType.INT8, EmbeddingLocation.HOST)] * shape.tables,
            device="cpu",
            output_dtype=SparseType.FP32,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        self.model.initialize_weights()
        for table, (weights, scale_and_bias) in enumerate(self.model.split_embedding_weights()):
            steps, scales = quantized(shape, table)
            weights.copy_(steps + 128)
            scale_and_bias.copy_(torch.cat([scales, -128 * scales], 1).view(torch.uint8))
        self.shape = shape

    def prepare(self, numbers: torch.Tensor) -> None:
        self.batches = list(numbers.flatten(1).int())
        self.offsets = torch.arange(0, len(self.batches[0]) + 1, self.shape.bag, dtype=torch.int32)

    def __call__(self, step: int) -> torch.Tensor:
        return self.model(self.batches[step % len(self.batches)], self.offsets)


@torch.no_grad()
def compare(shape: Shape, baseline: Path | None) -> dict:
    results = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_tables(shape, folder := Path(folder))
        sides = versions(stack, "benchmarks.serving:Mapped", baseline, shape, folder)
        sides["theirs"] = Fbgemm(shape)
        for batch in BATCH_SIZES:
            # More of the small batches, whose rows would otherwise all stay in the caches.
            count, steps = (66, 10) if batch > 512 else (512, 25)
            numbers = workloads.draw(shape._replace(batch=batch), "Zipf", count)
            for side in sides.values():
                side.prepare(numbers)
            for side in sides.values():
                torch.testing.assert_close(side(1), sides["theirs"](1), rtol=0, atol=1e-4)
            results[shape.name, f"{batch:,}"] = harness.alternate(sides, blocks=18, steps=steps)
    return results


def main() -> None:
    options = workloads.parser(__doc__).parse_args()
    print(harness.describe_machine("fbgemm-gpu-cpu"))
    results = {}
    for shape in workloads.chosen([s._replace(rows=ROWS) for s in SHAPES[:2]], options):
        results |= compare(shape, options.baseline)
    workloads.report("int8 mapped tables against FBGEMM's, Zipf", results, case="Batch")


if __name__ == "__main__":
    main()
