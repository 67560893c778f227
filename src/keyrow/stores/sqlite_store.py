"""A store in one SQLite file."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from keyrow import forking
from keyrow.errors import (
    FormatError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    StoreError,
    StoreTimeoutError,
)
from keyrow.stores.keys import DEFAULT_TEMPLATE, KeyTemplate, key_bytes
from keyrow.stores.store import DEFAULT_TIMEOUT_S, check_pairs, may_hold_a_password

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"KROW")
_SCHEMA = """CREATE TABLE payloads (
    key TEXT NOT NULL,
    field TEXT NOT NULL DEFAULT '',
    value BLOB NOT NULL,
    PRIMARY KEY (key, field)
)"""
_KEYS_A_QUERY = 500
# SQLite's own wait starts anew for each lock, and is deaf to Ctrl-C, so it is kept short.
_LOCK_WAIT_S = 0.05


class SqliteStore:
    """A store in one SQLite file, for a `Cache` and for `publish`.

    It needs no server, and any number of processes may share it.

    Args:
        path: The file, in a folder that exists. It is created if it is not there.
        key: The template of a row's key, such as "item:{id}". `{id}` is the int64 id, `{key}` is
            the original value before hashing, and `{group}` is the payload's `group`.

    Example:
        >>> import tempfile, keyrow as kr
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     store = kr.SqliteStore(f"{folder}/items.db", key="item:{id}")
        ...     store.put(["item:7", "item:8"], [b"[1, 2]", b"[3, 4]"])
        ...     store.delete(["item:8"])
        ...     store.fetch(["item:7", "item:8"])
        [b'[1, 2]', None]
    """

    def __init__(self, path: str | os.PathLike[str], *, key: str = DEFAULT_TEMPLATE) -> None:
        self.key = KeyTemplate(key).text
        if not isinstance(path, str | os.PathLike):
            raise InvalidTypeError(f"path must be the name of a file, not {type(path).__name__}")
        if path in ("", ":memory:"):
            raise InvalidValueError(f"path must be the name of a file, not {path!r}")
        self._path = Path(path).expanduser().absolute()
        if not self._path.parent.is_dir():
            if may_hold_a_password(os.fspath(path)):
                raise MissingFileError("path is a URL, not a file; for a server use kr.RedisStore")
            raise MissingFileError(f"the folder of {self._path} does not exist; create it first")
        # SQLite's file locks do not survive a fork, so no connection outlives this lock.
        self._lock = threading.RLock()
        forking.watch(self, self._lock)
        self._run(self._create_or_check, DEFAULT_TIMEOUT_S, create=True)

    def fetch(
        self, keys: list[str], field: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> list[bytes | None]:
        """Read some values.

        Args:
            keys: The keys, as the template has spelled them.
            field: The field to read under each key, or None for the key's own value.
            timeout_s: The seconds that the whole call may take before it raises a `TimeoutError`.

        Returns:
            The bytes of each key, or None where there are none.
        """
        values: list[bytes | None] = [None] * len(keys)

        def read(database: _Database) -> None:
            for start in range(0, len(keys), _KEYS_A_QUERY):
                wanted = [key_bytes(key) for key in keys[start : start + _KEYS_A_QUERY]]
                query = database.execute(_select(len(wanted)), [*wanted, field or ""])
                words = (query.fetchone()[0] or "").split(",")
                for position, digits in zip(words[0:-1:2], words[1::2], strict=True):
                    values[start + int(position)] = bytes.fromhex(digits)

        self._run(read, timeout_s)
        return values

    def put(
        self,
        keys: list[str],
        values: Sequence[bytes],
        field: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        """Write some values in one transaction.

        Args:
            keys: The keys, as the template has spelled them.
            values: The bytes for each key.
            field: The field to set under each key, or None for the key's own value.
            timeout_s: The seconds that the whole call may take before it raises a `TimeoutError`.
        """
        check_pairs(keys, values)
        self._write(
            "INSERT OR REPLACE INTO payloads VALUES (CAST(? AS TEXT), ?, ?)",
            zip(map(key_bytes, keys), repeat(field or ""), values),
            timeout_s,
        )

    def delete(
        self, keys: list[str], field: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        """Remove some values in one transaction.

        Args:
            keys: The keys, as the template has spelled them.
            field: The field to remove under each key, or None for the key's own value.
            timeout_s: The seconds that the whole call may take before it raises a `TimeoutError`.
        """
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
        vars(self).update(state, _lock=threading.RLock())
        forking.watch(self, self._lock)

    def _write(self, statement: str, rows: Iterator[tuple[Any, ...]], timeout_s: float) -> None:
        def write(database: _Database) -> None:
            # A full cache would otherwise wait for readers again at every row.
            database.execute("PRAGMA cache_spill = OFF")
            database.execute("BEGIN IMMEDIATE")
            while some := list(islice(rows, _KEYS_A_QUERY)):
                database.execute(statement, some, many=True)
            database.execute("COMMIT")

        self._run(write, timeout_s)

    def _create_or_check(self, database: "_Database") -> None:
        if _is_blank(database):
            database.execute("BEGIN IMMEDIATE")
            if _is_blank(database):  # another process may have been first
                database.execute(_SCHEMA)
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            database.execute("COMMIT")
        self._check_format(database)

    def _check_format(self, database: "_Database") -> None:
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

    def _run(
        self, work: Callable[["_Database"], None], timeout_s: float, create: bool = False
    ) -> None:
        """Do `work` on a connection. Ctrl-C could leave a context manager's exit unrun."""
        database = _Database(timeout_s)
        try:
            if not self._lock.acquire(timeout=min(max(timeout_s, 0), threading.TIMEOUT_MAX)):
                raise StoreTimeoutError(f"{self._path} stayed busy for {timeout_s:g} s")
            database.open(f"{self._path.as_uri()}?mode={'rwc' if create else 'rw'}")
            if not create:
                self._check_format(database)
            work(database)
            self._finish(database)
        except BaseException as error:
            self._finish(database)
            if isinstance(error, sqlite3.Error):
                raise self._explain(error, timeout_s) from error
            raise
        finally:
            self._finish(database)  # in case Ctrl-C came while an error was handled

    def _finish(self, database: "_Database") -> None:
        """Safe to repeat, since an RLock refuses a release by any thread but its holder."""
        database.close()
        with suppress(RuntimeError):
            self._lock.release()

    def _explain(self, error: sqlite3.Error, timeout_s: float) -> Exception:
        if isinstance(error, _OutOfTimeError):
            return StoreTimeoutError(f"a request to {self._path} took more than {timeout_s:g} s")
        code = _code(error)
        if code == sqlite3.SQLITE_BUSY:
            return StoreTimeoutError(
                f"{self._path} stayed locked by another connection for {timeout_s:g} s"
            )
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return FormatError(f"{self._path} is damaged, or is not a SQLite file: {error}")
        return StoreError(f"{self._path}: {error}")


