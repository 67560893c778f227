"""From ids and bags to pooled tensors, as one node of the autograd graph.

Backward gives dense rows and weights their gradients at once. For a table it only records the
gradient of the output; the optimizer's step does the rest.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge

from keyrow.errors import UsageError
from keyrow.kernels.cpu.bags import MAX, SUM
from keyrow.pooling import engine_for
from keyrow.pooling.bags import Bags
from keyrow.pooling.distinct import distinct_all
from keyrow.pooling.jobs import Block, Pooling
from keyrow.sources.source import examples_of, without_missing
from keyrow.tables import claims
from keyrow.tables.lookup import Lookup, resolve, version_of

if TYPE_CHECKING:
    from keyrow.tables.table import Table


class Request(NamedTuple):
    """Pool a table's rows for flat host ids. Requests may share one `ids` tensor, and so a lookup.

    `distinct` asks for a pooling over a matrix that holds each row that was found once.
    """

    table: "Table"
    ids: Tensor
    bags: Bags
    mode: int
    distinct: bool = False


def plan(requests: Sequence[Request]) -> list[Pooling]:
    """Look the requests up, here or through their tables' routers, ready for `pool`."""
    if not any(request.table._shard for request in requests):
        return plan_locally(requests)
    by_router: dict[Any, list[int]] = {}
    for number, request in enumerate(requests):
        shard = request.table._shard
        by_router.setdefault(shard and shard.router, []).append(number)
    poolings: list[Pooling] = [None] * len(requests)  # type: ignore[list-item]
    for router, numbers in by_router.items():
        planner = plan_locally if router is None else router.plan
        for number, pooling in zip(numbers, planner([requests[n] for n in numbers]), strict=True):
            poolings[number] = pooling
    return poolings


def plan_locally(requests: Sequence[Request]) -> list[Pooling]:
    """Like `plan`, on the rows of this process alone."""
    # What falls back is read first, so that no table changes if a source fails.
    fallen_back = {
        number: pooling_with_fall_back(table, ids, bags, mode)
        for number, (table, ids, bags, mode, _) in enumerate(requests)
        if table._initial.fall_back and not table._is_learning()
    }
    own = [request for number, request in enumerate(requests) if number not in fallen_back]
    wanted = {(id(table), id(ids)): (table, ids) for table, ids, *_ in own}
    lookups = dict(zip(wanted, resolve(list(wanted.values())), strict=True))
    poolings = []
    for table, ids, bags, mode, distinct in own:
        lookup = lookups[id(table), id(ids)]
        poolings.append(
            _over_distinct(lookup, bags, mode) if distinct else pooling_over(lookup, bags, mode)
        )
    for number, pooling in fallen_back.items():
        poolings.insert(number, pooling)
    return poolings


def pool(outputs: Sequence[Sequence[Pooling]]) -> tuple[Tensor, ...]:
    """A float32 matrix for each output, with its poolings side by side. All are on one device."""
    inputs: list[Any] = []
    for poolings in outputs:
        for pooling in poolings:
            if pooling.bags.weights is not None:
                pooling.bags = pooling.bags.to(pooling.rows.device)
            lookup = pooling.lookup
            inputs.append(
                pooling.rows
                if lookup is None
                else lookup.learning and lookup.table._parameters["_anchor"]
            )
            inputs.append(pooling.bags.weights)
    return _Pool.apply(outputs, *inputs)


def pooling_over(lookup: Lookup, bags: Bags, mode: int) -> Pooling:
    rows = lookup.table._storage.columns["rows"]
    return Pooling(rows, rows.width, lookup.slots, lookup.address, bags, mode, lookup)


def pooling_with_fall_back(table: "Table", ids: Tensor, bags: Bags, mode: int) -> Pooling:
    """A pooling over a copy of each distinct row that the table, or else its source, has."""
    [(distinct, reverse)] = distinct_all([ids.numpy()])
    rows, slots = without_missing(*table.read(torch.from_numpy(distinct)), reverse)
    return Pooling.of_matrix(rows, slots, bags, mode)


def _over_distinct(lookup: Lookup, bags: Bags, mode: int) -> Pooling:
    positions = np.flatnonzero(lookup.slots >= 0)
    [(slots, found_reverse)] = distinct_all([lookup.slots[positions].astype(np.int64)])
    reverse = np.full(len(lookup.slots), -1, np.int32)
    reverse[positions] = found_reverse
    examples = positions[examples_of(found_reverse, len(slots))]
    [rows] = pool([[pooling_over(lookup.at(examples), Bags(len(slots)), SUM)]])
    return Pooling.of_matrix(rows, reverse, bags, mode)


