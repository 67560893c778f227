"""Kernels over addresses and scalars. They trust their callers, who validate."""
