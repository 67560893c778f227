"""A cache on a real Redis server: filling, hits, and a training step with the server frozen."""

import signal
import statistics
import time

import numpy as np
import torch

import keyrow as kr
from benchmarks import harness
from tests.servers import Server

ROWS, WIDTH, KEY = 300_000, 64, "item:{id}"


def cold_fill(server: Server, ids: torch.Tensor, rows: torch.Tensor) -> None:
    def plain_loop():
        for batch in ids.split(1000):
            values = server.client.mget([f"item:{key}" for key in batch.tolist()])
        assert values[-1] == rows[-1].numpy().tobytes()

    def fill(policy):
        with kr.Cache(
            kr.RedisStore(server.url, key=KEY), kr.Payload(WIDTH), policy=policy
        ) as cache:
            cache.prefetch(ids)
            cache.wait()
            assert len(cache) == ROWS
            assert cache.lookup(ids[::997])[0].equal(rows[::997])

    sides = {
        "A plain loop of MGETs of 1,000, which decodes and keeps nothing": lambda _: plain_loop(),
        "A cache with the default policy": lambda _: fill(None),
        "A cache with `batch_size=1000`": lambda _: fill(kr.EnrichmentPolicy(batch_size=1000)),
    }
    times = harness.alternate(sides, blocks=9, steps=1)
    plain = next(iter(times.values()))
    harness.print_table(
        ["Cold fill", "Ids/s", "Ratio"],
        [[n, f"{ROWS / t:,.0f}", f"{plain / t:.2f}"] for n, t in times.items()],
    )


def hits(cache: kr.Cache, ids: torch.Tensor, rows: torch.Tensor) -> None:
    results = []
    for size in 4096, 81_920:
        picks = torch.randint(ROWS, (66, size))
        asked = list(ids[picks])
        sides = {
            "ours": lambda n: cache.lookup(asked[n])[0],
            "theirs": lambda n: rows.index_select(0, picks[n]),
        }
        assert sides["ours"](0).equal(sides["theirs"](0))
        ours, theirs = harness.alternate(sides).values()
        results.append(
            [f"{size:,}", f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{ours / theirs:.2f}"]
        )
    harness.print_table(
        ["Ids that hit", "`lookup` ms", "`index_select` ms", "Time over its"], results
    )


def frozen(server: Server, warm: kr.Cache, ids: torch.Tensor) -> None:
    """The cold cache misses every id of every step, while its requests time out."""
    policy = kr.EnrichmentPolicy(timeout_ms=200)
    cold = kr.Cache(kr.RedisStore(server.url, key=KEY), kr.Payload(WIDTH), policy=policy)
    head = torch.nn.Sequential(
        torch.nn.Linear(2 * WIDTH, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
    )
    table, times = kr.Table(WIDTH), {"warm": [], "frozen": []}
    optimizers = kr.optim.RowwiseAdagrad(table), torch.optim.SGD(head.parameters(), lr=1e-3)
    table(ids)
    server.process.send_signal(signal.SIGSTOP)
    for _ in range(20):
        for name, cache in ("warm", warm), ("frozen", cold):
            emb = kr.Embeddings(
                {"item": kr.Feature(table), "side": kr.Feature(cache, column="item")}
            )
            for batch in ids[torch.randint(ROWS, (100, 4096))]:
                start = time.perf_counter()
                head(emb({"item": batch}).concat()).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                times[name].append(time.perf_counter() - start)
    assert cold.stats()["timeouts"]
    cold.close()
    harness.print_table(
        ["Training step", "Median ms", "p99 ms"],
        [
            [name, f"{statistics.median(own) * 1e3:.2f}", f"{np.percentile(own, 99) * 1e3:.2f}"]
            for name, own in times.items()
        ],
    )


def main() -> None:
    print(harness.describe_machine("redis", "hiredis"))
    ids, rows = torch.randint(2**62, (ROWS,)), torch.randn(ROWS, WIDTH)
    table = kr.Table(WIDTH)
    table.write(ids, rows)
    with Server() as server:
        print(f"Redis {server.client.info()['redis_version']} on loopback\n")
        kr.publish(table, store := kr.RedisStore(server.url, key=KEY))
        cold_fill(server, ids, rows)
        with kr.Cache(store, kr.Payload(WIDTH)) as cache:
            cache.read(ids)
            print()
            hits(cache, ids, rows)
            print()
            frozen(server, cache, ids)


if __name__ == "__main__":
    main()
