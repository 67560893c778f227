"""The dense tensors that FSDP2 spreads over ranks, which are `DTensor`s.

Their modules are slow to import, and a program that has such a tensor has imported them already.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keyrow.errors import UsageError
from keyrow.sharding.rank_group import peer_errors

_TENSOR, _FSDP = "torch.distributed.tensor", "torch.distributed.fsdp"


def kind() -> Any:
    """What `isinstance` takes to find DTensors."""
    return getattr(sys.modules.get(_TENSOR), "DTensor", ())


def reshard(modules: Sequence[nn.Module]) -> None:
    """Give FSDP2's modules their sharded parameters back, without a collective.

    A forward without a backward leaves them with whole copies, which have no gradients and which no
    optimizer knows. FSDP1 is refused, since its shards pass for whole tensors.
    """
    fsdp: Any = sys.modules.get(_FSDP)
    # Any optimizer imports that package, so a class that leaves it must not matter to other users.
    kinds: Any = getattr(fsdp, "FSDPModule", ()), getattr(fsdp, "FullyShardedDataParallel", ())
    for module in [module for module in modules if isinstance(module, kinds)]:
        if isinstance(module, kinds[0]):
            module.reshard()
        elif module.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD:
            raise UsageError(
                "keyrow cannot save, load or clip the flat shards of FullyShardedDataParallel "
                "(FSDP1); use torch.distributed.fsdp.fully_shard (FSDP2) instead"
            )


def placed_like(whole: Tensor, model: Any, placements: Any = None) -> Tensor:
    """This rank's part of a tensor that every rank has, on the mesh of the DTensor `model`."""
    distribute = sys.modules[_TENSOR].distribute_tensor
    placements = _summed(placements or model.placements)
    return distribute(whole.detach(), model.device_mesh, placements, src_data_rank=None)


def replicated_beside(whole: Tensor, model: Any) -> Tensor:
    """All of a tensor that every rank has, on the mesh of the DTensor `model`."""
    return placed_like(whole, model, [sys.modules[_TENSOR].Replicate()] * model.device_mesh.ndim)


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. This is collective over its mesh."""
    # An offloaded shard lies on the host, where the mesh's back end may not reach.
    with peer_errors():
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def local_gradient(parameter: Any) -> Tensor:
    """This rank's part of a gradient, to be changed in place. Sums that are due are made first."""
    if (placements := _summed(parameter.grad.placements)) != parameter.grad.placements:
        with peer_errors():
            parameter.grad = parameter.grad.redistribute(placements=placements)
    return parameter.grad.to_local()


def spread_of(tensor: Any) -> tuple[tuple[Any, ...], str]:
    """The process groups along which ranks hold different parts, and the device that they need."""
    mesh, placements = tensor.device_mesh, _summed(tensor.placements)
    groups = (mesh.get_group(n) for n, p in enumerate(placements) if not p.is_replicate())
    return tuple(groups), mesh.device_type


def gather_terms(terms: Tensor, groups: Sequence[Any], device_type: str) -> Tensor:
    """The terms of all ranks along these groups, in the same order on each."""
    terms = terms.to(device_type)
    for group in groups:
        parts = [torch.empty_like(terms) for _ in range(group.size())]
        with peer_errors():
            dist.all_gather(parts, terms, group)
        terms = torch.cat(parts)
    return terms.cpu()


def _summed(placements: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sys.modules[_TENSOR].Replicate() if p.is_partial() else p for p in placements)
