"""Bring rank 0 the dense state, also where FSDP2 or ZeRO has spread it over the ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keyrow.checkpoint import dense, optimizer_states, trees
from keyrow.checkpoint.job import TrainingJob
from keyrow.errors import InvalidValueError, UsageError
from keyrow.sharding import dtensors
from keyrow.sharding.rank_group import RankGroup


@torch.inference_mode(False)  # in which a DTensor cannot be detached
def shared_tensors(job: TrainingJob, describe: Callable[[], dict[str, Any]]) -> dict[str, Tensor]:
    """On rank 0, the dense state and the trees that `describe` gives, flattened. It is collective.

    All that may fail on one rank alone is done first, so that none waits for it in a collective.
    """
    peers, shared, shards = job.peers, {}, {}

    def prepare() -> list[Any]:
        if peers.rank == 0 or _has_shards(job):
            shared.update(_dense_tensors(job))
        shards.update({name: t for name, t in shared.items() if isinstance(t, dtensors.kind())})
        _refuse_other_ranks(shards, peers)
        if peers.rank == 0:
            for name, tree in describe().items():
                shared.update(trees.flatten(tree, name))
            for name, shard in shards.items():
                shared[name] = torch.empty(shard.shape, dtype=shard.dtype, device="cpu")
        return [f"{name} ({t.dtype}, {tuple(t.shape)})" for name, t in shards.items()]

    def gather() -> None:
        for name, shard in shards.items():
            if shard.numel():
                whole = dtensors.gathered(shard)
                if peers.rank == 0:
                    shared[name].copy_(whole)

    for optimizer in filter(optimizer_states.is_zero_redundancy, job.optimizers):
        peers.agree(optimizer.consolidate_state_dict)  # type: ignore[attr-defined]
    _refuse_differences(peers.agree(prepare))
    if shards:
        peers.agree(gather)
    return shared if peers.rank == 0 else {}


def _has_shards(job: TrainingJob) -> bool:
    groups = [group for optimizer in job.optimizers for group in optimizer.param_groups]
    held = *job.model.parameters(), *job.model.buffers(), *(p for g in groups for p in g["params"])
    return any(isinstance(tensor, dtensors.kind()) for tensor in held)


def _dense_tensors(job: TrainingJob) -> dict[str, Tensor]:
    tensors = trees.flatten(dense.state_of(job), "dense", with_shards=True)
    for number, optimizer in enumerate(job.optimizers):
        if job.peers.rank == 0 or not optimizer_states.is_zero_redundancy(optimizer):
            optimizer_states.refuse_local_state(job, optimizer)
            tensors |= trees.flatten(optimizer.state_dict(), f"optimizer{number}", with_shards=True)
    return tensors


def _refuse_other_ranks(shards: dict[str, Any], peers: RankGroup) -> None:
    for mesh in {shard.device_mesh for shard in shards.values()}:
        own = dist.get_process_group_ranks(peers.group)
        if others := sorted(set(mesh.mesh.flatten().tolist()).difference(own)):
            raise UsageError(
                f"the dense layers' mesh has the ranks {others}, which the tables' group lacks; "
                "give keyrow.shard a group with all ranks of the mesh"
            )


def _refuse_differences(lists: list[list[str]]) -> None:
    for rank, own in enumerate(lists):
        if own != lists[0]:
            odd = min(set(own) ^ set(lists[0]), default="their order")
            raise InvalidValueError(
                f"the ranks 0 and {rank} differ in their sharded tensors: {odd}. All ranks must "
                "save the same model and optimizers."
            )
