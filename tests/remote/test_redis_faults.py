"""A real server that dies, freezes, restarts or refuses."""

import logging
import signal
import subprocess
import sys

import pytest
import torch

import keyrow as kr
from tests.waiting import free_port, until

IDS = torch.arange(600)
POLICY = kr.EnrichmentPolicy(timeout_ms=300, retries=1, max_queued=200, batch_size=50)


def fill(store):
    table = kr.Table(1)
    table.write(IDS, IDS[:, None] + 1.0)
    kr.publish(table, store)
    return store


def step(cache):
    """A training step's lookup, checked. Gives the share of the ids that were found."""
    rows, found = cache.lookup(IDS)
    assert rows[:, 0].equal((IDS + 1.0) * found)
    assert cache.stats()["queued"] <= POLICY.max_queued + POLICY.max_in_flight * POLICY.batch_size
    return found.float().mean().item()


def failures(cache):
    return cache.stats()["errors"] + cache.stats()["timeouts"]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_training_outlives_the_server_and_filling_resumes(servers, caplog, fault):
    with (
        servers.Server() as server,
        kr.Cache(fill(kr.RedisStore(server.url)), kr.Payload(1), policy=POLICY) as cache,
    ):
        server.client.save()
        cache.read(IDS[:60])
        server.kill() if fault == "killed" else server.process.send_signal(signal.SIGSTOP)
        with caplog.at_level(logging.WARNING):
            until(lambda: step(cache) == pytest.approx(0.1) and failures(cache) >= 4)
            with pytest.raises(TimeoutError if fault == "frozen" else OSError):
                cache.read(IDS)
            server.start() if fault == "killed" else server.process.send_signal(signal.SIGCONT)
            until(lambda: step(cache) == 1)
        assert (len(caplog.records), cache.stats()["absent"]) == (1, 0)
        assert failures(cache) < 30


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_lost_cluster_node_costs_only_its_own_keys(servers, caplog, fault):
    with servers.cluster() as nodes, caplog.at_level(logging.WARNING):
        store, lost = fill(kr.RedisStore(nodes[0].url, cluster=True)), nodes[0]
        share = 1 - lost.client.dbsize() / len(IDS)
        lost.client.save()
        lost.kill() if fault == "killed" else lost.process.send_signal(signal.SIGSTOP)
        policy = kr.EnrichmentPolicy(timeout_ms=300, retries=1, batch_size=100)
        with kr.Cache(store, kr.Payload(1), policy=policy) as cache:
            until(lambda: cache.lookup(IDS)[1].float().mean().item() == pytest.approx(share))
            with pytest.raises(OSError):  # noqa: PT011
                cache.read(IDS)
            lost.start() if fault == "killed" else lost.process.send_signal(signal.SIGCONT)
            until(lambda: cache.lookup(IDS)[1].all())
            assert (step(cache), len(caplog.records), cache.stats()["absent"]) == (1, 1, 0)


def test_passwords_are_used_named_and_never_shown(servers):
    with servers.Server(password="s3cr/et") as server:
        address = server.url.removeprefix("redis://")
        with kr.Cache(fill(kr.RedisStore(f"redis://:s3cr%2Fet@{address}")), kr.Payload(1)) as cache:
            assert cache.read([4])[0].item() == 5
            assert "keyrow" in [client["name"] for client in server.client.client_list()]
        for url, message in [
            (f"redis://:s3cr-wrong@{address}", "refused the user name or password"),
            (server.url, "needs a password"),
            (f"redis://:s3cr/et@{address}", "Percent-encode"),
        ]:
            with pytest.raises(kr.KeyrowError, match=message) as caught:
                kr.RedisStore(url).fetch(["1"])
            assert "s3cr" not in str(caught.value)
        assert "s3cr" not in repr(kr.RedisStore(f"redis://:s3cr@{address}"))


def test_tls(servers, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = "--tls-cert-file", certificate, "--tls-key-file", key
    with servers.Server("--tls-port", port, "--tls-auth-clients", "no", *files) as server:
        server.client.set("1", b"x")
        url = f"rediss://127.0.0.1:{port}"
        assert kr.RedisStore(f"{url}?ssl_ca_certs={certificate}").fetch(["1"]) == [b"x"]
        with pytest.raises(OSError, match="certificate"):
            kr.RedisStore(url).fetch(["1"])
        store = kr.RedisStore(f"valkeys://127.0.0.1:{port}?ssl_ca_certs={certificate}")
        store.put(["2"], [large := bytes(range(256)) * 40_000])
        assert store.fetch(["2"]) == [large]


def test_a_key_of_the_wrong_type_is_named_and_kept(servers):
    with servers.Server() as server:
        store = fill(kr.RedisStore(server.url))
        server.client.delete("5")
        server.client.rpush("5", "mine")
        with kr.Cache(store, kr.Payload(1), policy=POLICY) as cache:
            for call in lambda: cache.read([4, 5]), lambda: fill(store):
                with pytest.raises(OSError, match="'5' has the wrong Redis type: it holds a list"):
                    call()
            assert cache.lookup([4, 5])[1].tolist() == [True, False]
        assert server.client.lrange("5", 0, 9) == [b"mine"]
        with pytest.raises(OSError, match="is no cluster"):
            kr.RedisStore(server.url, cluster=True).fetch(["1"])


def test_the_process_exits_with_fetches_in_flight(servers):
    """The fetches would wait for an hour."""
    script = """if True:
        import sys, keyrow as kr
        policy = kr.EnrichmentPolicy(timeout_ms=3_600_000)
        cache = kr.Cache(kr.RedisStore(sys.argv[1]), kr.Payload(1), policy=policy)
        while not cache.stats()["in_flight"]:
            cache.lookup(range(2000))
    """
    with servers.Server() as server:
        server.process.send_signal(signal.SIGSTOP)
        ended = subprocess.run(
            [sys.executable, "-c", script, server.url], timeout=120, capture_output=True
        )
    assert (ended.returncode, ended.stderr) == (0, b"")
