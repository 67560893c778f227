"""Train, publish the rows that changed, and serve the model with a cache in the table's place.

    python examples/publish_and_serve.py [redis://...]

The data are made up: even items get clicks.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import keyrow as kr


class Model(nn.Module):
    def __init__(self, items: kr.Source) -> None:
        super().__init__()
        self.embeddings, self.head = kr.Embeddings({"item": kr.Feature(items)}), nn.Linear(8, 1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.head(self.embeddings(batch).concat())[:, 0]


def main(folder: Path, url: str | None = None) -> None:
    torch.manual_seed(0)
    key = "example:item:{id}"
    store = kr.RedisStore(url, key=key) if url else kr.SqliteStore(folder / "items.db", key=key)
    trainer = Model(table := kr.Table(8, ttl_steps=60))
    optimizers = kr.optim.Adagrad(trainer, lr=0.3), torch.optim.Adam(trainer.parameters(), lr=0.03)
    version = None
    for hour in range(3):  # the catalogue moves on, and items that nobody sees expire
        for items in torch.randint(1000, (50, 256)) + 500 * hour:
            clicks = (items % 2 == 0).float()
            nn.functional.binary_cross_entropy_with_logits(
                trainer({"item": items}), clicks
            ).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        version = kr.publish(table, store, since=version)
        kr.save(
            folder / "checkpoint", trainer, optimizers=optimizers, extra=version, incremental=True
        )

    with kr.Cache(store, kr.Payload(8)) as cache:
        server = Model(cache).eval()
        kr.load(folder / "checkpoint", server)  # the head; the rows come from the store
        batch = {"item": torch.arange(1000, 2000)}
        scores = server(batch)
        print(f"Item 0 has expired from the store: {not cache.read([0])[1].item()}")
    print(f"The server equals the trainer: {scores.equal(trainer.eval()(batch))}")
    print(f"AUC: {kr.metrics.auc(scores, batch['item'] % 2 == 0):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
