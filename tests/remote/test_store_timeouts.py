"""A timeout is for a whole call. Each step here would fit into it, but not all of them."""

import socket
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from redis._parsers import _HiredisParser, _RESP2Parser

import keyrow as kr
from tests.remote.proxy import Proxy

KEYS = [f"key {n}" for n in range(20)]
VALUES = [key.encode() for key in KEYS]
CALLS = {
    "fetch": lambda store, timeout_s: store.fetch(KEYS, None, timeout_s),
    "fetch a field": lambda store, timeout_s: store.fetch(KEYS, "f", timeout_s),
    "put": lambda store, timeout_s: store.put(KEYS, VALUES, None, timeout_s),
    "delete": lambda store, timeout_s: store.delete(KEYS, "f", timeout_s),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("parser", [_HiredisParser, _RESP2Parser])
@pytest.mark.parametrize("cluster", [False, True])
def test_a_dripping_reply_times_out_and_is_not_read_later(call, parser, cluster):
    with Proxy() as proxy, kr.RedisStore(proxy.url, cluster=cluster) as store:
        store._url.options["parser_class"] = parser
        CALLS[call](store, 30)
        proxy.drip_s = 0.02
        with pytest.raises(TimeoutError):
            CALLS[call](store, 0.1)
        proxy.drip_s = 0
        time.sleep(0.05)  # a cluster lets a node that failed rest
        assert store.fetch(["other"]) == [b"other"]


def test_a_reply_that_never_pauses_for_long_times_out():
    with Proxy(drip_s=0.0001) as proxy, pytest.raises(TimeoutError):
        kr.RedisStore(proxy.url).fetch(["x" * 30_000], None, 0.1)


def test_the_steps_of_connecting_share_the_timeout():
    with Proxy(delay_s=0.2) as proxy:
        store = kr.RedisStore(f"redis://:password@{proxy.address}/1")
        with pytest.raises(TimeoutError):
            store.fetch(["a"], None, 0.3)
        assert "MGET" not in proxy.heard
        assert store.fetch(["a"]) == [b"a"]


def test_redirects_share_the_timeout():
    with Proxy() as first, Proxy(drip_s=0.02) as second:
        first.refusals["GET"] = second.redirect(b"a long key")
        store = kr.RedisStore(first.url, cluster=True)
        assert store.fetch(["a long key"]) == [b"a long key"]
        with pytest.raises(TimeoutError):
            store.fetch(["a long key"], None, 0.1)


def test_a_name_that_is_slow_to_look_up_times_out(monkeypatch):
    given_up, answered = threading.Event(), threading.Event()

    def look_up(*_):
        given_up.wait(10)
        answered.set()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with pytest.raises(TimeoutError):
        kr.RedisStore("redis://localhost:1").fetch(["a"], None, 0.1)
    assert not answered.is_set()
    given_up.set()


@pytest.mark.parametrize("scheme", ["redis", "rediss"])
def test_a_server_that_reads_nothing_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        store = kr.RedisStore(f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(TimeoutError):
            store.put(["a"], [bytes(16 << 20)], "f", 0.2)


@pytest.mark.parametrize("call", CALLS)
def test_a_locked_sqlite_file_is_waited_for_until_the_timeout(call, tmp_path):
    store = kr.SqliteStore(tmp_path / "a.db")
    with closing(sqlite3.connect(tmp_path / "a.db", check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TimeoutError, match="stayed locked"):
            CALLS[call](store, 0.1)
        (unlocking := threading.Timer(0.2, other.rollback)).start()
        CALLS[call](store, 30)
        unlocking.join()


def test_a_sqlite_write_that_cannot_commit_leaves_nothing(tmp_path):
    store = kr.SqliteStore(tmp_path / "a.db")
    with closing(sqlite3.connect(tmp_path / "a.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM payloads")
        with pytest.raises(TimeoutError, match="stayed locked"):
            store.put(KEYS, [bytes(1 << 20)] * len(KEYS), None, 0.5)
    assert store.fetch(KEYS) == [None] * len(KEYS)


def test_a_long_sqlite_request_times_out(tmp_path):
    class SlowKey(str):
        def encode(self, *how):
            time.sleep(0.2)
            return super().encode(*how)

    store, keys = kr.SqliteStore(tmp_path / "a.db"), [*map(str, range(600)), SlowKey("slow")]
    for call in (
        lambda: store.put(keys, [b"x"] * len(keys), None, 0.1),
        lambda: store.fetch(keys, None, 0.1),
    ):
        with pytest.raises(TimeoutError, match="took more than"):
            call()
    assert store.fetch(["0"]) == [None]
