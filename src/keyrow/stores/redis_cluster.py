"""Route commands over a Redis cluster, so that a node that is down costs only its own keys."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from keyrow.errors import StoreError, StoreTimeoutError
from keyrow.stores.keys import key_bytes
from keyrow.stores.redis_link import Command
from keyrow.stores.redis_node import Exchange, HangUpError, Node
from keyrow.stores.redis_url import Url
from keyrow.stores.store import error_positions

_MAX_REDIRECTS = 4
# Shorter than a cache's first backoff, so that each of its retries is a real attempt.
_PROBE_INTERVAL_S = 0.04
_FOR_A_PROXY = "For a proxy or a single server, leave out cluster=True."


@dataclass(eq=False)
class _Member:
    node: Node
    failure: StoreError | None = None
    # When it may be tried after a failure. Unlike a lock, Ctrl-C cannot leave this held.
    next_probe: float = 0.0

    def note_failure(self, error: StoreError) -> None:
        self.failure = error.with_traceback(None)
        self.next_probe = time.monotonic() + _PROBE_INTERVAL_S


class Cluster:
    """Runs commands like a `Node`, but gives a `StoreError` as the reply of a node that is down."""

    def __init__(self, url: Url, client_id: str | None) -> None:
        self._url, self._client_id = url, client_id
        self._members: dict[tuple[str, int] | None, _Member] = {}
        self._seed, *_ = map(self._member, [url.endpoint, *url.known_nodes])
        self._owners: list[_Member | None] = []
        self._outdated = True

    def explain(self, error: Exception) -> StoreError:
        if isinstance(error, exceptions.AskError):
            return StoreError(f"the cluster of {self._seed.node.name} keeps redirecting a key")
        # Only replies come here unexplained, and any node may have sent one.
        return self._seed.node.explain(error, name=f"the cluster of {self._seed.node.name}")

    def close(self) -> None:
        for member in list(self._members.values()):
            member.node.close()

    def run(self, commands: Sequence[Command], deadline: float) -> list[Any]:
        if self._outdated or not self._owners:
            self._learn_slots(deadline)
        owners = self._owners
        plan: dict[_Member | None, list[int]] = defaultdict(list)
        for position, command in enumerate(commands):
            plan[owners[key_slot(key_bytes(str(command[1])))]].append(position)
        replies: list[Any] = [None] * len(commands)
        for position in plan.pop(None, []):
            self._outdated = True
            replies[position] = StoreError(f"no node serves the key {commands[position][1]!r}")

        asking = False
        for _ in range(1 + _MAX_REDIRECTS):
            self._exchange(plan, commands, replies, deadline, asking)
            if not (plan := self._redirects(plan, replies)):
                break
            asking = True
        failures = [member.failure for member in list(self._members.values())]
        if failures[0] and all(failures):
            raise type(failures[0])(*failures[0].args)
        return replies

    def _exchange(
        self,
        plan: dict[Any, list[int]],
        commands: Sequence[Command],
        replies: list[Any],
        deadline: float,
        asking: bool,
    ) -> None:
        """Fill in `replies`. Nodes that failed last time go last, for one caller at a time."""

        def send(member: _Member) -> tuple[bool, Exchange]:
            own = [commands[position] for position in plan[member]]
            # A key that is being moved is served by its new node only after ASKING.
            own = [each for command in own for each in (("ASKING",), command)] if asking else own
            return time.monotonic() < deadline, member.node.send(own, deadline)

        def receive(member: _Member, in_time: bool, exchange: Exchange) -> None:
            try:
                answers = exchange.replies()[asking :: 1 + asking]
                member.failure = None
            except StoreError as error:
                answers = [error] * len(plan[member])
                self._outdated = True
                if in_time:  # otherwise another node used up the time
                    member.note_failure(error)
            for position, answer in zip(plan[member], answers, strict=True):
                replies[position] = answer

        suspects = {member: member.failure for member in plan if member.failure}
        started = [(member, *send(member)) for member in plan if member not in suspects]
        for member, in_time, exchange in started:
            receive(member, in_time, exchange)
        for member, failure in suspects.items():
            if time.monotonic() >= (due := member.next_probe):
                try:
                    member.next_probe = deadline
                    receive(member, *send(member))
                except BaseException:
                    member.next_probe = due
                    raise
            else:
                for position in plan[member]:
                    replies[position] = failure

    def _redirects(self, plan: dict[Any, list[int]], replies: list[Any]) -> dict[Any, list[int]]:
        redirected = defaultdict(list)
        if error_positions(replies):
            for member, positions in plan.items():
                for position in positions:
                    reply = replies[position]
                    self._outdated |= isinstance(reply, exceptions.MovedError)
                    if isinstance(reply, exceptions.AskError):
                        redirected[self._named_by(member, *reply.node_addr)].append(position)
        return redirected

    def _learn_slots(self, deadline: float) -> None:
        """Ask the nodes in turn, healthy ones first. With no answer, the old map stays."""
        self._outdated = False
        # Most of the time is kept for the commands themselves.
        if self._owners:
            deadline -= (deadline - time.monotonic()) * 3 / 4
        failure: StoreError = StoreTimeoutError(f"{self._seed.node.name} did not answer in time")
        for member in sorted(self._members.values(), key=lambda each: bool(each.failure)):
            if time.monotonic() >= deadline:
                break
            try:
                (ranges,) = member.node.run([("CLUSTER", "SLOTS")], deadline)
            except StoreError as error:
                hung_up = isinstance(error, HangUpError)
                failure = StoreError(f"{error}. {_FOR_A_PROXY}") if hung_up else error
                member.note_failure(failure)
                continue
            member.failure = None
            if isinstance(ranges, list):
                self._owners = self._owners_from(member, ranges)
                return
            failure = StoreError(
                f"{member.node.name} refused CLUSTER SLOTS: {self._url.scrub(str(ranges))}. "
                f"{_FOR_A_PROXY}"
            )
            if "cluster support disabled" in str(ranges):
                failure = StoreError(f"{member.node.name} is no cluster; leave out cluster=True")
        if not self._owners:
            raise failure

    def _owners_from(self, informant: _Member, ranges: list[Any]) -> list[_Member | None]:
        owners: list[_Member | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        current = {self._seed}
        for first, last, *servers in ranges:
            # Replicas are never read, but they can say who took over from a primary.
            members = [self._named_by(informant, (h or b"").decode(), p) for h, p, *_ in servers]
            owners[first : last + 1] = members[:1] * (last + 1 - first)
            current.update(members)
        self._members = {member.node.endpoint: member for member in current}
        self._url.known_nodes = list(self._members)
        return owners

    def _named_by(self, informant: _Member, host: str, port: int) -> _Member:
        """A node that does not know its own address is at the one by which we reached it."""
        assert informant.node.endpoint
        return self._member((host or informant.node.endpoint[0], port))

    def _member(self, endpoint: tuple[str, int] | None) -> _Member:
        return self._members.get(endpoint) or self._members.setdefault(
            endpoint, _Member(Node(self._url, endpoint, self._client_id))
        )
