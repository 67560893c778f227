"""Each message that docs/errors.md quotes comes, in those words, from the mistake it describes."""

import builtins
import os
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import keyrow as kr
from tests import ranks

PAGE = (Path(__file__).parents[1] / "docs/errors.md").read_text()
MESSAGES, CLASSES = PAGE.split("## Error classes")
CAUSES = dict(re.findall(r"^\| `(.+?)` \| (.+?) \|", MESSAGES, re.M))
IDS = torch.tensor([1, 2])


def read_cell(cell, column, name="value"):
    Path("log.csv").write_bytes(f"user,value\nann,{cell}\n".encode("cp1252"))
    list(kr.Loader("log.csv", columns={name: column}, batch_size=1))


def loader_of(values, batch_size=1):
    return kr.Loader({"user": values}, columns={"user": kr.Id()}, batch_size=batch_size)


def model_of(**dims):
    return kr.Embeddings({name: kr.Feature(kr.Table(dim)) for name, dim in dims.items()})


def trainable():
    table = kr.Table(4)
    return table, kr.optim.SGD(table)


def step_in_eval_mode():
    table, optimizer = trainable()
    nn.Sequential(table, nn.Linear(4, 1)).eval()(IDS).sum().backward()
    optimizer.step()


def never_step():
    table, _optimizer = trainable()
    for _ in range(300):
        table(IDS).sum().backward()


def scale_gradients():
    (table, optimizer), scaler = trainable(), torch.amp.GradScaler("cpu")
    scaler.scale(table(IDS).sum()).backward()
    scaler.step(optimizer)


def checkpoint_activations():
    table, _optimizer = trainable()
    checkpoint(lambda ids: table(ids).square(), IDS, use_reentrant=False).sum().backward()


def save_before_the_step():
    table, _optimizer = trainable()
    table(IDS).sum().backward()
    table.zero_grad()
    kr.save("checkpoint", table)


def save_a_scheduler():
    table, optimizer = trainable()
    kr.save("checkpoint", table, optimizers=[torch.optim.lr_scheduler.StepLR(optimizer, 1)])


def save_and_load(saved, model, **job):
    kr.save("checkpoint", saved)
    kr.load("checkpoint", model, **job)


def load_too_many_rows():
    (table := kr.Table(4))(IDS)
    save_and_load(table, kr.Table(4, capacity=1))


def load_an_unsaved_optimizer():
    table, optimizer = trainable()
    save_and_load(table, table, optimizers=[optimizer])


def resume_with(other_loader):
    next(iter(loader := loader_of([1, 2, 3])))
    kr.save("checkpoint", kr.Table(4), loader=loader)
    kr.load("checkpoint", kr.Table(4), loader=other_loader)


def load_a_cut_file():
    kr.save("checkpoint", kr.Table(4))
    os.truncate(next(Path("checkpoint").rglob("*.safetensors")), 100)
    kr.load("checkpoint", kr.Table(4))


def serve(model, write=kr.export):
    write("folder", model_of(user=4))
    return kr.Served("folder", model)


def encode(request):
    kr.Encoder({"user": kr.Id(), "click": kr.Float()})(request)


def step_without_sharding():
    table, optimizer = trainable()
    table(IDS).sum().backward()
    return said_by(optimizer.step)


def save_on_rank_0_alone(folder):
    table = kr.shard(kr.Table(4))
    return said_by(lambda: kr.save(folder, table) if dist.get_rank() == 0 else table(IDS))


def lose_rank_1():
    table = kr.shard(kr.Table(4))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    return said_by(lambda: table(IDS))


