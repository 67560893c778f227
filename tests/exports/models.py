"""Models to export, and what a served one must answer."""

import copy

import torch
from torch import nn

import keyrow as kr
from tests.reference import POOLS

IDS = torch.arange(-4, 60)
BATCH = {
    "user": IDS[::8],
    "items": kr.Ragged(IDS, torch.tensor([0, 0, 9, 10, 30, 30, 41, 50, 64])),
}


class Ranker(nn.Module):
    """Its users are evicted and expire, and two features share its items."""

    def __init__(self):
        super().__init__()
        self.users, items = kr.Table(3, capacity=20, ttl_steps=6), kr.Table(16, init=1.0)
        self.emb = kr.Embeddings(
            {
                "user": kr.Feature(self.users),
                "items": kr.Feature(items, pool="mean"),
                "best": kr.Feature(items, pool="max", column="items"),
            }
        )
        self.head = nn.Sequential(nn.BatchNorm1d(35), nn.Dropout(0.3), nn.Linear(35, 2))

    def forward(self, batch):
        return self.head(self.emb(batch).concat())


class Trainer:
    def __init__(self, model=None):
        self.model = Ranker() if model is None else model
        self.optimizers = [
            kr.optim.Adagrad(self.model, lr=0.1),
            torch.optim.Adam(self.model.head.parameters(), lr=0.1),
        ]

    def train(self, steps=1):
        for _ in range(steps):
            batch = {"user": torch.randint(60, (8,)), "items": torch.randint(-4, 60, (8, 2))}
            (self.model(batch) - 1).square().mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def export(self, path, **options):
        """Gives the version's number, and what it must answer for `BATCH`."""
        return kr.export(path, self.model, **options), evaluated(self.model, BATCH)


def evaluated(model, batch):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(batch)


def every_pool(table):
    features = {pool: kr.Feature(table, pool=pool, column="bags") for pool in POOLS}
    features["tile"] = kr.Feature(table, pool="tile", length=3, keep="last", column="bags")
    features["rows"] = kr.Feature(table, pool=None, column="bags")
    features["transformed"] = kr.Feature(table, column="bags", transform=nn.Linear(table.dim, 2))
    return kr.Embeddings(features)


def is_delta(folder, number):
    return any(folder.glob(f"delta-{number:06d}-*"))


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
