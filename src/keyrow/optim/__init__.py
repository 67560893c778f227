"""Optimizers for the rows of tables. Dense parameters keep their own, from `torch.optim`."""

from keyrow.optim.clipping import clip_grad_norm_, clip_grad_value_
from keyrow.optim.combined import Combined
from keyrow.optim.formulas import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "clip_grad_value_",
]
