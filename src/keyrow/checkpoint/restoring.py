"""Build a table's new contents from its saved parts, on as many ranks as before or on others."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.checkpoint.reading import Layer, Part
from keyrow.kernels.cpu.eviction import ERA_SHIFT
from keyrow.pooling.owners import owners_of
from keyrow.sharding.team import Team
from keyrow.tables.memory import AnyColumn
from keyrow.tables.snapshot import WAITING, Restoration, fields_of
from keyrow.tables.storage import Storage
from keyrow.tables.table import Table

_NO_SLOTS = torch.empty(0, dtype=torch.int32, device="cpu")


def restore(table: Table, parts: Sequence[Part], keep_state: bool) -> tuple[Restoration, bool]:
    """The new contents, and whether they are exactly what was saved, so that increments can follow.

    Without `keep_state`, the rows come without their optimizer state.
    """
    team = table._shard.team if table._shard else Team()
    if len(parts) != team.size:
        return _dealt_anew(table, parts, team, keep_state), False
    part = parts[team.rank]
    header = _with_state(part.header, keep_state)
    restoration = Restoration(table, header)
    restoration.reserve(header["extent"])
    storage, sides = restoration.storage, part.sides

    def fill(fields: Mapping[str, AnyColumn]) -> None:
        for layer in part.layers():
            _fill(fields, layer, layer.slots)

    # Rows and optimizer state are read beside the rest, and while the index is built.
    with ThreadPoolExecutor(torch.get_num_threads(), "keyrow-load") as helpers:
        reads = [helpers.submit(fill, {name: column}) for name, column in storage.columns.items()]
        fill({k: column for k, column in fields_of(storage).items() if k not in storage.columns})
        restoration.finish(header["extent"], sides)
        for read in reads:
            read.result()
    policies = bool(storage.eviction), bool(storage.expiry)
    return restoration, header == part.header and policies == (
        bool(header["eviction"]),
        header["expiry"],
    )


def _with_state(header: dict[str, Any], keep_state: bool) -> dict[str, Any]:
    return header if keep_state else header | {"columns": {"rows": header["dim"]}}


def _fill(fields: Mapping[str, AnyColumn], layer: Layer, slots: np.ndarray) -> None:
    for name, column in fields.items():
        layer.fill(name, column, slots)


def _dealt_anew(table: Table, parts: Sequence[Part], team: Team, keep_state: bool) -> Restoration:
    """Stream the parts, and keep the ids that this rank now owns."""
    # Owners are remainders of one number, so they agree modulo the sizes' common divisor.
    common = math.gcd(len(parts), team.size)
    sources = parts[team.rank % common :: common]

    def owns(ids: Tensor) -> np.ndarray:
        return owners_of(ids.reshape(-1).numpy(), team.size) == team.rank

    header = _merged(
        [part.header for part in sources], [p.header for p in parts[team.rank :: team.size]]
    )
    header["changes"], removed = _merged_changes(sources, owns)
    header["waiting"], waiting = _merged_waiting(sources, owns)
    restoration, extent = Restoration(table, _with_state(header, keep_state)), 0
    for part in sources:
        first = extent
        for layer in part.layers():
            kept = (layer.slots >= 0) & owns(layer.whole("ids"))
            slots = np.where(kept, extent + kept.cumsum() - 1, -1).astype(np.int32)
            extent += int(kept.sum())
            restoration.reserve(extent)
            _fill(fields_of(restoration.storage), layer, slots)
        if (eviction := restoration.storage.eviction) and header["eviction"]:
            _reset_clocks(eviction.uses.flat(extent)[first:], part.header, header)
    restoration.finish(extent, {"free": _NO_SLOTS, "removed": removed, **waiting})
    return restoration


def _merged(
    headers: Sequence[dict[str, Any]], inherited: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """One storage's description for several. Each old rank's counts go to one new rank."""
    counters = {name: sum(h["counters"][name] for h in inherited) for name in Storage.COUNTERS}
    counters["steps"] = max(header["counters"]["steps"] for header in headers)
    columns = {name: width for header in headers for name, width in header["columns"].items()}
    clocks = headers[0]["eviction"] and headers[0]["eviction"] | {"hand": 0, "ticks_this_step": 0}
    return headers[0] | {"counters": counters, "columns": columns, "eviction": clocks}


def _reset_clocks(uses: np.ndarray, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Keep each row's age, since every rank had clocks of its own."""
    ticks, eras = (new["eviction"][clock] - old["eviction"][clock] for clock in ("tick", "era"))
    uses.view(np.uint32)[::2] += np.uint32(ticks % 2**32)
    uses.view(np.uint64)[:] += np.uint64(eras % 2**16 << ERA_SHIFT)


def _merged_changes(parts: Sequence[Part], owns: Any) -> tuple[dict[str, Any], Tensor]:
    """Ranks end their periods together, so a version means the same on all."""
    logs = [part.header["changes"] for part in parts]
    versions = {
        v: end
        for v, end in logs[0]["versions"].items()
        if all(v in log["versions"] for log in logs)
    }
    removals = [
        (period, ids[owns(ids)])
        for part, log in zip(parts, logs, strict=True)
        for (period, _), ids in zip(
            log["removals"],
            part.sides["removed"].split([n for _, n in log["removals"]]),
            strict=False,
        )
    ]
    removals.sort(key=lambda removal: removal[0])
    counts = [[period, len(ids)] for period, ids in removals]
    removed = torch.cat([_NO_SLOTS.long(), *(ids for _, ids in removals)])
    return {
        "period": max(log["period"] for log in logs),
        "versions": versions,
        "removals": counts,
    }, removed


def _merged_waiting(
    parts: Sequence[Part], owns: Any
) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    rooms = [part.header["waiting"] for part in parts]
    if not rooms[0]:
        return None, {}
    header, ids, uses = _merged(rooms, []), [], []
    for part, room in zip(parts, rooms, strict=True):
        kept = owns(part.sides[WAITING + "ids"])
        ids.append(part.sides[WAITING + "ids"][kept])
        uses.append(part.sides[WAITING + "uses"][kept])
        _reset_clocks(uses[-1].view(-1).numpy(), room, header)
    sides = {"free": _NO_SLOTS, "ids": torch.cat(ids), "uses": torch.cat(uses)}
    return header | {"extent": len(sides["ids"])}, {WAITING + k: v for k, v in sides.items()}
