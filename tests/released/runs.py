"""Seeded training runs, written against the public API of 0.1."""

from functools import partial

import torch
from torch import nn

import keyrow as kr

OPTIMIZERS = {
    "SGD": partial(kr.optim.SGD, lr=0.05),
    "momentum": partial(kr.optim.SGD, lr=0.02, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "Nesterov": partial(kr.optim.SGD, lr=0.02, momentum=0.8, nesterov=True),
    "Adagrad": partial(kr.optim.Adagrad, lr=0.05, lr_decay=0.1, initial_accumulator_value=0.1),
    "RowwiseAdagrad": partial(kr.optim.RowwiseAdagrad, lr=0.05, weight_decay=0.01),
    "Adam": partial(kr.optim.Adam, lr=0.02, weight_decay=0.01),
    "AdamW": partial(kr.optim.AdamW, lr=0.02, weight_decay=0.1, maximize=True),
}
POOLS = ["sum", "mean", "weighted_mean", "sqrtn", "max", "tile", None]


def draw(step, bags=24, ids=60, weighted=False):
    """Small ids are the popular ones, and some bags are empty."""
    random = partial(torch.rand, generator=torch.Generator().manual_seed(step))
    lengths = (random(bags) * 6).long()
    count = int(lengths.sum())
    values, one = ((random(n) * random(n) * ids).long() * 7919 - 50_000 for n in (count, bags))
    weights = random(count) + 0.5 if weighted else None
    return {"bag": kr.Ragged.from_lengths(values, lengths, weights), "one": one}


def loss_of(vectors):
    """Gradients have one sign. Adam would blow up the rounding of a sum that cancels."""
    loss = 0
    for out in vectors.values():
        out = out.values if isinstance(out, kr.Ragged) else out
        target = 2 + torch.arange(out.numel()).view(out.shape) % 7 / 4
        loss = loss + (out - target).square().sum() / len(out)
    return loss


def train(model, optimizers, steps=range(6), accumulate=1, clip=None, **batch):
    for step in steps:
        for part in range(accumulate):
            loss_of(model(draw(step * accumulate + part, **batch))).backward()
        if clip:
            kr.optim.clip_grad_norm_(model, *clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def summary(model):
    """Of each table a sample of rows, and figures to which every id and every row contributes."""
    result = {}
    for name, part in model.named_modules():
        if isinstance(part, kr.Table):
            ids = part.ids().sort().values
            rows = part.read(ids)[0]
            result[name] = {
                "ids": [len(ids), sum(number**3 for number in ids.tolist()) % 2**61],
                "rows": rows[:: len(ids) // 8 + 1].clone(),
                "mean": rows.double().mean(0).float(),
                "stats": {key: n for key, n in part.stats().items() if "bytes" not in key},
            }
        elif isinstance(part, nn.Linear):
            result[name] = part.weight.detach().clone()
    return result


def feature(source, pool="sum", **options):
    tile = {"length": 3, "keep": "last"} if pool == "tile" else {}
    return kr.Feature(source, pool=pool, column="bag", **tile, **options)


def widths(**options):
    features = {f"bag{dim}": feature(kr.Table(dim, **options)) for dim in (3, 16, 64)}
    return {**features, "one": kr.Feature(kr.Table(16, **options))}


def pools():
    return {str(pool): feature(kr.Table(5), pool) for pool in POOLS}


def shared():
    table = kr.Table(16)
    return {"one": kr.Feature(table), **{str(pool): feature(table, pool) for pool in POOLS}}


def transforms():
    table, linear = kr.Table(8), nn.Linear(8, 4)
    nn.init.uniform_(linear.weight, 0.1, 0.4)
    return {"one": kr.Feature(table), "mean": feature(table, "mean", transform=linear)}


def first_values():
    teacher = kr.Table(4, init=0.3)
    teacher(draw(0)["one"])
    inits = {"normal": kr.Normal(0.1), "bound": 0.2, "source": teacher.requires_grad_(False)}
    return {name: feature(kr.Table(4, init=init, seed=7)) for name, init in inits.items()}


def run(features, optimizer="Adagrad", **training):
    torch.manual_seed(1)
    model = kr.Embeddings(features())
    optimizers = [OPTIMIZERS[optimizer](model), torch.optim.SGD(model.parameters(), lr=0.01)]
    return summary(train(model, optimizers, **training))


def limited(**options):
    return partial(run, partial(widths, **options), "RowwiseAdagrad", steps=range(20), ids=400)


RUNS = {
    **{name: partial(run, widths, name) for name in OPTIMIZERS},
    "pools": partial(run, pools, "SGD"),
    "weights": partial(run, pools, "SGD", weighted=True),
    "shared table": partial(run, shared, weighted=True),
    "transform": partial(run, transforms),
    "first values": partial(run, first_values),
    "accumulation": partial(run, widths, "Adam", accumulate=3),
    "clipping": partial(run, transforms, "SGD", clip=(0.5,)),
    "clipping the largest": partial(run, shared, "SGD", clip=(0.1, float("inf"))),
    "LRU": limited(capacity=100),
    "LFU": limited(capacity=100, evict="lfu"),
    "full table": limited(capacity=20),
    "expiry": limited(ttl_steps=3),
    "admission": limited(admit_after=3, max_waiting=100),
    "all limits": limited(capacity=60, evict="lfu", ttl_steps=5, admit_after=2),
    # One table has nearly all of the work, so that threads must share it.
    "split among threads": partial(
        run,
        lambda: {"bag": feature(kr.Table(16))},
        "RowwiseAdagrad",
        steps=range(3),
        bags=40_000,
        ids=100_000,
    ),
}


def limited_job(seed):
    """A model with every policy, and its optimizers: one of each kind."""
    torch.manual_seed(seed)
    features = {
        "SGD": feature(kr.Table(3, ttl_steps=3), "mean"),
        "momentum": feature(kr.Table(4, capacity=70)),
        "Adagrad": feature(kr.Table(4, capacity=70, evict="lfu"), "max"),
        "RowwiseAdagrad": feature(kr.Table(8, admit_after=3, max_waiting=50)),
        "Adam": feature(kr.Table(4, capacity=50, ttl_steps=4, admit_after=2), "sqrtn"),
        "AdamW": feature(kr.Table(2), transform=nn.Linear(2, 1)),
    }
    model = kr.Embeddings(features)
    optimizers = [OPTIMIZERS[name](each.source) for name, each in features.items()]
    return model, [*optimizers, torch.optim.Adam(model.parameters())]
