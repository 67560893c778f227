"""A model whose features can be added, dropped, shared and reordered.

`python -m tests.checkpoint.changing FOLDER [--wrapped]` made the fixtures `checkpoint-v1-aliases`
and, with release 0.1 and `--wrapped`, `checkpoint-v1-wrappers`.
"""

import sys

import torch
from torch import nn

import keyrow as kr
from tests.reference import contents


class Model(nn.Module):
    """`features` maps names to labels, and those with one label share a table and a transform."""

    def __init__(self, features, dims=None, **limits):
        super().__init__()
        dims = dict.fromkeys(features.values(), 2) | (dims or {})
        self.__dict__["tables"] = tables = {k: kr.Table(dim, **limits) for k, dim in dims.items()}
        self.__dict__["transforms"] = {k: nn.Linear(dim, 2, bias=False) for k, dim in dims.items()}
        self.emb = kr.Embeddings(
            {n: kr.Feature(tables[k], transform=self.transforms[k]) for n, k in features.items()}
        )
        self.head = nn.Linear(2, 1)

    def forward(self, step):
        """The order of the features makes no difference to this."""
        ids = {name: torch.arange(4) * ord(name[0]) % 7 + step for name in self.emb.features}
        out = self.emb(ids)
        return self.head(sum(out[name] for name in sorted(out)))

    def by_feature(self):
        return {
            name: (contents(f.source), f.transform.weight.tolist())
            for name, f in self.emb.features.items()
        }


def optimizers_of(model, lr=0.1):
    return [kr.optim.Adagrad(model, lr=lr), torch.optim.Adam(model.parameters(), lr=lr)]


def train(model, optimizers, steps=range(3)):
    for step in steps:
        (model(step) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    return model


def saved(folder, features, **options):
    """A model that was trained and saved, and its optimizers."""
    optimizers = optimizers_of(model := Model(features, **options))
    kr.save(folder, train(model, optimizers), optimizers=optimizers)
    return model, optimizers


def wrapped(optimizers, kinds):
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    wrappers = {"accelerate": Accelerator(cpu=True).prepare, "lightning": LightningOptimizer}
    return [wrappers[kind](each) for kind, each in zip(kinds, optimizers, strict=True)]


FIXTURE_FEATURES = {"a": "shared", "b": "shared", "c": "own"}

if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model(FIXTURE_FEATURES)
    given = optimizers = optimizers_of(model)
    if "--wrapped" in sys.argv:
        given = wrapped(optimizers, ["lightning", "accelerate"])
    kr.save(sys.argv[1], train(model, optimizers), optimizers=given)
    # What three more steps must give.
    train(model, optimizers, range(3, 6))
    print(model.eval()(3).view(-1).tolist())
