"""Let FSDP2 train a transform whose unit gives `Vectors`.

FSDP2 learns of a backward from hooks on the tensors in a unit's output, which are the features. The
gradient of `concat()` passes them by, so the transform's would never reach its optimizer.
"""

import weakref

from torch import Tensor, nn

from keyrow import torch_private

_units: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module] | None]" = (
    weakref.WeakKeyDictionary()
)


def show_to_fsdp(result: Tensor, transform: nn.Module) -> None:
    """Tell the unit that holds the transform's parameters when the result's gradient comes."""
    if not torch_private.is_managed_by_fsdp(transform) or not result.requires_grad:
        return
    if transform not in _units:
        around = (unit for unit in torch_private.fsdp_units() if transform in unit.modules())
        _units[transform] = next(map(weakref.ref, around), None)
    if (reference := _units[transform]) and (unit := reference()) not in (None, transform):
        torch_private.start_fsdp_backward_at(result, unit)
