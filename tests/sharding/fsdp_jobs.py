"""A model with tables, the ways to give it to FSDP2, and its twin in plain PyTorch."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import keyrow as kr
from tests.reference import contents

ROWS, BATCH = 16, 12
FIRST_ROWS = torch.randn(2, ROWS, 4, generator=torch.Generator().manual_seed(1))


def dense_layers():
    """No size divides evenly, and the last layer leaves all ranks but one an empty shard."""
    torch.manual_seed(0)
    return nn.Linear(4, 3), nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        transform, head = dense_layers()
        user, item = kr.Table(4, seed=1), kr.Table(4, seed=2)
        for table, rows in zip((user, item), FIRST_ROWS, strict=True):
            if not transform.weight.is_meta:
                table.write(torch.arange(ROWS), rows)
        features = {"user": kr.Feature(user), "item": kr.Feature(item, transform=transform)}
        self.emb, self.head = kr.Embeddings(features), head

    def forward(self, batch):
        return self.head(self.emb(batch).concat())


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(FIRST_ROWS.clone())
        self.transform, self.head = dense_layers()

    def forward(self, batch):
        user, item = self.rows[0, batch["user"]], self.rows[1, batch["item"]]
        return self.head(torch.cat([user, self.transform(item)], 1))


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])


def spread(model, layout, **options):
    size = dist.get_world_size()
    mesh = mesh_of(2, size // 2) if layout == "hsdp" else mesh_of(size)
    transform, head = model.emb.transform_item, model.head
    if layout == "ignoring":
        tables = [part for part in model.modules() if isinstance(part, kr.Table)]
        options["ignored_params"] = {p for table in tables for p in table.parameters()}
    units = {
        "layers": [transform, head],
        "mixed": [head[0]],
        "embeddings": [model.emb, head],
        "nested": [model.emb, head[0], model],
        "tables": [transform, head, model],
    }.get(layout, [model])
    for unit in units:
        fully_shard(unit, mesh=mesh, **options)
    return model


def new_job(layout=None, dense=torch.optim.Adam):
    model = spread(kr.shard(Model()), layout) if layout else kr.shard(Model())
    return job_of(model, dense)


def job_of(model, dense=torch.optim.Adam):
    both = kr.optim.Combined(kr.optim.Adagrad(model, lr=0.1), dense(model.parameters(), lr=0.01))
    return SimpleNamespace(model=model, optimizer=both)


def loss_of(model, step, rank=0, size=1):
    generator = torch.Generator().manual_seed(step)
    user, item = torch.randint(ROWS, (2, BATCH), generator=generator)[:, rank::size]
    return (model({"user": user, "item": item}).float() - 3).square().mean()


def backward(model, step):
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    loss_of(model, step, *place).backward()
    for parameter in model.parameters():
        if type(parameter.grad) is torch.Tensor and dist.is_initialized():
            dist.all_reduce(parameter.grad.div_(place[1]))


def train(job, steps, clip=lambda _: None):
    results = []
    for step in steps:
        backward(job.model, step)
        results.append(clip(job.model))
        job.optimizer.step()
        job.optimizer.zero_grad()
    return results


def weights_of(model):
    """All dense weights, and this rank's rows."""
    dense = [*model.emb.transform_item.state_dict().values(), *model.head.state_dict().values()]
    whole = [(t.full_tensor() if isinstance(t, DTensor) else t).clone() for t in dense]
    return whole, contents(model.emb.source_user), contents(model.emb.source_item)


def reference(steps, clip=lambda _: None, dense=torch.optim.Adam):
    """What `clip` gave at each step, and the weights."""
    model, results = Plain(), []
    layers = [*model.transform.parameters(), *model.head.parameters()]
    optimizers = torch.optim.Adagrad([model.rows], lr=0.1), dense(layers, lr=0.01)
    for step in range(steps):
        loss_of(model, step).backward()
        results.append(clip(model.parameters()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return results, (
        [p.detach() for p in layers],
        *(dict(enumerate(r)) for r in model.rows.tolist()),
    )


def assert_weights(by_rank, expected, tolerance=1e-5):
    tables = [{key: row for own in by_rank for key, row in own[n].items()} for n in (1, 2)]
    for dense, *_ in by_rank:
        torch.testing.assert_close((dense, *tables), expected, rtol=0, atol=tolerance)
