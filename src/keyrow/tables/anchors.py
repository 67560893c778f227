"""FSDP takes a table's anchor for a parameter like any other, and puts its own in that place."""

from torch import Tensor, nn

from keyrow import torch_private
from keyrow.errors import UsageError
from keyrow.tables.state import TableState


def before_replacing(module: nn.Module, table: TableState, anchor: Tensor) -> None:
    """Update the table's optimizers, since a checkpoint tells by the anchors what they train."""
    if torch_private.is_flattened_by_fsdp(module):
        raise UsageError(
            "FullyShardedDataParallel (FSDP1) cannot flatten a keyrow.Table; use "
            "torch.distributed.fsdp.fully_shard (FSDP2), or list the tables in ignored_states"
        )
    # Once it manages the module, it lends another anchor only for the length of a pass.
    if not torch_private.is_managed_by_fsdp(module):
        for optimizer in filter(None, [reference() for reference in table.optimizers]):
            for group in optimizer.param_groups:
                group["params"][:] = [anchor if p is table.anchor else p for p in group["params"]]
