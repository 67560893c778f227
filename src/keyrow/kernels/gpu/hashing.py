"""The integer hash of the CPU's `hashing.py`."""

import triton
import triton.language as tl


@triton.jit
def splitmix64(value: tl.tensor) -> tl.tensor:
    mixed = value.to(tl.uint64) + tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    mixed = (mixed ^ (mixed >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    mixed = (mixed ^ (mixed >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return mixed ^ (mixed >> 31)
