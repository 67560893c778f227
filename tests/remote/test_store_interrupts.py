"""Ctrl-C at each line of a call leaves the store fit for use."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrow as kr
from keyrow.stores.redis_cluster import Cluster

CALLS = {
    "fetch": lambda store: store.fetch(["a", "none"]),
    "put": lambda store: store.put(["c", "d"], [b"c", b"d"]),
    "delete": lambda store: store.delete(["c", "d"]),
}


def interrupted_at(line, work):
    """The KeyboardInterrupt raised at that line of `work`, or None if it has fewer.

    Its traceback keeps the frames alive, as it does in a notebook.
    """
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if "keyrow/stores" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)


def interrupt_everywhere(store, call, check, prepare=lambda: None):
    store.put(["a", "b"], [b"a", b"b"])
    with ThreadPoolExecutor(1) as other:
        for line in itertools.count():
            prepare()
            interrupt = interrupted_at(line, lambda: CALLS[call](store))
            other.submit(check).result()
            if not interrupt:
                break
    assert line > 30


@pytest.mark.parametrize("call", CALLS)
def test_sqlite_is_left_with_no_lock_and_no_half_of_a_write(call, tmp_path):
    store = kr.SqliteStore(tmp_path / "a.db")

    def check():
        assert store.fetch(["c", "d"], None, 5) in ([None, None], [b"c", b"d"])
        store.put(["b"], [b"b"], None, 5)

    interrupt_everywhere(store, call, check)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("connected", [True, False])
def test_redis_never_gives_one_key_the_reply_for_another(servers, call, connected):
    with servers.Server() as server, kr.RedisStore(f"{server.url}/1") as store:
        store.open("name")

        def check():
            assert store.fetch(["b"], None, 5) == [b"b"]

        interrupt_everywhere(store, call, check, store.close if not connected else lambda: None)


def test_a_cluster_goes_on_trying_a_node_that_had_failed(servers):
    with servers.cluster() as nodes, kr.RedisStore(nodes[0].url, cluster=True) as store:

        def suspect_all():
            cluster = store._server()
            assert isinstance(cluster, Cluster)
            for member in cluster._members.values():
                member.failure, member.next_probe = kr.errors.StoreError("was down"), 0

        def check():
            assert store.fetch(["b", "none", "a"], None, 5) == [b"b", None, b"a"]

        interrupt_everywhere(store, "fetch", check, suspect_all)
