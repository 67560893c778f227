"""No part of a password shows, whatever its characters. Its parts here are `zq` and `8642`."""

import itertools
import logging
from urllib.parse import quote

import pytest

import keyrow as kr
from tests.remote.proxy import Proxy

MARKS = [*"/?#@:%&=+;[]\\'\" \n\té℀\udcff", "%2F", "://", "@/", ""]
PASSWORDS = [
    f"{start}{one}zq{other}zq"
    for start in ("", "zq", "8642")
    for one, other in itertools.product(MARKS, repeat=2)
]


def shown(error):
    """All that an error and those chained to it say, even where a traceback would skip them."""
    if error is None:
        return ""
    return f"{error} {error!r} {error.args} {shown(error.__cause__)} {shown(error.__context__)}"


def assert_clean(text):
    assert "zq" not in text.lower()
    assert "8642" not in text


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{}@127.0.0.1:1",
        "valkeys://me:{}@127.0.0.1/1",
        "redis://127.0.0.1:1?password={}",
        "rediss://127.0.0.1:1?ssl_password={}&db=1",
        "redis://127.0.0.1&password={}",
        "unix://:{}@/a.sock",
        "unix://me:{}@/a.sock?db=1",
        "unix:///:{}@/a.sock",
        "unix:/a.sock?password={}",
        "http://me:{}@127.0.0.1",
        "me:{}@127.0.0.1",
    ],
)
def test_a_url_with_a_raw_password_is_refused_or_shown_without_it(form):
    for password in PASSWORDS:
        try:
            text = repr(kr.RedisStore(form.format(password)))
        except kr.KeyrowError as error:
            text = shown(error)
        assert_clean(text)


@pytest.mark.parametrize(
    "form", ["redis://:{}@127.0.0.1:{}", "valkey://127.0.0.1:{1}?password={0}"]
)
def test_any_encoded_password_logs_in(servers, form):
    password = "zq".join(mark for mark in MARKS if mark != "\udcff")
    with servers.Server() as server:
        server.client.config_set("requirepass", password)
        store = kr.RedisStore(form.format(quote(password, safe=""), server.port))
        assert store.fetch(["a"]) == [None]


@pytest.mark.parametrize("query", ["", "?protocol=3"])
@pytest.mark.parametrize("cluster", [False, True])
def test_a_server_that_quotes_the_password_is_not_quoted(servers, caplog, query, cluster):
    """It cuts a long one short and blanks its line breaks, so that no search would find it."""
    options = "--rename-command", "AUTH", "", "--rename-command", "HELLO", ""
    with servers.Server(*options) as server, caplog.at_level(logging.DEBUG):
        url = f"redis://:zq%0A{'zq' * 100}@127.0.0.1:{server.port}{query}"
        store, policy = kr.RedisStore(url, cluster=cluster), kr.EnrichmentPolicy(retries=0)
        with kr.Cache(store, kr.Payload(1), policy=policy) as cache:
            for call in lambda: cache.read([1]), lambda: store.put(["a"], [b""]):
                with pytest.raises(OSError, match="does not know the command") as caught:
                    call()
                assert "zq" not in shown(caught.value)
    assert "does not know" in caplog.text
    assert "zq" not in caplog.text


@pytest.mark.parametrize("reply", [b"-ERR bad: zq\\xc3", b"-WRONGPASS zq", b"zq", b"+zq"])
def test_a_proxy_that_quotes_the_password_is_not_quoted(reply):
    with Proxy({"AUTH": reply + b"\r\n"}) as proxy, pytest.raises(OSError, match="pass") as caught:
        kr.RedisStore(f"redis://:zqé@{proxy.address}").fetch(["a"])
    assert "zq" not in shown(caught.value)


@pytest.mark.parametrize("url", ["db://me:zq /@\nzq@host/x", "db://host?password=zq &@zq"])
@pytest.mark.parametrize("chained", [False, True])
def test_the_error_of_another_store_loses_its_passwords(url, chained, caplog):
    class Failing:
        def fetch(self, keys, field, timeout_s):
            error = ConnectionError(f"no route to {url}")
            raise (RuntimeError("no route") if chained else error) from error if chained else None

    with (
        kr.Cache(Failing(), kr.Payload(1), policy=kr.EnrichmentPolicy(retries=0)) as cache,
        pytest.raises(OSError, match="no route") as caught,
    ):
        cache.read([1])
    assert "zq" not in shown(caught.value) + caplog.text


def test_sqlite_does_not_show_a_url():
    with pytest.raises(FileNotFoundError, match=r"use kr\.RedisStore") as caught:
        kr.SqliteStore("redis://:zq@127.0.0.1")
    assert_clean(shown(caught.value))
