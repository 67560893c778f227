"""Pipelines to one Redis server, each within a deadline.

This uses redis-py's connections but not its clients, which retry and sleep on their own clock.
Errors are raised outside of `except` blocks, since what they would be chained to may quote a
password.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any

from redis import exceptions

from keyrow.errors import StoreError, StoreTimeoutError
from keyrow.stores.redis_link import Command, Link, pack
from keyrow.stores.redis_url import NO_SENTINEL, Url

_log = logging.getLogger("keyrow.enrich")
# The ValueError is for a host's name that cannot be encoded.
_FAILURES = (exceptions.RedisError, OSError, ValueError)


class HangUpError(StoreError):
    """A server closed a new connection instead of answering, as proxies do to refuse a command."""


def _is_a_reply(error: Exception) -> bool:
    """Whether it is the server's own word. Only newer releases of redis-py give those a code."""
    if hasattr(error, "status_code"):
        return bool(error.status_code)
    return isinstance(error, exceptions.BusyLoadingError) or "max number of clients" in str(error)


class Node:
    """One server, and the connections to it that are not in use. Safe to share between threads."""

    def __init__(self, url: Url, endpoint: tuple[str, int] | None, client_id: str | None) -> None:
        self.endpoint, self.name = endpoint, url.describe(endpoint)
        self._url, self._label = url, url.options.get("client_name", client_id)
        self.idle: list[Link] = []

    def run(self, commands: Sequence[Command], deadline: float) -> list[Any]:
        """A reply for each command; a `ResponseError` for one that the server refused."""
        return self.send(commands, deadline).replies()

    def send(self, commands: Sequence[Command], deadline: float) -> "Exchange":
        try:
            link = self.idle.pop()
        except IndexError:
            link = None
        return Exchange(self, link, commands, deadline)

    def close(self) -> None:
        idle, self.idle = self.idle, []
        for link in idle:
            link.close()

    def explain(
        self, error: Exception, command: str | bytes | None = None, name: str = ""
    ) -> StoreError:
        """The error that a user sees for one of redis-py's, perhaps in answer to `command`."""
        if isinstance(error, StoreError):
            return error
        name, reason = name or self.name, self._url.scrub(str(error))
        if isinstance(error, exceptions.TimeoutError | TimeoutError):
            return StoreTimeoutError(f"{name} did not answer in time")
        if isinstance(error, exceptions.AuthenticationError):
            if "password" in self._url.options:
                return StoreError(f"{name} refused the user name or password")
            return StoreError(f"{name} needs a password; give it as redis://:password@host")
        if isinstance(error, exceptions.AskError | exceptions.ClusterCrossSlotError):
            return StoreError(f"{name} is a node of a cluster; give RedisStore cluster=True")
        if isinstance(error, exceptions.ResponseError):
            if "unknown command" in str(error):
                reason = f"{reason.partition(', with args')[0]}. If it is a sentinel: {NO_SENTINEL}"
            return StoreError(f"{name} refused a request: {reason}")
        if command and isinstance(error, exceptions.ConnectionError) and not _is_a_reply(error):
            return HangUpError(
                f"cannot reach {name}: it hung up on {command!s}, as a proxy does that lacks "
                f"the command ({reason})"
            )
        return StoreError(f"cannot reach {name}: {reason}")

    def _explain_login(self, error: Exception) -> StoreError:
        """Leaves out the server's words, which may quote the password, cut short or escaped."""
        words = str(error).lower()
        command = "HELLO" if int(self._url.options["protocol"]) == 3 else "AUTH"
        if "password" in self._url.options:
            if "without any password" in words or "no password is set" in words:
                return StoreError(f"{self.name} has no password; take it out of the url")
            if "unknown command" in words:
                return StoreError(f"{self.name} does not know the command {command}")
            if "protected mode" in words:
                return StoreError(f"{self.name} is in protected mode, and refuses other machines")
            if isinstance(error, exceptions.ResponseError | exceptions.InvalidResponse):
                return StoreError(f"{self.name} refused the user name or password, or {command}")
        elif command == "HELLO" and isinstance(error, exceptions.ResponseError):
            return StoreError(f"{self.name} refused HELLO; take protocol=3 out of the url: {error}")
        return self.explain(error, command)

    def connect(self, deadline: float) -> tuple[Link, bool]:
        """A new connection, and whether the server refused to name it."""
        link = self._open(deadline)
        if not (label := self._label):
            return link, False
        # The name is only a label. Half of the time is kept in case a proxy never answers.
        try:
            if link.ask(("CLIENT", "SETNAME", label), (time.monotonic() + deadline) / 2) == b"OK":
                return link, False
        except _FAILURES:
            pass
        link.close()  # a proxy may answer with an error, and hang up afterwards
        return self._open(deadline), True

    def _open(self, deadline: float) -> Link:
        link, command = Link(self._url, self.endpoint), None
        try:
            link.open(deadline)
            if not self._url.database:
                return link
            command = "SELECT"
            reply = link.ask((command, str(self._url.database)), deadline)
            if not isinstance(reply, Exception):
                return link
            failure = StoreError(f"{self.name} refused SELECT: {self._url.scrub(str(reply))}")
        except _FAILURES as error:
            logging_in = link.was_accepted and not command
            failure = self._explain_login(error) if logging_in else self.explain(error, command)
        link.close()
        raise failure

    def stop_naming(self) -> None:
        self._label = None
        _log.info("%s does not take CLIENT SETNAME, so its connections have no name", self.name)


class Exchange:
    """Commands that have been sent. A cluster starts one on every node before it reads any.

    The connection is out of the pool until its last reply is read. However an exchange ends, by
    Ctrl-C too, no later one can be given its replies.
    """

    def __init__(
        self, node: Node, link: Link | None, commands: Sequence[Command], deadline: float
    ) -> None:
        self._node, self._link, self._deadline = node, link, deadline
        self._request, self._count, self._last = pack(commands), len(commands), commands[-1][0]
        self._reused, self._name_was_refused = link is not None, False
        self._error: Exception | None = None
        self._send()

    def replies(self) -> list[Any]:
        """The replies, or a `StoreError`. A connection that failed is never used again."""
        link, self._link = self._link, None
        if link and self._error is None:
            try:
                replies = link.read(self._count, self._deadline)
            except _FAILURES as error:
                self._error = error
            except BaseException:
                link.close()
                raise
            else:
                if self._name_was_refused:  # only now is it sure that the server was not just down
                    self._node.stop_naming()
                self._node.idle.append(link)
                return replies
        if link:
            link.close()
        if self._reused and isinstance(self._error, exceptions.ConnectionError):
            # The server closed it while it lay idle. Every command here is safe to repeat.
            self._reused, self._error = False, None
            self._send()
            return self.replies()
        assert self._error
        raise self._node.explain(self._error, self._last)

    def _send(self) -> None:
        try:
            if self._link is None:
                self._link, self._name_was_refused = self._node.connect(self._deadline)
            self._link.send(self._request, self._deadline)
        except _FAILURES as error:
            self._error = error
