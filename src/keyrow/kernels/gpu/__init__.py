"""Triton kernels.

As on the CPU, one launch takes many jobs. A job is a row of int64 words, addresses among them, and
`tl.program_id(1)` picks it. Loops are `while` loops, which Triton's interpreter also runs.
"""