ONLY_TILES = {"user": kr.Feature(kr.Table(4, seed=0), pool="tile", length=2)}
MISTAKES = {
    "no file matches": lambda: kr.Loader("logs/*.csv", columns={"user": kr.Id()}, batch_size=1),
    "with the brackets": lambda: read_cell("1", kr.Id),
    "has no column": lambda: read_cell("1", kr.Id(), name="song"),
    "the value is blank, null or NaN": lambda: read_cell("", kr.Float()),
    "is not a number": lambda: read_cell("jazz", kr.Float()),
    "looks like a list": lambda: read_cell("jazz|rock", kr.IdList()),
    "it holds lists": lambda: list(loader_of([[1, 2]])),
    "cells, but there are": lambda: read_cell("jazz,rock", kr.Id()),
    "may have a decimal mark or a thousands mark": lambda: read_cell('"1,234"', kr.Float()),
    "is a date in a local format": lambda: read_cell("03/04/2024", kr.Int()),
    "is not a whole number, so it cannot be an id": lambda: list(loader_of([1.5])),
    "may have lost digits": lambda: list(loader_of([2.0**60])),
    "was saved in exponent notation": lambda: read_cell("1.23457E+15", kr.Id()),
    "is not UTF-8, so it is read as Windows-1252": lambda: read_cell("café", kr.Id()),
    "takes 2 positional arguments but 3 were given": lambda: kr.Table(1000, 16),
    "has no attribute 'weight'": lambda: kr.Table(4).weight,
    "init must be a number, a keyrow.Normal or a Source": lambda: kr.Table(4, init=torch.eye(4)),
    "features must map strings to Features": lambda: kr.Embeddings({"user": kr.Table(4)}),
    "but there are only": lambda: model_of(user=4)({"song": IDS}),
    "must be a tensor of ids or a Ragged": lambda: model_of(user=4)({"user": ["ann"]}),
    "must be an integer tensor": lambda: model_of(user=4)({"user": IDS.float()}),
    "have different batch sizes": lambda: model_of(a=4, b=4)({"a": IDS[:1], "b": IDS}),
    "B bags take B + 1 offsets": lambda: kr.Ragged(IDS, torch.tensor([0, 1])),
    "not Vectors": lambda: nn.Linear(4, 1)(model_of(user=4)({"user": IDS})),
    "there is nothing to concatenate": lambda: kr.Embeddings(ONLY_TILES)({"user": IDS}).concat(),
    "default_collate: batch must contain": lambda: list(
        torch.utils.data.DataLoader([{"tags": kr.Ragged.from_lists([[1]])}])
    ),
    "no keyrow optimizer trains it": lambda: kr.Table(4)(IDS).sum().backward(),
    "keyrow.optim takes modules": lambda: kr.optim.SGD(kr.Table(4).parameters()),
    "there is no keyrow.Table in the module": lambda: kr.optim.SGD(nn.Linear(4, 1)),
    "since every lookup was in eval mode": step_in_eval_mode,
    "without a step of a keyrow optimizer": never_step,
    "GradScaler cannot unscale": scale_gradients,
    "a table was looked up during backward": checkpoint_activations,
    "AveragedModel cannot average the rows": lambda: torch.optim.swa_utils.AveragedModel(
        model_of(user=4)
    ),
    "is read-only since share_memory()": lambda: kr.Table(4).share_memory()(IDS),
    "cannot sample from an empty table": lambda: kr.Table(4).sample(1),
    "labels must be 0 or 1": lambda: kr.metrics.auc([0.1, 0.2], [3, 5]),
    "which is out of the range": lambda: kr.ops.scatter_sum(torch.ones(2), IDS, 0),
    "with gradients pending": save_before_the_step,
    "holds only JSON values and plain tensors": lambda: kr.save(
        "checkpoint", kr.Table(4), extra=np.ones(2)
    ),
    "optimizers must hold optimizers": save_a_scheduler,
    "there is no finished checkpoint": lambda: kr.load("checkpoint", kr.Table(4)),
    "that the checkpoint lacks": lambda: save_and_load(model_of(a=4), model_of(a=4, b=4)),
    "that the model lacks": lambda: save_and_load(model_of(a=4, b=4), model_of(a=4)),
    "its rows have width": lambda: save_and_load(model_of(a=4), model_of(a=8)),
    "more than the capacity of": load_too_many_rows,
    "the checkpoint has no optimizer like": load_an_unsaved_optimizer,
    "the loader's state was saved for other files": lambda: resume_with(loader_of([4, 5])),
    "change that only between epochs": lambda: resume_with(loader_of([1, 2, 3], batch_size=2)),
    "were saved in the order": lambda: save_and_load(model_of(a=4, b=4), model_of(b=4, a=4)),
    "is damaged": load_a_cut_file,
    "there is no export at": lambda: serve(model_of(user=4), write=kr.save),
    "that the export lacks": lambda: serve(model_of(user=4, song=4)),
    "has no field": lambda: encode([{"user": "ann"}]),
    "Put one record in a list": lambda: encode({"user": "ann", "click": 1}),
    "a Served cannot be copied or pickled": lambda: pickle.dumps(serve(model_of(user=4))),
    "torch.export cannot trace keyrow's kernels": lambda: torch.export.export(
        model_of(user=4), ({"user": IDS},), strict=False
    ),
}
# These give what rank 0 was told.
ON_RANKS = {
    "is trained on several ranks without being sharded": lambda: ranks.run(
        2, step_without_sharding
    ),
    "are at different calls": lambda: ranks.run(
        2, save_on_rank_0_alone, Path("checkpoint").absolute(), fresh=True
    ),
    "another rank has died, or did not make the same call in time": lambda: ranks.outcomes(
        2, lose_rank_1, fresh=True
    ),
}


def said_by(mistake):
    """Whether it only warned, and the words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            mistake()
        except Exception as error:
            return False, str(error)
    return True, "\n".join(str(warning.message) for warning in caught)


def test_every_quoted_message_is_provoked():
    assert list(CAUSES) == [*MISTAKES, *ON_RANKS]


@pytest.mark.parametrize("words", CAUSES)
def test_the_mistake_gives_the_quoted_words(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_warning, message = said_by(MISTAKES[words]) if words in MISTAKES else ON_RANKS[words]()[0]
    assert words in message
    assert is_warning == CAUSES[words].startswith("A warning")


@pytest.mark.parametrize("words", ["with gradients pending", "more than the capacity of"])
def test_a_table_that_is_the_whole_model_gets_no_empty_name(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert re.search("the table (cannot|of)", said_by(MISTAKES[words])[1])


def test_another_width_is_told_the_way_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "use keyrow.warm_start" in said_by(MISTAKES["its rows have width"])[1]


def test_the_table_of_classes_is_complete_and_true():
    listed = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", CLASSES, re.M))
    classes = {name: own for name, own in vars(kr.errors).items() if name.endswith("Error")}
    assert {*listed, "KeyrowError"} == set(classes)
    for name, bases in listed.items():
        named = {classes.get(base) or getattr(builtins, base) for base in re.findall(r"\w+", bases)}
        assert set(classes[name].__bases__) - {kr.KeyrowError} == named
