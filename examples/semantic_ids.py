"""Feed semantic ids from a store into a trainable table.

A store maps each item to its three codes. The model never sees an item's own id, only its codes,
so it can score items that it was not trained on.

    python examples/semantic_ids.py Office_Products.index.json [redis://...]

The file is one of MiniOneRec's (arXiv:2510.24431), whose entries look like
`"7": ["<a_210>", "<b_231>", "<c_0>"]`. It has no clicks, so the labels here are made up.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

import keyrow as kr


def main(folder: Path, index: str, url: str | None = None) -> None:
    torch.manual_seed(0)
    tokens = json.loads(Path(index).read_text())
    items = kr.to_ids(list(tokens))
    codes = torch.tensor([[int(token[3:-1]) for token in own] for own in tokens.values()])
    labels = (torch.randn(256)[codes[:, 0]] + 0.5 * torch.randn(256)[codes[:, 1]] > 0).float()

    key = "example:codes:{id}"
    store = kr.RedisStore(url, key=key) if url else kr.SqliteStore(folder / "codes.db", key=key)
    payload = kr.Payload(3, dtype=torch.int64, format="thrift")
    kr.publish(kr.MappedTable.create(folder / "codes", items, codes), store, payload)

    model = kr.Embeddings({"codes": kr.Feature(kr.Table(1))})
    optimizer = kr.optim.Adagrad(model, lr=0.3)
    train, test = torch.randperm(len(items)).tensor_split([len(items) * 4 // 5])
    with kr.Cache(store, payload) as cache:

        def score(answer: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            return model({"codes": kr.Ragged.from_codes(*answer)}).concat()[:, 0]

        for _ in range(10):
            for rows in train[torch.randperm(len(train))].split(256):
                # Never waits: an item whose codes have not arrived yet is an empty bag.
                scores = score(cache.lookup(items[rows]))
                torch.nn.functional.binary_cross_entropy_with_logits(
                    scores, labels[rows]
                ).backward()
                optimizer.step()
            cache.wait()
        model.eval()
        auc = kr.metrics.auc(score(cache.read(items[test])), labels[test])
        print(cache.stats())
    print(f"AUC on items never trained on: {auc:.3f}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
