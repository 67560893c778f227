"""Reaching Redis through proxies, under an ACL, and not through Sentinel."""

import re
import subprocess
from pathlib import Path

import pytest
import redis
from redis.crc import key_slot

import keyrow as kr
from tests.remote.proxy import Proxy
from tests.waiting import free_port, until

UNKNOWN = b"-ERR unknown command\r\n"
REFUSALS = {"hang up": Proxy.HANG_UP, "error": UNKNOWN, "both": UNKNOWN + Proxy.HANG_UP}


@pytest.mark.parametrize("scheme", ["redis", "valkey", "VALKEY"])
def test_schemes(scheme):
    with Proxy() as proxy, kr.RedisStore(f"{scheme}://{proxy.address}/2") as store:
        assert store.fetch(["a"]) == [b"a"]
        assert proxy.heard == ["SELECT", "MGET"]
        assert f"{scheme.lower()}://{proxy.address}/2" in repr(store)


@pytest.mark.parametrize("refusal", [*REFUSALS, "silence"])
@pytest.mark.parametrize("query", ["", "?client_name=mine"])
def test_a_proxy_may_refuse_what_is_not_needed_and_is_asked_once(refusal, query):
    refusals = dict.fromkeys(["CLIENT", "HELLO", "CLUSTER", "INFO"], REFUSALS.get(refusal, b""))
    with Proxy(refusals) as proxy, kr.RedisStore(proxy.url + query) as store:
        store.open("keyrow")
        assert store.fetch(["a", "none"], None, 2) == [b"a", None]
        store._server().close()
        store.put(["a"], [b"a"])
        store.delete(["a"])
        assert proxy.heard == ["CLIENT", "MGET", "EXISTS", "STRLEN", "SET", "STRLEN", "DEL"]


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
def test_a_proxy_may_refuse_exists_and_type(refusal):
    with Proxy({"EXISTS": refusal, "TYPE": refusal}) as proxy, kr.RedisStore(proxy.url) as store:
        for _ in range(2):
            proxy.heard.clear()
            assert store.fetch(["a", "none"]) == [b"a", None]
        assert "EXISTS" not in proxy.heard
        proxy.refusals["GET"] = b"-WRONGTYPE no\r\n"
        with pytest.raises(OSError, match="wrong Redis type"):
            store.fetch(["none"])


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
@pytest.mark.parametrize(
    ("command", "url", "message"),
    [
        ("CLUSTER", "redis://{}", "leave out cluster=True"),
        ("SELECT", "redis://{}/1", "SELECT"),
        ("HELLO", "redis://{}?protocol=3", "HELLO"),
        ("AUTH", "redis://:secret@{}", "AUTH"),
    ],
)
def test_the_refusal_of_what_was_asked_for_is_named(command, url, message, refusal):
    with Proxy({command: refusal}) as proxy, pytest.raises(kr.KeyrowError, match=message):
        kr.RedisStore(url.format(proxy.address), cluster=command == "CLUSTER").fetch(["a"])


def documented(*purposes):
    page = (Path(__file__).parents[2] / "docs/enrichment.md").read_text()
    rows = dict(re.findall(r"^\| (.+?) \| `(\+.+)` \|$", page, re.MULTILINE))
    return [rule for purpose in purposes for rule in rows[purpose].replace("\\", "").split()]


def user_of(nodes, rules, database=0):
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "me", "reset", "on", ">pw", "~*", *rules)
    url = f"redis://me:pw@127.0.0.1:{nodes[0].port}/{database}"
    store = kr.RedisStore(url, cluster=len(nodes) > 1)
    store.open("keyrow")
    return store


def read(store):
    assert store.fetch(["a", "none"]) == [b"1", None]
    assert store.fetch(["hash", "none"], "f") == [b"2", None]


def write(store):
    for key, value, field in ("a", b"1", None), ("hash", b"2", "f"):
        store.put([key, "none"], [value, value], field)
        store.delete(["none"], field)


def test_the_documented_acl_is_enough_and_no_more(servers):
    with servers.Server() as server:
        for work, purpose in (write, "Publish"), (read, "Read"):
            rules = documented(purpose, "Use a database other than 0")
            for missing in rules:
                with pytest.raises(kr.KeyrowError, match=f"'{missing[1:]}' command"):
                    work(user_of([server], set(rules) - {missing}, database=1))
                server.client.execute_command("FLUSHALL" if work is write else "PING")
            work(user_of([server], rules, database=1))


def test_the_documented_acl_is_enough_for_a_cluster_that_moves_a_key(servers):
    with servers.cluster() as nodes:
        slot = key_slot(b"a")
        source, target = nodes[slot * 3 // 16384], nodes[slot * 3 // 16384 - 1]
        for node, state, other in (target, "IMPORTING", source), (source, "MIGRATING", target):
            name = other.client.execute_command("CLUSTER", "MYID")
            node.client.execute_command("CLUSTER", "SETSLOT", slot, state, name)
        write(user_of(nodes, documented("Publish", "Use a cluster")))
        read(user_of(nodes, documented("Read", "Use a cluster")))
        assert target.client.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot) == 1


def test_a_refusal_by_another_node_is_not_blamed_on_the_seed(servers):
    with servers.cluster() as nodes:
        nodes[key_slot(b"a") * 3 // 16384].client.execute_command(
            "ACL SETUSER", "default", "-@read"
        )
        store = kr.RedisStore(f"redis://127.0.0.1:{nodes[0].port}", cluster=True)
        with pytest.raises(kr.errors.StoreError, match=r"^the cluster of .* refused a request"):
            store.fetch(["a"])


@pytest.mark.parametrize("scheme", ["sentinel", "redis+sentinel", "valkey-sentinel"])
def test_a_sentinel_url_is_refused(scheme):
    with pytest.raises(ValueError, match="does not follow Sentinel"):
        kr.RedisStore(f"{scheme}://127.0.0.1:1/primary")


def test_a_sentinel_is_refused_and_a_demoted_primary_only_reads(servers, tmp_path):
    port, settings = free_port(), tmp_path / "sentinel.conf"
    with servers.Server() as primary, servers.Server() as successor:
        settings.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
        )
        command = [servers.PROGRAM, settings, "--sentinel"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tmp_path) as sentinel:
            try:
                until(lambda: is_up(port))
                for work in read, write:
                    with pytest.raises(OSError, match="does not follow Sentinel"):
                        work(kr.RedisStore(f"redis://127.0.0.1:{port}"))
            finally:
                sentinel.kill()
        write(kr.RedisStore(successor.url))
        write(store := kr.RedisStore(primary.url))
        primary.client.replicaof("127.0.0.1", successor.port)
        read(store)
        with pytest.raises(OSError, match="read only replica"):
            write(store)


def is_up(port):
    try:
        return redis.Redis("127.0.0.1", port, protocol=2, retry=None).ping()
    except redis.ConnectionError:
        return False