def _refresh(pooling: Pooling) -> None:
    if pooling.lookup is not None:
        pooling.lookup.refresh()
        pooling.rows = pooling.lookup.table._storage.columns["rows"]


def _check_unchanged(gradient: Block, revision: object) -> None:
    """There is a `revision` where backward reads the rows again: for a maximum, and for weights."""
    pooling = gradient.pooling
    storage = pooling.lookup.table._storage
    if pooling.rows.device != storage.columns["rows"].device:
        raise UsageError("a table was moved to another device between a lookup and its backward")
    if revision is not None:
        if revision is not storage.revision:
            raise UsageError(
                "a table's rows changed between a lookup and its backward, which needs them for "
                "pool='max' and for the gradient of weights; run backward before step or write"
            )
        _refresh(pooling)


class _Pool(torch.autograd.Function):
    """Takes two inputs for each pooling: what stands for its rows in the graph, and its weights."""

    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Sequence[Pooling]], *inputs: Any) -> tuple[Tensor, ...]:
        device = outputs[0][0].rows.device
        engine = engine_for(device)
        matrices, blocks = [], []
        tables = [p.lookup.table for poolings in outputs for p in poolings if p.lookup]
        with claims.reading(tables):
            for poolings in outputs:
                width, column = sum([pooling.width for pooling in poolings]), 0
                matrix = engine.empty(poolings[0].bags.count, width, torch.float32, device)
                matrices.append(matrix)
                for pooling in poolings:
                    _refresh(pooling)
                    blocks.append(Block(pooling, matrix, column))
                    column += pooling.width
            engine.pool(blocks)
        ctx.set_materialize_grads(False)
        ctx.outputs, ctx.engine, ctx.tables = outputs, engine, tables
        ctx.revisions = {
            number: block.pooling.lookup.table._storage.revision
            for number, block in enumerate(blocks)
            if block.pooling.lookup
            and (block.pooling.mode == MAX or ctx.needs_input_grad[2 * number + 2])
        }
        return tuple(matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, engine = ctx.needs_input_grad, ctx.engine
        recorded: list[Block] = []
        dense: dict[int, Block] = {}
        weighted: dict[int, Block] = {}
        with claims.reading(ctx.tables) if ctx.revisions else nullcontext():
            for number, block in _blocks(ctx.outputs, gradients):
                rows_input, weights_input, pooling = 2 * number + 1, 2 * number + 2, block.pooling
                if pooling.lookup:
                    _check_unchanged(block, ctx.revisions.get(number))
                if pooling.mode == MAX and (needed[rows_input] or needed[weights_input]):
                    block = engine.route_maximum(block)
                if needed[weights_input]:
                    weighted[weights_input] = block
                if needed[rows_input] and pooling.lookup is None:
                    dense[rows_input] = block
                elif needed[rows_input] and takes_gradient(pooling.lookup.table):
                    recorded.append(block)
            results: dict[int, Tensor] = {}
            if weighted:
                results.update(
                    zip(weighted, engine.weight_gradients([*weighted.values()]), strict=True)
                )
        if dense:
            requests = [([block], len(block.pooling.rows)) for block in dense.values()]  # type: ignore[arg-type]
            results.update(zip(dense, engine.row_gradients(requests), strict=True))
        for block in recorded:
            block.pooling.lookup.table._require_optimizer()
        for block in recorded:
            block.pooling.lookup.table._pending.append((block, version_of(block.matrix)))
        return tuple(map(results.get, range(len(needed))))


def takes_gradient(table: "Table") -> bool:
    """Whether the running backward is for this table: `backward(inputs=...)` may be for less."""
    if torch.autograd._is_checkpoint_valid():  # a plain backward, of the whole graph
        return True
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(table._anchor).node)
    except RuntimeError:  # it is an input of `autograd.grad`, which accumulates nothing
        return False


def _blocks(
    outputs: Sequence[Sequence[Pooling]], gradients: Sequence[Tensor | None]
) -> list[tuple[int, Block]]:
    """The gradient of each pooling that has one, with the pooling's number."""
    blocks, number = [], 0
    for poolings, gradient in zip(outputs, gradients, strict=True):
        if gradient is not None and (gradient.stride(1) != 1 or _may_share_with_a_grad(gradient)):
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        column = 0
        for pooling in poolings:
            if gradient is not None:
                blocks.append((number, Block(pooling, gradient, column)))
            number += 1
            column += pooling.width
    return blocks


def _may_share_with_a_grad(gradient: Tensor) -> bool:
    """Another slice of its base may become a parameter's `.grad`, which then changes in place."""
    base = gradient._base
    return base is not None and gradient.is_contiguous() and gradient.numel() < base.numel()
