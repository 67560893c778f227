"""Pipelines to one Redis server, each within a deadline.

This uses redis-py's connections but not its clients, which retry and sleep on their own clock.
"""

import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis
from redis import exceptions
from redis.connection import parse_url

from keyrow.enrich.keys import key_bytes
from keyrow.errors import InvalidTypeError, InvalidValueError, StoreError, StoreTimeoutError

# A command's name, its key, and any other arguments.
Command = tuple[str | bytes, ...]

_FORM = "url must look like redis://[[user]:password@]host[:port][/db], or rediss:// for TLS"
_OWN_OPTIONS = ("decode_responses", "socket_timeout", "socket_connect_timeout", "retry_on_timeout")
# A deadline that has passed still lets through what has already arrived.
_LEAST_WAIT_S = 0.001


class Url:
    """The connection settings in a URL. No message of this class shows a secret."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise InvalidTypeError(f"url must be a string, not a {type(url).__name__}")
        self.options: dict[str, Any] = {"protocol": 2, "socket_read_size": 1 << 16}
        self.options |= _parse(url)
        self.connection_class = self.options.pop("connection_class", redis.Connection)
        for name in _OWN_OPTIONS:
            if name in self.options:
                raise InvalidValueError(
                    f"take {name} out of the url: keyrow reads bytes, and takes its deadlines and "
                    "retries from EnrichmentPolicy"
                )
        try:
            unopened = self.connection_class(**self.options)
        except (TypeError, ValueError, exceptions.RedisError) as error:
            raise InvalidValueError(f"url has a bad option: {self.scrub(str(error))}") from None
        self.scheme = urlsplit(url).scheme
        self.endpoint = None if self.scheme == "unix" else (unopened.host, unopened.port)
        self.database = unopened.db
        # A cluster's nodes as last learnt, so that reconnecting does not depend on the first.
        self.known_nodes: list[tuple[str, int] | None] = []

    def describe(self, endpoint: tuple[str, int] | None) -> str:
        if endpoint is None:
            return f"unix://{self.options['path']}"
        host, port = endpoint
        host = f"[{host}]" if ":" in host else host
        return f"{self.scheme}://{host}:{port}" + (f"/{self.database}" if self.database else "")

    def scrub(self, text: str) -> str:
        """A server that does not know AUTH quotes the password back."""
        for name in ("password", "ssl_password"):
            if secret := self.options.get(name):
                text = text.replace(secret, "***")
        return text


def _parse(url: str) -> dict[str, Any]:
    try:
        parts, options = urlsplit(url), parse_url(url)
    except ValueError:
        parts = None
    # A password with a raw "/", "?" or "#" would be read as host, port and path.
    if (
        parts is None
        or parts.fragment
        or "@" in parts.query.partition("=")[0]
        or not (parts.scheme == "unix" or parts.path.strip("/") == "" or parts.path[1:].isdigit())
    ):
        raise InvalidValueError(f"{_FORM}. Percent-encode any special characters in the password.")
    return options


class Node:
    """One server, and the connections to it that are not in use. Safe to share between threads."""

    def __init__(self, url: Url, endpoint: tuple[str, int] | None, client_id: str | None) -> None:
        self.endpoint, self.name = endpoint, url.describe(endpoint)
        self._url, self._client_id = url, client_id
        self._idle: list[Any] = []

    def run(self, commands: Sequence[Command], deadline: float) -> list[Any]:
        """A reply for each command; a `ResponseError` for one that the server refused."""
        return self.send(commands, deadline).replies()

    def send(self, commands: Sequence[Command], deadline: float) -> "Exchange":
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = None
        return Exchange(self, connection, commands, deadline)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.disconnect()

    def explain(self, error: Exception) -> StoreError:
        """The error that a user sees for one of redis-py's."""
        reason = self._url.scrub(str(error))
        if isinstance(error, exceptions.TimeoutError | TimeoutError):
            return StoreTimeoutError(f"{self.name} did not answer in time")
        if isinstance(error, exceptions.AuthenticationError):
            if "password" in self._url.options:
                return StoreError(f"{self.name} refused the user name or password: {reason}")
            return StoreError(f"{self.name} needs a password; give it as redis://:password@host")
        if isinstance(error, exceptions.AskError | exceptions.ClusterCrossSlotError):
            return StoreError(f"{self.name} is a node of a cluster; give RedisStore cluster=True")
        if isinstance(error, exceptions.ResponseError):
            return StoreError(f"{self.name} refused a request: {reason}")
        return StoreError(f"cannot reach {self.name}: {reason}")

    def _connect(self, deadline: float) -> Any:
        options = dict(self._url.options)
        if self.endpoint:
            options["host"], options["port"] = self.endpoint
        patience = _time_left(deadline)
        connection = self._url.connection_class(
            **options, socket_timeout=patience, socket_connect_timeout=patience
        )
        connection.connect()
        if self._client_id and "client_name" not in options:
            connection.send_command("CLIENT", "SETNAME", self._client_id)
            # The name is only a label, so a user or a proxy that may not set it still gets rows.
            _read(connection, 1)
        return connection


class Exchange:
    """Commands that have been sent. A cluster starts one on every node before it reads any."""

    def __init__(
        self, node: Node, connection: Any, commands: Sequence[Command], deadline: float
    ) -> None:
        self._node, self._connection, self._deadline = node, connection, deadline
        self._request, self._count = _pack(commands), len(commands)
        self._reused = connection is not None
        self._error: Exception | None = None
        self._send()

    def replies(self) -> list[Any]:
        """The replies, or a `StoreError`. A connection that failed is never used again."""
        if self._error is None:
            try:
                self._connection.update_current_socket_timeout(_time_left(self._deadline))
                replies = _read(self._connection, self._count)
            except (exceptions.RedisError, OSError) as error:
                self._error = error
            else:
                self._node._idle.append(self._connection)
                return replies
        if self._connection is not None:
            self._connection.disconnect()
        if self._reused and isinstance(self._error, exceptions.ConnectionError):
            # The server closed it while it lay idle. Every command here is safe to repeat.
            self._connection, self._reused, self._error = None, False, None
            self._send()
            return self.replies()
        raise self._node.explain(self._error) from None

    def _send(self) -> None:
        try:
            self._connection = self._connection or self._node._connect(self._deadline)
            self._connection.update_current_socket_timeout(_time_left(self._deadline))
            self._connection.send_packed_command([self._request], check_health=False)
        except (exceptions.RedisError, OSError) as error:
            self._error = error


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), _LEAST_WAIT_S)


def _pack(commands: Sequence[Command]) -> bytes:
    try:
        return b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
    except UnicodeEncodeError:
        return _pack(
            [tuple(key_bytes(a) if isinstance(a, str) else a for a in c) for c in commands]
        )


def _read(connection: Any, count: int) -> list[Any]:
    replies, read = [], connection.read_response
    for _ in range(count):
        try:
            replies.append(read())
        except exceptions.ResponseError as error:
            replies.append(error.with_traceback(None))
    return replies
