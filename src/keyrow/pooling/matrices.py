"""Poolings over a matrix of rows, and the gradients that are tensors, on any engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from keyrow.buffers import address_of
from keyrow.kernels.cpu.bags import SUM
from keyrow.kernels.cpu.records import POOLING, UPDATE
from keyrow.pooling.bags import Bags
from keyrow.pooling.engine import Engine


@dataclass(slots=True)
class Pooling:
    """Entry i of `bags` is `rows[slots[i]]`, or zeros for a negative slot. Slots are in range."""

    rows: Tensor
    slots: np.ndarray
    bags: Bags
    mode: int


def records_of(poolings: Sequence[Pooling]) -> np.ndarray:
    """Records that are valid while the poolings live, whose weights this brings to their rows."""
    for pooling in poolings:
        pooling.rows, pooling.bags = pooling.rows.contiguous(), pooling.bags.to(pooling.rows.device)
    records, bags = np.zeros(len(poolings), POOLING), [pooling.bags for pooling in poolings]
    records["rows"] = [pooling.rows.data_ptr() for pooling in poolings]
    records["width"] = [pooling.rows.shape[1] for pooling in poolings]
    records["slots"] = [address_of(pooling.slots) for pooling in poolings]
    records["mode"], records["scale"] = [pooling.mode for pooling in poolings], 1
    records["entries"], records["bags"] = [b.entries for b in bags], [b.count for b in bags]
    records["offsets"] = [b.offsets_address for b in bags]
    records["length"] = [b.length for b in bags]
    records["weights"] = [0 if b.weights is None else b.weights.data_ptr() for b in bags]
    return records


def point_at(records: np.ndarray, matrices: Sequence[Tensor | None]) -> None:
    """Give each record the matrix that is its `output`. A matrix has a column stride of one."""
    places = [(0, 0) if each is None else (each.data_ptr(), each.stride(0)) for each in matrices]
    records["matrix"], records["stride"] = (
        places[0] if len(places) == 1 else np.array(places)[records["output"]].T
    )


def unpool_maxima(engine: Engine, gradients: np.ndarray, which: list[int], like: Tensor) -> Tensor:
    """Turn some gradients, of maxima, into those of their entries unpooled; give their memory."""
    own = gradients[which]
    routed, own["result"] = allocate(engine, own["entries"] * own["width"], like)
    engine.route_maxima(own, routed)
    own["bags"], own["length"], own["offsets"], own["mode"] = own["entries"], 1, 0, SUM
    own["matrix"], own["stride"], own["column"] = own["result"], own["width"], 0
    gradients[which] = own
    return routed


def weight_gradients(engine: Engine, gradients: np.ndarray, like: Tensor) -> Sequence[Tensor]:
    """The gradient of each pooling's weights."""
    results, gradients["result"] = allocate(engine, gradients["entries"], like)
    engine.weight_gradients(gradients, like)
    return results.split_with_sizes(gradients["entries"].tolist())


def row_gradients(
    engine: Engine, gradients: np.ndarray, counts: Sequence[int], like: Tensor
) -> Sequence[Tensor]:
    """The dense gradient of each pooling's matrix, which has so many rows."""
    updates = np.zeros(len(gradients), UPDATE)
    updates["width"], updates["extent"] = gradients["width"], counts
    gradients["update"], sizes = np.arange(len(gradients)), updates["width"] * counts
    results, updates["rows"] = allocate(engine, sizes, like)
    engine.row_gradients(gradients, updates, results)
    parts = zip(results.split_with_sizes(sizes.tolist()), counts, updates["width"], strict=True)
    return [part.view(count, width) for part, count, width in parts]


def allocate(engine: Engine, sizes: np.ndarray, like: Tensor) -> tuple[Tensor, np.ndarray]:
    """One flat tensor for parts of these sizes, and the address of each."""
    whole = engine.empty(int(sizes.sum()), 1, like.dtype, like.device).view(-1)
    return whole, whole.data_ptr() + like.element_size() * (sizes.cumsum() - sizes)
