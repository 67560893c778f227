"""Add a version to an export: its files first, and then the manifest that makes it one."""

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from keyrow import signals
from keyrow.arguments import flag, whole_number
from keyrow.checkpoint import dense, gathering
from keyrow.checkpoint.job import TrainingJob
from keyrow.disk import durable, verified
from keyrow.disk.manifests import NewerFormatError
from keyrow.errors import InvalidValueError, KeyrowError, StorageError, UsageError
from keyrow.exports import versions
from keyrow.exports.manifest import Manifest, TableEntry, path_of
from keyrow.exports.served_table import ServedTable
from keyrow.exports.writing import Names, Selection, VersionWriter
from keyrow.names import the_table
from keyrow.sources.mapped_rows import float_dtype
from keyrow.storage.index import MAX_ROWS
from keyrow.storage.precision import name_of
from keyrow.tables import claims


def export(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    dtype: str | torch.dtype | None = None,
    incremental: bool = False,
    keep: int = 2,
) -> int:
    """Write a model for `Served`, as the next version in a folder.

    A version holds the dense state and the rows of every `Table`, without optimizer state. Training
    goes on exactly as it would have. Whatever fails, the earlier versions stay whole. Call it
    between two steps; threads that would change the tables wait. With several ranks, all call it,
    and only rank 0 needs to see the folder.

    Args:
        path: The export's folder. It is created if it is not there.
        model: The module to export, with all tables in it.
        dtype: How rows are stored: "float32", "float16", "bfloat16", or "int8" with a scale for
            each row. By default, each table's `stored_dtype`.
        incremental: Whether to write only the rows that changed or left since the folder's last
            full version. If that is damaged, has another `dtype`, or is no past state of these
            tables, all rows are written.
        keep: How many of the newest versions stay in the folder.

    Returns:
        The number of the new version. The first is 1.

    Example:
        >>> import tempfile, keyrow as kr
        >>> table = kr.Table(4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kr.export(folder, table), kr.export(folder, table, incremental=True)
        (1, 2)
    """
    stored = None if dtype is None else float_dtype(dtype)
    job, keep = TrainingJob(model, (), None), whole_number(keep, "keep")
    work = _Export(job, durable.local_path(path), stored, flag(incremental, "incremental"), keep)
    with signals.deferred(), ExitStack() as cleanup:
        return work.run(cleanup)


class _Start(NamedTuple):
    """What rank 0 found in the folder. A delta may build on `last` only if it `is_base_fit`."""

    number: int
    names: Names
    last: Manifest | None
    is_base_fit: bool
    damage: str | None


