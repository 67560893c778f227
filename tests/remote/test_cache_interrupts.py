"""A signal at any moment leaves a cache that answers rightly, in any thread."""

import signal
import threading

import pytest

import keyrow as kr
from tests.faults import at_every_moment, finishes, signalled_at
from tests.remote.stores import DictStore, GatedStore, raw

IDS = list(range(8))


def in_a_pause(cache):
    with cache.paused():
        cache.lookup(IDS)


CALLS = {
    "lookup": lambda cache: cache.lookup(IDS),
    "read": lambda cache: cache.read(IDS),
    "invalidate": lambda cache: cache.invalidate(IDS),
    "wait": lambda cache: (cache.prefetch(IDS), cache.wait()),
    "paused": in_a_pause,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("way", ["Ctrl-C", "a handler that reads"])
def test_a_signal_leaves_the_cache_whole(call, way):
    store = DictStore({str(key): raw(key) for key in IDS})

    def trial(moment):
        def check(*_):
            assert cache.read(IDS)[0].flatten().tolist() == IDS

        def fill_in_the_background():
            cache.invalidate(IDS)
            cache.prefetch(IDS)
            cache.wait()
            assert cache.lookup(IDS)[0].flatten().tolist() == IDS

        with kr.Cache(store, kr.Payload(1), capacity=8) as cache:
            cache.read(IDS[:3])
            handlers = [check] * (way != "Ctrl-C")
            was_signalled = signalled_at(moment, lambda: CALLS[call](cache), *handlers)
            assert finishes(check)
            assert finishes(fill_in_the_background)
        return was_signalled

    at_every_moment(trial, step=3)


@pytest.mark.parametrize("call", ["read", "wait"])
def test_ctrl_c_ends_a_wait_for_the_store(call):
    store, policy = GatedStore(), kr.EnrichmentPolicy(timeout_ms=600_000)
    with kr.Cache(store, kr.Payload(1), policy=policy) as cache:
        gates = []

        def interrupt():
            gates.append(store.next_gate())
            signal.raise_signal(signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            CALLS[call](cache)
        assert not cache.stats()["errors"]
        store.let_all_through()
        gates[0].set()
        assert cache.read(IDS)[0].flatten().tolist() == IDS
