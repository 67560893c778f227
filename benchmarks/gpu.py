"""A step on a GPU against `nn.EmbeddingBag`, with ids from the host; and pooling's bandwidth."""

import sys

import torch

import keyrow as kr
from benchmarks import harness, workloads
from benchmarks.workloads import DISTRIBUTIONS, SHAPES, EmbeddingBags, Keyrow

BATCH, BATCHES = 65_536, 6


def synced(call):
    return lambda step: (call(step), torch.cuda.synchronize())


def copy_bandwidth() -> float:
    """Bytes a second that the card reads and writes in a copy."""
    source, target = torch.empty(2, 1 << 28, device="cuda")
    seconds = harness.alternate({"copy": synced(lambda _: target.copy_(source))})["copy"]
    return 2 * source.nbytes / seconds


def pooling_bandwidth(ours: Keyrow) -> float:
    """Bytes of rows, slots and output for each second of the pooling kernel itself."""
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        torch.no_grad(),
    ):
        for step in range(BATCHES):
            synced(ours.forward)(step)
    seconds = sum(e.device_time_total for e in profile.key_averages() if e.key == "pool") / 1e6
    shape = ours.shape
    return (
        BATCHES * shape.tables * BATCH * 4 * (shape.bag * (shape.width + 1) + shape.width) / seconds
    )


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    bandwidth, results = copy_bandwidth(), []
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:,.0f} GB/s in a copy")
    print(harness.describe_machine("triton"), "\n")
    for shape in (shape._replace(batch=BATCH) for shape in SHAPES):
        ours, theirs = Keyrow(shape, kr.optim.Adagrad, "cuda"), EmbeddingBags(shape, "cuda")
        for distribution in DISTRIBUTIONS:
            numbers = workloads.draw(shape, distribution, BATCHES)
            ours.prepare(numbers), theirs.prepare(numbers)
            workloads.check_same(ours, theirs)
            times = harness.alternate({"ours": synced(ours), "theirs": synced(theirs)}, blocks=3)
            share = f"{pooling_bandwidth(ours) / bandwidth:.0%}"
            results.append([shape.name, distribution, *harness.cells(*times.values()), share])
    harness.print_table(
        ["Shape", "Ids", "keyrow ms", "PyTorch ms", "Ratio", "Pooling, of a copy"], results
    )


if __name__ == "__main__":
    main()
