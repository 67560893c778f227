"""Compile, for one GPU architecture, every launch that a broad workload makes. No GPU is needed.

Run without TRITON_INTERPRET: `python -m tests.gpu.compile_for 90`. Nothing is executed, so the
results are garbage. Prints the name of each kernel that gave machine code.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import keyrow as kr
from keyrow import pooling
from keyrow.pooling import gpu


def compile_only(kernel, grid, *arguments, **constants):
    if kernel.warmup(*arguments, grid=grid, **constants).asm["cubin"]:
        print(kernel.__name__)


def workload(width, everything, **options):
    optimizers = ["RowwiseAdagrad", *["SGD", "Adagrad", "Adam"] * everything]
    for name, length in zip(optimizers, [9, 1, 1, 1], strict=False):
        table, weights = kr.Table(width, **options), torch.ones(length, requires_grad=True)
        emb = kr.Embeddings({p: kr.Feature(table, pool=p, column="x") for p in ("sqrtn", "max")})
        optimizer = getattr(kr.optim, name)(emb)
        bags = kr.Ragged.from_lengths(torch.arange(length), [length], weights)
        emb({"x": bags}).concat().sum().backward()
        kr.optim.clip_grad_norm_(emb, 1)
        optimizer.step()
    rows = torch.ones(3, width, dtype=torch.float32 if everything else torch.float64)
    rows, index = rows.requires_grad_(), torch.tensor([0, 1, 0])
    for op in kr.ops.scatter_sum, kr.ops.scatter_max, kr.ops.scatter_softmax:
        op(rows, index, 2).sum().backward()
    kr.ops.segment_sum_sparse(rows, rows[:, 0], index, index, 2).sum().backward()


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    gpu._launch, pooling.ENGINES["cpu"] = compile_only, "gpu"
    workload(64, everything=True)
    workload(1, everything=False)
    workload(64, everything=False, stored_dtype="float16")
    workload(64, everything=False, stored_dtype="bfloat16", spill=kr.HostMemory(resident=4))
