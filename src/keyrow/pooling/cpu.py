"""The CPU engine, which cuts the work of all features into pieces for the threads. See `Engine`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.kernels.cpu import lookup as lookup_kernels
from keyrow.kernels.cpu import threads, transpose
from keyrow.kernels.cpu import update as update_kernels
from keyrow.kernels.cpu.bags import MAX
from keyrow.kernels.cpu.initial import initialise
from keyrow.kernels.cpu.pointers import CACHE_LINE
from keyrow.kernels.cpu.pool import over_bags
from keyrow.kernels.cpu.rows import clear_unstamped
from keyrow.kernels.cpu.transpose import MOST_PARTS
from keyrow.kernels.cpu.update import MIXED, PARTS
from keyrow.pooling.cpu_groups import Groups as Groups
from keyrow.pooling.engine import NewRows

ROWS_ON_HOST = True

_NAMES = {torch.float32: "float32", torch.float64: "float64"}
# Numbers in a piece of work: worth a thread's while, and small enough to even out the threads.
_PIECE = 1 << 16
# Entries in a piece, and the fewest that are worth waking a second thread for.
_PIECE_ENTRIES, _FEWEST_SHARED = 2048, 1024
_PIECES_A_THREAD = 16
# Narrow rows spend much of their time in the loops over tiles.
_FIXED_WIDTHS, _WORTH_COMPILING = {8, 16, 32, 64, 128}, 1 << 10
# An update unrolled over wider rows is slower than its loop.
_WIDEST_FIXED_UPDATE = 64
_MOST_PACKED_BYTES = 2 << 20

_outputs, _workspaces = Buffers(keep=16), Buffers(keep=2)


def empty(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _outputs.tensor((count, width), dtype)


def find(poolings: np.ndarray, learns: bool) -> int:
    """Find the slots of the poolings that learn, or of those that do not, for any engine."""
    entries = poolings["entries"].tolist()
    blocks = max(entries) // _PIECE_ENTRIES + 1
    work = _cut(len(poolings) * blocks, sum(entries))
    return lookup_kernels.find.launch([(*work, address_of(poolings), blocks, learns)])[0]


def pool(poolings: np.ndarray, like: Tensor) -> None:
    if MAX in poolings["mode"].tolist():
        _over_bags("max", poolings[poolings["mode"] == MAX], like)
        poolings = poolings[poolings["mode"] != MAX]
    _over_bags("sum", poolings, like)


def route_maxima(gradients: np.ndarray, like: Tensor) -> None:
    _over_bags("max_gradient", gradients, like)


def weight_gradients(gradients: np.ndarray, like: Tensor) -> None:
    _over_bags("weight_gradient", gradients, like)


def row_gradients(gradients: np.ndarray, updates: np.ndarray, like: Tensor) -> None:
    # Most rows get a gradient, so zeroing all of them first would write them twice.
    counts, row_bytes = updates["extent"], updates["width"] * like.element_size()
    stamps = np.zeros(counts.sum(), np.int32)
    updates["stamps"], updates["stamp"] = address_of(stamps) + 4 * (counts.cumsum() - counts), 1
    apply("keep", gradients, updates, like)
    grains = np.full(len(updates), _PIECE // 4)
    jobs = np.stack([counts, grains, updates["rows"], row_bytes, updates["stamps"]], axis=1)
    clear_unstamped.launch(jobs.tolist())


def apply(rule: str, gradients: np.ndarray, updates: np.ndarray, like: Tensor) -> None:
    _run(rule, gradients, updates, like, threads.available())


def norms(gradients: np.ndarray, updates: np.ndarray, like: Tensor) -> Tensor:
    # The split decides the order of the sum, so here it must not depend on the threads.
    results = torch.zeros(len(updates) * MOST_PARTS, dtype=torch.float64, device="cpu")
    return results[: _run("norm", gradients, updates, like, 0, results.data_ptr())]


def initialise_rows(requests: Sequence[NewRows], device: torch.device) -> None:
    initialise.launch(
        [
            (
                *(len(slots), max(1, _PIECE // 4 // width), rows, width),
                *(address_of(slots), address_of(id_of_slot), seed, scale),
                0 if quantiles is None else quantiles.data_ptr(),
            )
            for rows, width, slots, id_of_slot, seed, scale, quantiles in requests
        ]
    )


def _cut(pieces: int, entries: int) -> tuple[int, int]:
    """The size and the grain of a job of so many pieces, which hold so many entries in all."""
    if entries < _FEWEST_SHARED:
        return pieces, pieces
    return pieces, max(1, min(pieces * _PIECE_ENTRIES // entries, pieces // 8))


def _over_bags(step: str, poolings: np.ndarray, like: Tensor) -> None:
    kinds = set(poolings["stored"].tolist())
    for stored in kinds:
        own = poolings if len(kinds) == 1 else poolings[poolings["stored"] == stored]
        entries, bags, widths = own["entries"].tolist(), own["bags"].tolist(), own["width"].tolist()
        total, most_bags, weight = sum(entries), max(bags), max(max(widths) // 32, 1)
        # Each piece starts with nothing prefetched, so there are no more than even out the threads.
        enough = _PIECES_A_THREAD * threads.available() // len(own) + 1
        blocks = max(min(max(entries) * weight // _PIECE_ENTRIES, most_bags, enough), 1)
        kernel = over_bags(step, _NAMES[like.dtype], stored, _fixed_width(widths, total))
        work = _cut(len(own) * blocks, max(total, sum(bags)) * weight)
        kernel.launch([(*work, address_of(own), blocks)])


def _fixed_width(widths: list[int], entries: int) -> int:
    """The width of a kernel of its own, where one is worth compiling; else 0."""
    is_worth_it = entries >= _WORTH_COMPILING and widths[0] in _FIXED_WIDTHS
    return widths[0] if is_worth_it and len(set(widths)) == 1 else 0


def _run(
    rule: str, gradients: np.ndarray, updates: np.ndarray, like: Tensor, team: int, results: int = 0
) -> int:
    """Plan the updates for a team of threads, run them, and count their parts."""
    dtype, entries = _NAMES[like.dtype], gradients["entries"].tolist()
    blocks = max(entries) // (4 * _PIECE_ENTRIES) + 1
    outcome = np.empty(PARTS + len(updates) * MOST_PARTS, np.int64)
    at, updates_at, count = address_of(gradients), address_of(updates), len(gradients)
    settings = len(updates), blocks, team, like.element_size(), _MOST_PACKED_BYTES
    update_kernels.plan.launch([(count, count, at, updates_at, *settings, address_of(outcome))])
    parts, size, stride = outcome[:PARTS].tolist()

    team = min(threads.available(), parts) if sum(entries) >= _FEWEST_SHARED else 1
    memory = _workspaces.array(size + CACHE_LINE + team * stride, np.uint8)
    scratch = (address_of(memory) + size | CACHE_LINE - 1) + 1
    shared = at, blocks, updates_at, address_of(memory), 0, scratch, stride
    if parts > len(updates):
        transpose.deal(dtype).launch([(count * blocks, 1, *shared)], most_threads=team)
    width = _fixed_width(updates["width"].tolist(), sum(entries))
    width = width if width <= _WIDEST_FIXED_UPDATE else 0
    kind, *others = set(updates["stored"].tolist())
    spills = any(updates["frames"].tolist())
    kernel = update_kernels.update(rule, dtype, width, MIXED if others else kind, spills)
    kernel.launch(
        [(parts, 1, address_of(outcome) + 8 * PARTS, *shared, results)], most_threads=team
    )
    return parts
