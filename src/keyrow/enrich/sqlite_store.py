"""A store in one SQLite file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Any

from keyrow import forking
from keyrow.enrich.keys import DEFAULT_TEMPLATE, KeyTemplate, key_bytes
from keyrow.enrich.store import DEFAULT_TIMEOUT_S, check_pairs
from keyrow.errors import (
    FormatError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    StoreError,
    StoreTimeoutError,
)

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"KROW")
_SCHEMA = """CREATE TABLE payloads (
    key TEXT NOT NULL,
    field TEXT NOT NULL DEFAULT '',
    value BLOB NOT NULL,
    PRIMARY KEY (key, field)
)"""
_KEYS_A_QUERY = 500


class SqliteStore:
    """A store in one file, which needs no server. Any number of processes may share it.

    Args:
        path: The file. It is created if it is not there.
        key: The template of a row's key, with `{id}` or `{key}`, and perhaps `{group}`.
    """

    def __init__(self, path: str | os.PathLike[str], *, key: str = DEFAULT_TEMPLATE) -> None:
        self.key = KeyTemplate(key).text
        if not isinstance(path, str | os.PathLike):
            raise InvalidTypeError(f"path must be the name of a file, not {path!r}")
        if path in ("", ":memory:"):
            raise InvalidValueError(f"path must be the name of a file, not {path!r}")
        self._path = Path(path).expanduser().absolute()
        if not self._path.parent.is_dir():
            raise MissingFileError(f"the folder of {self._path} does not exist; create it first")
        # SQLite's file locks do not survive a fork, so no connection outlives this lock.
        self._lock = threading.Lock()
        forking.watch(self)
        self._create_or_check()

    def fetch(
        self, keys: list[str], field: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> list[bytes | None]:
        """The value of each key, or of its `field`; `None` where there is none."""
        values: list[bytes | None] = [None] * len(keys)
        with self._connection(timeout_s) as database:
            for start in range(0, len(keys), _KEYS_A_QUERY):
                wanted = [key_bytes(key) for key in keys[start : start + _KEYS_A_QUERY]]
                query = database.execute(_select(len(wanted)), [*wanted, field or ""])
                words = (query.fetchone()[0] or "").split(",")
                for position, digits in zip(words[0:-1:2], words[1::2], strict=True):
                    values[start + int(position)] = bytes.fromhex(digits)
        return values

    def put(
        self,
        keys: list[str],
        values: Sequence[bytes],
        field: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        """Set the value of each key, or of its `field`, in one transaction."""
        check_pairs(keys, values)
        self._write(
            "INSERT OR REPLACE INTO payloads VALUES (CAST(? AS TEXT), ?, ?)",
            zip(map(key_bytes, keys), repeat(field or ""), values),
            timeout_s,
        )

    def delete(
        self, keys: list[str], field: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        """Remove the value of each key, or of its `field`, in one transaction."""
        self._write(
            "DELETE FROM payloads WHERE key = CAST(? AS TEXT) AND field = ?",
            zip(map(key_bytes, keys), repeat(field or "")),
            timeout_s,
        )

    def __repr__(self) -> str:
        return f"SqliteStore({str(self._path)!r}, key={self.key!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"key": self.key, "_path": self._path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
        forking.watch(self)

    def _after_fork(self) -> None:
        """Nothing is open between calls."""

    def _write(self, statement: str, rows: Iterator[tuple[Any, ...]], timeout_s: float) -> None:
        with self._connection(timeout_s) as database, database:
            database.execute("BEGIN IMMEDIATE")
            database.executemany(statement, rows)

    def _create_or_check(self) -> None:
        with self._connection(DEFAULT_TIMEOUT_S, create=True) as database, database:
            if _is_blank(database):
                database.execute("BEGIN IMMEDIATE")
                if _is_blank(database):  # another process may have been first
                    database.execute(_SCHEMA)
                    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._check_format(database)

    def _check_format(self, database: sqlite3.Connection) -> None:
        query = "SELECT * FROM pragma_application_id, pragma_user_version"
        application, version = database.execute(query).fetchone()
        if application != _APPLICATION_ID:
            raise FormatError(
                f"{self._path} is another program's database; give SqliteStore a file of its own"
            )
        if version > FORMAT_VERSION:
            raise FormatError(
                f"{self._path} has format version {version}, but this keyrow reads only up to "
                f"{FORMAT_VERSION}; upgrade keyrow"
            )

    @contextmanager
    def _connection(self, timeout_s: float, create: bool = False) -> Iterator[sqlite3.Connection]:
        deadline = time.monotonic() + timeout_s
        if not self._lock.acquire(timeout=max(timeout_s, 0)):
            raise StoreTimeoutError(f"{self._path} stayed busy for {timeout_s:g} s")
        try:
            uri = f"{self._path.as_uri()}?mode={'rwc' if create else 'rw'}"
            patience = max(deadline - time.monotonic(), 0)
            with closing(
                sqlite3.connect(uri, patience, isolation_level=None, uri=True)
            ) as database:
                if not create:
                    self._check_format(database)
                yield database
        except sqlite3.Error as error:
            raise self._explain(error, timeout_s) from error
        finally:
            self._lock.release()

    def _explain(self, error: sqlite3.Error, timeout_s: float) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return StoreTimeoutError(
                f"{self._path} stayed locked by another connection for {timeout_s:g} s"
            )
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return FormatError(f"{self._path} is damaged, or is not a SQLite file: {error}")
        return StoreError(f"{self._path}: {error}")


def _is_blank(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,)


@lru_cache(maxsize=8)
def _select(count: int) -> str:
    """A query for `count` keys whose whole answer is one text: `position,hex,position,hex...`.

    Python gives up the GIL for each row of a result, and beside a busy training loop it can take
    milliseconds to win it back.
    """
    wanted = ",".join(f"({position},?)" for position in range(count))
    return (
        f"WITH wanted(position, key) AS (VALUES {wanted}) "
        "SELECT group_concat(position || ',' || hex(value)) FROM wanted CROSS JOIN payloads "
        "ON payloads.key = CAST(wanted.key AS TEXT) AND field = ?"
    )
