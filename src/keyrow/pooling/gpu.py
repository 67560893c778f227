"""The Triton engine, with the functions of `cpu`. Nothing here waits for the device.

Jobs whose rows take tiles of the same shape share a launch.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from keyrow.kernels.cpu.bags import MAX, SUM
from keyrow.kernels.cpu.scatter import REDUCING
from keyrow.kernels.gpu import pool as pool_kernels
from keyrow.kernels.gpu import scatter, transpose
from keyrow.kernels.gpu.initial import initialise
from keyrow.kernels.gpu.update import update as update_kernel
from keyrow.pooling.jobs import Block, NewRows, Update, address_or_zero, dense_updates
from keyrow.pooling.staging import stage

T = TypeVar("T")

ROWS_ON_HOST = False

_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}
# Numbers in a program's tile, and the most columns among them.
_TILE, _WIDEST = 1024, 256


def empty(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(count, width, dtype=dtype, device=device)


def pool(blocks: Sequence[Block]) -> None:
    for maximum, own in _by(blocks, lambda block: block.pooling.mode == MAX).items():
        _over_bags(pool_kernels.pool, [(block, 0) for block in own], MAXIMUM=maximum)


def route_maximum(gradient: Block) -> Block:
    pooling = gradient.pooling
    routed = gradient.matrix.new_zeros(pooling.bags.entries, pooling.width)
    _over_bags(pool_kernels.max_gradient, [(gradient, routed.data_ptr())])
    return Block(replace(pooling, bags=pooling.bags.unpooled(), mode=SUM), routed)


def weight_gradients(gradients: Sequence[Block]) -> list[Tensor]:
    results = [g.matrix.new_empty(g.pooling.bags.entries) for g in gradients]
    jobs = [(g, result.data_ptr()) for g, result in zip(gradients, results, strict=True)]
    _over_bags(pool_kernels.weight_gradient, jobs, whole_rows=True)
    return results


def row_gradients(requests: Sequence[tuple[Sequence[Block], int]]) -> list[Tensor]:
    results, updates = dense_updates(requests, lambda *shape: empty(*shape).zero_())
    apply("keep", updates)
    return results


def norms(updates: Sequence[Update], power: float) -> Tensor:
    groups = _by([replace(u, settings=(power,)) for u in updates], lambda u: _columns(u.width))
    return torch.cat([_run("norm", own, columns) for columns, own in groups.items()])


def apply(rule: str, updates: Sequence[Update]) -> None:
    for columns, own in _by(updates, lambda update: _columns(update.width)).items():
        _run(rule, own, columns)
    for update in updates:
        for gradient in update.gradients if update.stamps else ():
            slots = gradient.pooling.slots
            update.stamps.flat(update.extent)[slots[slots >= 0]] = update.stamp


def initialise_rows(requests: Sequence[NewRows]) -> None:
    for columns, own in _by(requests, lambda new: _columns(new.width)).items():
        jobs = [
            (
                *(new.rows.data_ptr(), new.width, len(new.slots), new.slots),
                *(new.id_of_slot.gather(new.slots).numpy(), new.seed, _bits(new.scale)),
                0 if new.quantiles is None else new.quantiles.numpy(),
            )
            for new in own
        ]
        rows, device = _TILE // columns, own[0].rows.device
        grid = _grid(
            jobs, max(len(new.slots) for new in own), rows, max(new.width for new in own), columns
        )
        _launch(initialise, grid, *stage([jobs], device), NEW_ROWS=rows, COLUMNS=columns)


class Groups:
    def __init__(self, index: Tensor, count: int) -> None:
        self._index, self._count = index, count
        self._sorted: tuple[Tensor, Tensor] | None = None

    def run(
        self,
        step: str,
        *,
        rows: Tensor | None = None,
        others: Tensor | None = None,
        first: Tensor,
        second: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        size, width = len(self._index), first.shape[1]
        operands = [
            first if operand is None else operand for operand in (rows, others, first, second, out)
        ]
        if step not in REDUCING:
            grid = _grid([0], size * width, _TILE)
            _launch(
                scatter.spread,
                grid,
                self._index,
                size * width,
                width,
                *operands,
                STEP=step,
                NUMBERS=_TILE,
            )
            return
        if self._sorted is None:
            groups, order = self._index.sort(stable=True)
            self._sorted = (
                order,
                torch.searchsorted(groups, torch.arange(self._count + 1, device=order.device)),
            )
        if out is not None:
            out.zero_()
        # Long groups get a program each; short ones share one.
        columns = _columns(width)
        depth = _TILE // columns if size > 64 * self._count else min(8, _TILE // columns)
        tile = {"GROUPS": _TILE // columns // depth, "DEPTH": depth, "COLUMNS": columns}
        grid = _grid([0], self._count if size else 0, tile["GROUPS"], width, columns)
        _launch(
            scatter.reduce, grid, *self._sorted, self._count, width, *operands, STEP=step, **tile
        )


def _by(items: Sequence[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _columns(width: int) -> int:
    return min(1 << max(width - 1, 0).bit_length(), _WIDEST)


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _grid(
    jobs: Sequence[Any], count: int, each: int, width: int = 1, columns: int = 1
) -> tuple[int, ...]:
    return -(-count // each), len(jobs), -(-width // columns)


def _launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any
) -> None:
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, **constants)


def _job(block: Block, *extra: int) -> tuple[Any, ...]:
    """The words of `kernels.gpu.bags`."""
    pooling, matrix, bags = block.pooling, block.matrix, block.pooling.bags
    return (
        *(pooling.rows.data_ptr(), pooling.width, pooling.slots, bags.count),
        *(0 if bags.offsets is None else bags.offsets, bags.length, address_or_zero(bags.weights)),
        *(pooling.mode, matrix.data_ptr() + block.column * matrix.element_size(), matrix.stride(0)),
        *(*extra, 0, 0)[:3],
    )


def _over_bags(
    kernel: Any, requests: Sequence[tuple[Block, int]], whole_rows: bool = False, **constants: Any
) -> None:
    for columns, own in _by(requests, lambda request: _columns(request[0].pooling.width)).items():
        matrix, poolings, bags = (
            own[0][0].matrix,
            [block.pooling for block, _ in own],
            _TILE // columns,
        )
        width = 1 if whole_rows else max(pooling.width for pooling in poolings)
        grid = _grid(own, max(pooling.bags.count for pooling in poolings), bags, width, columns)
        [jobs] = stage([[_job(*request) for request in own]], matrix.device)
        _launch(
            kernel, grid, jobs, DTYPE=_DTYPES[matrix.dtype], BAGS=bags, COLUMNS=columns, **constants
        )


def _run(rule: str, updates: Sequence[Update], columns: int) -> Tensor:
    """Itemise, sort, build the pyramid and update. Gives the terms of a norm."""
    like, runs = updates[0].gradients[0].matrix, _TILE // columns
    dtype, width = _DTYPES[like.dtype], max(update.width for update in updates)
    *_, count = starts = [0, *itertools.accumulate(update.entries for update in updates)]
    grid = _grid(updates, max(update.entries for update in updates), runs)
    results = like.new_zeros(len(updates), grid[0] if rule == "norm" else 0, dtype=torch.float64)
    itemise_jobs, update_jobs = [], []
    for number, update in enumerate(updates):
        first = starts[number]
        for gradient in update.gradients:
            itemise_jobs.append(_job(gradient, first, number, _bits(gradient.scale * update.sign)))
            first += gradient.pooling.bags.entries
        update_jobs.append(
            (
                *(
                    starts[number],
                    first,
                    update.width,
                    *map(address_or_zero, (update.rows, *update.state)),
                ),
                *(
                    np.array(update.settings, np.float32),
                    results.data_ptr() + 8 * number * results.shape[1],
                ),
            )
        )
    bag_jobs, jobs, widths = stage(
        [itemise_jobs, update_jobs, [[u.width for u in updates]]], like.device
    )

    keys, addresses = like.new_empty(2, count, dtype=torch.int64)
    factors, most_bags = (
        like.new_empty(count),
        max(g.pooling.bags.count for u in updates for g in u.gradients),
    )
    tile = (
        {"BAGS": 16, "STEPS": 16}
        if count > 4 * most_bags * len(itemise_jobs)
        else {"BAGS": 256, "STEPS": 1}
    )
    itemising = _grid(itemise_jobs, most_bags if count else 0, tile["BAGS"])
    _launch(transpose.itemise, itemising, bag_jobs, keys, addresses, factors, DTYPE=dtype, **tile)
    keys, order = keys.sort(stable=True)
    fan, levels = transpose.FAN.value, range(1, transpose.LEVELS.value + 1)
    pyramid = like.new_empty(sum(count // fan**level for level in levels) + 1, width)
    terms = keys, count, addresses[order], factors[order], pyramid, width
    for level in levels:
        stretches = _grid([0], count // fan**level, 1, width, columns)
        _launch(
            transpose.sum_stretches, stretches, *terms, widths, level, DTYPE=dtype, COLUMNS=columns
        )
    _launch(update_kernel, grid, jobs, *terms, RULE=rule, DTYPE=dtype, RUNS=runs, COLUMNS=columns)
    return results.view(-1)
