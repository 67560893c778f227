"""Numba kernels. Start with `compiler.py`, which says how one is written and launched."""
