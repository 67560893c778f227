"""Requests in Criteo's layout: an `Encoder`, against a `Loader` that is built for each one."""

import json

import numpy as np
import torch

import keyrow as kr
from benchmarks import harness

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = {
    "label": kr.Float(),
    **dict.fromkeys(COUNTS, kr.Float(fill=0)),
    **dict.fromkeys(IDS, kr.Id()),
}
REQUESTS = 64


def request_of(rng: np.random.Generator, size: int) -> list[dict]:
    """A label, 13 counts of which a fifth are null, and 26 hexadecimal ids, decoded from JSON."""
    records = [
        {
            "label": int(rng.integers(2)),
            **{name: None if rng.random() < 0.2 else int(rng.integers(1000)) for name in COUNTS},
            **{name: f"{rng.integers(2**32):08x}" for name in IDS},
        }
        for _ in range(size)
    ]
    return json.loads(json.dumps(records))


def through_a_loader(records: list[dict]) -> dict:
    """Without its threads, which one batch would only wait for."""
    table = {name: [record[name] for record in records] for name in COLUMNS}
    [batch] = kr.Loader(table, columns=COLUMNS, batch_size=len(records), prefetch=0)
    return batch


def main() -> None:
    print(harness.describe_machine("pyarrow"), "\n")
    rng, encode, results = np.random.default_rng(0), kr.Encoder(COLUMNS), []
    for size in 1, 100:
        requests = [request_of(rng, size) for _ in range(REQUESTS)]
        for records in requests:
            torch.testing.assert_close(encode(records), through_a_loader(records), rtol=0, atol=0)
        contenders = {
            "encoder": lambda step: encode(requests[step % REQUESTS]),
            "loader": lambda step: through_a_loader(requests[step % REQUESTS]),
        }
        ours, theirs = harness.alternate(contenders, blocks=20, steps=20).values()
        results.append([size, f"{ours * 1e6:,.0f}", f"{theirs * 1e6:,.0f}", f"{theirs / ours:.1f}"])
    harness.print_table(["Records", "Encoder µs", "A Loader for each µs", "Times as fast"], results)


if __name__ == "__main__":
    main()