class _Export:
    def __init__(
        self,
        job: TrainingJob,
        folder: Path,
        dtype: torch.dtype | None,
        incremental: bool,
        keep: int,
    ) -> None:
        self._job, self._folder, self._keep = job, folder, keep
        self._incremental, self._peers = incremental, job.peers
        self._dtypes = {name: dtype or table.stored_dtype for name, table in job.tables.items()}
        self._layout = {
            name: (t.dim, name_of(self._dtypes[name])) for name, t in job.tables.items()
        }
        self._own = job.own_tables()

    def run(self, cleanup: ExitStack) -> int:
        job, peers = self._job, self._peers
        job.meet("export")
        if any(layout != [*self._layout.items()] for layout in peers.agree(self._check)):
            raise InvalidValueError("all ranks must export the same tables, with the same dtype")
        start = peers.agree(partial(self._begin, cleanup), only=0)[0]
        if start.damage:
            warnings.warn(
                f"all rows are exported, since no delta can follow: {start.damage}", stacklevel=3
            )
        with ExitStack() as on_failure:
            with claims.changing(self._own.values()) as claim:
                base, selections = self._select(start, on_failure)
                claim.freeze()
                manifest = self._write(start, base, selections)
            peers.agree(partial(self._commit, manifest, start), only=0)
            on_failure.pop_all()
        if start.last and not base:
            self._forget({name: table.base.path for name, table in start.last.tables.items()})
        return start.number

    def _check(self) -> list[Any]:
        self._job.refuse_static_shards()
        dense.refuse_unloadable(self._job)
        if any(isinstance(part, ServedTable) for part in self._job.model.modules()):
            raise UsageError(
                "this is a served model, whose rows an export would lack; "
                "copy its folder, or export the model that is trained"
            )
        return list(self._layout.items())

    def _begin(self, cleanup: ExitStack) -> _Start:
        """Take the folder's lock, and see what the new version can build on."""
        folder, last, damage = self._folder, None, None
        with durable.storage_errors("write", folder):
            durable.make_folder(folder)
            cleanup.enter_context(durable.locked(folder, shared=False))
            numbers = versions.numbers_in(folder)
            try:
                last = Manifest.read(folder, numbers[-1]) if numbers else None
            except NewerFormatError:
                raise
            except StorageError as error:
                damage = str(error)
            versions.prune(folder, len(numbers))
        number = max(numbers, default=0) + 1
        cleanup.callback(self._remove_unless_committed, number, names := Names.of(number))
        if not self._incremental:
            return _Start(number, names, last, False, None)
        if last is None or {n: (t.dim, t.dtype) for n, t in last.tables.items()} != self._layout:
            return _Start(number, names, last, False, damage)
        files = {folder / t.base.path: partial(t.base.open, folder) for t in last.tables.values()}
        damage = verified.damage_in(folder, files)
        return _Start(number, names, last, damage is None, damage)

    def _select(
        self, start: _Start, on_failure: ExitStack
    ) -> tuple[Manifest | None, dict[str, Selection]]:
        """The version whose base a delta follows, if one can, and what to write of each table.

        A table's record of changes knows a base by the path of its file.
        """
        own: dict[str, Any] = {}
        paths = {name: start.names.base(place) for place, name in enumerate(self._layout)}

        def find_changes(last: Manifest) -> bool:
            for name, table in self._own.items():
                changes, entry = table.storage.changes, last.tables[name]
                own[name] = changes and changes.since(entry.base.path, table.storage.index)
                room = (MAX_ROWS - entry.base_rows) // table.distribution.holders
                if not own[name] or sum(map(len, own[name])) > room:
                    return False
            return True

        def start_base() -> None:
            on_failure.callback(self._forget, paths)
            for name, table in self._own.items():
                table.storage.track_changes().mark(paths[name])
                own[name] = table.storage.index.used_slots(), np.empty(0, np.int64)

        base = start.last if start.is_base_fit else None
        if not (base and all(self._peers.agree(partial(find_changes, base)))):
            base = None
            self._peers.agree(start_base)
        nothing = np.empty(0, np.int32), np.empty(0, np.int64)
        return base, {
            n: Selection(t, self._dtypes[n], *own.get(n, nothing))
            for n, t in self._job.tables.items()
        }

    def _write(
        self, start: _Start, base: Manifest | None, selections: Mapping[str, Selection]
    ) -> Manifest:
        job, counts = self._job, self._row_counts()
        writer = VersionWriter(self._folder, start.names, self._peers)
        dense_file = writer.dense(gathering.shared_tensors(job, lambda: {"contents": job.names()}))
        if base:
            bases = {name: (entry.base_rows, entry.base) for name, entry in base.tables.items()}
        else:
            bases = {name: (counts[name], f) for name, f in writer.bases(selections).items()}
        tables = {n: TableEntry(*self._layout[n], counts[n], *bases[n]) for n in self._layout}
        if base:
            return Manifest(start.number, base.base, dense_file, writer.delta(selections), tables)
        return Manifest(start.number, start.number, dense_file, None, tables)

    def _row_counts(self) -> dict[str, int]:
        by_rank = self._peers.gather({name: len(t.storage) for name, t in self._own.items()})
        counts = {name: sum(own.get(name, 0) for own in by_rank) for name in self._layout}
        for name, count in counts.items():
            if count > MAX_ROWS:
                raise InvalidValueError(
                    f"{the_table(name)} has {count:,} rows, and a mapped table holds at most "
                    f"{MAX_ROWS:,}; use keyrow.publish for it"
                )
        return counts

    def _commit(self, manifest: Manifest, start: _Start) -> None:
        folder = self._folder
        if manifest.delta is None:
            verified.trust(folder, [folder / table.base.path for table in manifest.tables.values()])
        manifest.write(folder, is_first=start.last is None)
        try:
            versions.prune(folder, self._keep)
        except OSError as error:
            message = f"version {manifest.number} is whole, but older ones stay: {error}"
            warnings.warn(message, stacklevel=5)

    def _remove_unless_committed(self, number: int, names: Names) -> None:
        with suppress(KeyrowError, OSError):
            if not path_of(self._folder, number).exists():
                for name in names:
                    versions.remove(self._folder / name)

    def _forget(self, paths: Mapping[str, str]) -> None:
        """Let the tables stop logging removed ids for bases that no delta will follow."""
        with claims.changing(self._own.values()):
            for name, table in self._own.items():
                if table.storage.changes and name in paths:
                    table.storage.changes.forget(paths[name])
