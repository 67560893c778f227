"""Train a model that spills beside one that does not."""

import torch

import keyrow as kr
from keyrow.tables import prefetching
from tests.exports.models import every_pool


def prefetched(embeddings, batch):
    """Prefetch, and wait for it. One thread does all prefetches, in their order."""
    embeddings.prefetch(batch)
    prefetching.prefetch({}).result()


def batch_of(seed, ids=60, size=12):
    values = torch.randint(ids, (size,), generator=torch.Generator().manual_seed(seed))
    return {"bags": kr.Ragged.from_lengths(values, [size - 4, 0, 4], torch.linspace(1, 2, size))}


class Job:
    """Every pool over one table."""

    def __init__(self, optimizer="Adagrad", device="cpu", dim=5, **options):
        torch.manual_seed(0)
        self.table = kr.Table(dim, init=1.0, **options)
        self.model = every_pool(self.table).to(device)
        self.optimizer = getattr(kr.optim, optimizer)(self.model, lr=0.1)

    def loss(self, batch):
        out = self.model(batch)
        return out.concat().sin().sum() + out["tile"].sum() + out["rows"].values.square().sum()

    def train(self, *batches):
        for batch in batches:
            self.loss(batch).backward()
            self.optimizer.step()
        return self

    def state(self):
        state = self.table.state_dict()
        return {name: tensor.tolist() for name, tensor in state.items() if name != "header"}