class _OutOfTimeError(sqlite3.Error):
    """The deadline passed between two statements."""


class _Database:
    """A connection for one call, whose statements share a deadline."""

    def __init__(self, timeout_s: float) -> None:
        now, self._wait_s = time.monotonic(), min(max(timeout_s, 0), _LOCK_WAIT_S)
        # Even a timeout of zero leaves time for a small request that need not wait.
        self._deadline, self._end = now + timeout_s, now + max(timeout_s, _LOCK_WAIT_S)
        self._cursor: Any = None

    def open(self, uri: str) -> None:
        self._cursor = sqlite3.connect(
            uri, timeout=self._wait_s, isolation_level=None, uri=True
        ).cursor()

    def execute(self, statement: str, values: Sequence[Any] = (), many: bool = False) -> Any:
        if time.monotonic() >= self._end:
            raise _OutOfTimeError
        while True:
            try:
                return (self._cursor.executemany if many else self._cursor.execute)(
                    statement, values
                )
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= self._deadline:
                    raise
            time.sleep(0.001)  # SQLite does not always wait before it reports a lock

    def close(self) -> None:
        """Rolls back what is not committed. A cursor left open would keep the file locked."""
        if self._cursor:
            with suppress(sqlite3.ProgrammingError):  # closed already
                self._cursor.close()
            self._cursor.connection.close()
            self._cursor = None


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_blank(database: _Database) -> bool:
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
