"""Meet Accelerate's `prepare`, whose wrappers only the call stack reveals."""

import inspect

import torch
import torch.distributed as dist
from torch import Tensor

from keyrow.data.delivery import Batch
from keyrow.errors import UsageError

_DEALERS = ("DataLoaderDispatcher.", "DataLoaderShard.", "IterableDatasetShard.")


def is_prepared() -> bool:
    """Whether one of Accelerate's wrappers is the caller."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if is_accelerate and frame.f_code.co_qualname.startswith(_DEALERS):
            return True
    return False


def refuse_dealing_twice() -> None:
    """Accelerate would deal a rank's share out to all ranks."""
    is_one_of_several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_one_of_several and is_prepared():
        raise UsageError(
            "a keyrow.Loader already deals its rows to the ranks, and Accelerate's prepare() "
            "would deal this rank's share again, so that most rows never came. Leave the "
            "loader out of prepare(), and give it device=accelerator.device."
        )


def with_a_tensor_first(batch: Batch) -> Batch:
    """Accelerate takes a batch's size from its first column, and fails if that is no tensor."""
    for name, column in batch.items():
        if isinstance(column, Tensor):
            return {name: column} | batch
    return {"_rows": torch.empty(len(next(iter(batch.values()))), 0)} | batch
