"""`keyrow.ops` and the losses against plain PyTorch, forward and backward."""

import math
import time

import numpy as np
import torch
from torch.nn import functional

import keyrow as kr
from benchmarks import harness
from benchmarks.memory_peak import PeakMemory

SCATTERS = [(1_000_000, 1, 50_000), (200_000, 64, 10_000)]
BATCHES = 4


def torch_sum(src, index, count):
    return src.new_zeros(count, *src.shape[1:]).index_add(0, index, src)


def torch_max(src, index, count):
    wide = index.view(-1, *[1] * (src.dim() - 1)).expand_as(src)
    return src.new_zeros(count, *src.shape[1:]).scatter_reduce(
        0, wide, src, "amax", include_self=False
    )


def torch_logsumexp(src, index, count):
    top = torch_max(src.detach(), index, count)
    return torch_sum((src - top.index_select(0, index)).exp(), index, count).log() + top


def torch_softmax(src, index, count):
    return (src - torch_logsumexp(src, index, count).index_select(0, index)).exp()


def timed(ours, theirs, leaf, tolerance=1e-3):
    """Milliseconds of `function(step)` and its backward into `leaf`, after checking both."""

    def with_backward(function):
        def run(step):
            out = function(step % BATCHES)
            return out, torch.autograd.grad(out, leaf, gradient)[0]

        return run

    gradient = torch.randn_like(ours(0))
    sides = {"ours": with_backward(ours), "theirs": with_backward(theirs)}
    torch.testing.assert_close(sides["ours"](0), sides["theirs"](0), rtol=tolerance, atol=tolerance)
    return harness.cells(*harness.alternate(sides, blocks=4, steps=5).values())


def scatters():
    for size, width, count in SCATTERS:
        src = torch.randn(size, width).squeeze(1).requires_grad_()
        index = torch.randint(count, (BATCHES, size))
        for name in "sum", "max", "logsumexp", "softmax":
            ours, theirs = getattr(kr.ops, f"scatter_{name}"), globals()[f"torch_{name}"]
            sides = (lambda n, op=op: op(src, index[n], count) for op in (ours, theirs))
            yield [f"`scatter_{name}`", f"{size:,} × {width}", *timed(*sides, src)]


def poolings():
    for rows, width, bags, length in (30_000, 64, 4096, 20), (30_000, 128, 1024, 100):
        table = torch.randn(rows, width, requires_grad=True)
        picks, offsets = (
            torch.randint(rows, (BATCHES, bags * length)),
            torch.arange(bags + 1) * length,
        )
        sides = (
            lambda n: kr.ops.ragged_embedding_segment_reduce(table, None, picks[n], offsets, "sum"),
            lambda n: functional.embedding_bag(picks[n], table, offsets[:-1], mode="sum"),
        )
        yield ["pooling", f"{bags:,} bags of {length} × {width}", *timed(*sides, table)]


def uniques():
    rng = np.random.default_rng(0)
    pool = torch.from_numpy(rng.integers(-(2**63), 2**63, 1_000_000))
    for size in 100_000, 1_000_000:
        draws = {
            "Zipf": harness.zipf(rng, len(pool), BATCHES * size),
            "uniform": rng.integers(len(pool), size=BATCHES * size),
        }
        for name, drawn in draws.items():
            ids = pool[drawn].view(BATCHES, size)
            sides = {
                "ours": lambda n: kr.ops.unique(ids[n % BATCHES]),
                "theirs": lambda n: torch.unique(
                    ids[n % BATCHES], return_inverse=True, return_counts=True
                ),
            }
            (a, a_reverse, a_counts), (b, b_reverse, b_counts) = (
                side(0) for side in sides.values()
            )
            assert a[a_reverse].equal(b[b_reverse])
            assert a_counts[a_reverse].equal(b_counts[b_reverse])
            times = harness.alternate(sides, blocks=4, steps=5)
            yield ["`unique`", f"{size:,} ids, {name}", *harness.cells(*times.values())]


def kernel_choice():
    """A sum by segment ids can stream its rows, or sort them first and sum in registers."""
    size, rng = 200_000, np.random.default_rng(0)
    segments = {
        "2 rows each": (100_000, rng.integers(100_000, size=size)),
        "2,000 rows each": (100, rng.integers(100, size=size)),
        "one has half the rows": (
            10_000,
            rng.integers(10_000, size=size) * (rng.random(size) < 0.5),
        ),
    }
    for name, (count, index) in segments.items():
        for width in 1, 64:
            src, index, every = torch.randn(size, width), torch.as_tensor(index), torch.arange(size)
            ordered, offsets = (
                index.sort().values,
                functional.pad(index.bincount(minlength=count).cumsum(0), (1, 0)),
            )
            times = harness.alternate(
                {
                    "streamed": lambda _: kr.ops.scatter_sum(src, index, count),
                    "sorted first": lambda _: kr.ops.segment_sum_sparse(
                        src, None, every, index, count
                    ),
                    "streamed, in order": lambda _: kr.ops.scatter_sum(src, ordered, count),
                    "by offsets": lambda _: kr.ops.ragged_embedding_segment_reduce(
                        src, None, every, offsets, "sum"
                    ),
                }
            )
            yield [name, width, *(f"{seconds * 1e3:.2f}" for seconds in times.values())]


def jrc():
    def run(size):
        logits = torch.randn(size, 2, requires_grad=True)
        loss = kr.losses.jrc_loss(
            logits, torch.randint(2, (size,)), torch.randint(size // 20, (size,))
        )
        loss.backward()
        assert math.isfinite(loss.item())

    run(100)
    with PeakMemory() as peak:
        run(1_000_000)
    start = time.perf_counter()
    run(1_000_000)
    print(
        f"JRC on 1,000,000 samples: {peak.added / 1e6:.0f} MB, "
        f"{(time.perf_counter() - start) * 1e3:.0f} ms\n"
    )


def main():
    print(harness.describe_machine(), "\n")
    jrc()
    harness.print_table(
        ["Op", "Input", "keyrow ms", "PyTorch ms", "Ratio"], [*scatters(), *poolings(), *uniques()]
    )
    print()
    ways = ["Streamed ms", "Sorted first ms", "In order: streamed ms", "In order: by offsets ms"]
    harness.print_table(["Segments", "Width", *ways], list(kernel_choice()))


if __name__ == "__main__":
    main()
