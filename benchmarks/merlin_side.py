"""Merlin's side of `join.py`, which starts it. Each line of input asks for one epoch."""

import sys
import time
import warnings

import numpy as np

warnings.simplefilter("ignore")  # about GPU libraries that it would like to have


def main(folder: str, ratings: str, batch_size: str) -> None:
    from merlin.dataloader.ops.embeddings import EmbeddingOperator
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    join = EmbeddingOperator(
        f"{folder}/rows.npy",
        lookup_key="item",
        embedding_name="features",
        id_lookup_table=np.load(f"{folder}/ids.npy"),
        mmap=True,
    )
    data = Dataset(ratings, engine="parquet", cpu=True)
    loader = Loader(data, int(batch_size), shuffle=True, transforms=[join], device="cpu")
    for line in sys.stdin:
        check, start, rows = int(line), time.perf_counter(), 0
        for batch, _ in loader:
            rows += len(batch["features"])
            assert not check or (batch["features"][:, [0, -1]] == batch["item"][:, None]).all()
        print(rows / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
