"""A small training job that uses everything a checkpoint holds."""

import itertools

import numpy as np
import torch
from torch import nn

import keyrow as kr
from tests.reference import contents

LIMITS = {"capacity": 12, "evict": "lfu", "admit_after": 2, "ttl_steps": 4}


class Job:
    def __init__(self, optimizer="Adam", device="cpu", dim=3, limits=LIMITS, **settings):
        random = np.random.default_rng(0)
        data = {"user": random.integers(30, size=40), "item": random.integers(-9, 9, (40, 2))}
        self.users, self.items = kr.Table(dim, **limits), kr.Table(2)
        emb = kr.Embeddings({"user": kr.Feature(self.users), "item": kr.Feature(self.items)})
        head = nn.Sequential(nn.BatchNorm1d(dim + 2), nn.Dropout(0.3), nn.Linear(dim + 2, 1))
        self.model = nn.ModuleDict({"emb": emb, "head": head}).to(device)
        sparse = getattr(kr.optim, optimizer)(emb, lr=0.1, **settings)
        self.optimizers = [sparse, torch.optim.AdamW(head.parameters(), lr=0.1)]
        columns = {"user": kr.Id(), "item": kr.IdList()}
        self.loader = kr.Loader(data, columns=columns, batch_size=8, shuffle=True, prefetch=0)
        self._batches = (batch for _ in itertools.count() for batch in self.loader)

    def train(self, steps):
        for batch in itertools.islice(self._batches, steps):
            (self.model.head(self.model.emb(batch).concat()) - 1).square().mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def save(self, path, **options):
        kr.save(path, self.model, optimizers=self.optimizers, loader=self.loader, **options)
        return self

    def load(self, path):
        self.extra = kr.load(path, self.model, optimizers=self.optimizers, loader=self.loader)
        return self

    def state(self):
        dense = {name: value.tolist() for name, value in self.model.head.state_dict().items()}
        counts = {name: count for name, count in self.users.stats().items() if name != "bytes"}
        return contents(self.users), contents(self.items), counts, dense
