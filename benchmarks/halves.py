"""A training step on half rows, against FBGEMM's with FP16 weights and keyrow's own in float32."""

import statistics

from fbgemm_gpu.split_embedding_configs import SparseType

from benchmarks import harness, workloads
from benchmarks.step import BATCHES, Fbgemm
from benchmarks.workloads import DISTRIBUTIONS, SHAPES, Keyrow


def main() -> None:
    options = workloads.parser(__doc__).parse_args()
    print(harness.describe_machine("fbgemm-gpu-cpu"), "\n")
    lines, ratios = [], []
    for shape in workloads.chosen(SHAPES, options):
        sides = {
            name: Keyrow(shape, stored_dtype=name) for name in ("float16", "bfloat16", "float32")
        }
        sides["theirs"] = Fbgemm(shape, weights_precision=SparseType.FP16)
        for number, distribution in enumerate(DISTRIBUTIONS):
            numbers = workloads.draw(shape, distribution, BATCHES)
            for side in sides.values():
                side.prepare(numbers)
            if not number:  # later, the sides have drifted apart by their rounding
                workloads.check_same(*sides.values(), tolerance=0.01 * shape.bag**0.5)
            half, brain, full, theirs = harness.alternate(sides, blocks=12).values()
            ratios.append([theirs / half, full / half, full / brain])
            times = (f"{seconds * 1e3:.2f}" for seconds in (half, theirs))
            lines.append([shape.name, distribution, *times, *(f"{r:.2f}" for r in ratios[-1])])
        del sides, side
    means = (f"{statistics.geometric_mean(own):.2f}" for own in zip(*ratios, strict=True))
    header = "Shape|Ids|float16 ms|FBGEMM ms|Ratio|Ratio to float32|The same for bfloat16"
    harness.print_table(header.split("|"), [*lines, ["geometric mean", "", "", "", *means]])


if __name__ == "__main__":
    main()
