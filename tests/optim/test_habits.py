"""Habits from `nn.Embedding` work with tables, or are met with a word."""

import copy
import warnings
from itertools import permutations
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import nn

import keyrow as kr
from keyrow.tables import missing_steps
from tests import ranks
from tests.reference import assert_near

IDS, ROWS = torch.tensor([0, 2, 2]), torch.arange(12.0).view(3, 4) / 4 - 1


def new_table():
    (table := kr.Table(4)).write(torch.arange(3), ROWS)
    return table


@pytest.mark.parametrize(
    "combine",
    [
        lambda rows, positions: rows(IDS[None]) + positions[None],
        lambda rows, positions: rows(IDS) + positions,
        lambda rows, positions: rows(IDS).flatten() + positions.flatten(),
        lambda rows, positions: torch.cat([rows(IDS), positions]),
        lambda rows, positions: torch.stack([rows(IDS), rows(IDS.flip(0)) + positions]),
    ],
)
@pytest.mark.parametrize("habit", ["clip", "accumulate", "zero"])
def test_rows_keep_a_gradient_whose_memory_a_parameter_takes_over(combine, habit):
    embedding, table = nn.Embedding.from_pretrained(ROWS.clone(), freeze=False), new_table()
    for rows, optimizer in [
        (embedding, torch.optim.SGD(embedding.parameters(), lr=0.1)),
        (table, kr.optim.SGD(table, lr=0.1)),
    ]:
        model = nn.Module()
        model.rows, model.positions = rows, nn.Parameter(torch.ones(3, 4))
        for _ in range(2 if habit == "accumulate" else 1):
            combine(rows, model.positions).square().sum().backward()
        if habit == "clip" and rows is table:
            kr.optim.clip_grad_norm_(model, 0.5)
        elif habit == "clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        elif habit == "zero":
            model.positions.grad.zero_()
        optimizer.step()
    assert_near(table.read(torch.arange(3))[0], embedding.weight)


@pytest.mark.parametrize("order", list(permutations(["left", "right", "whole"])))
@pytest.mark.parametrize("dim", [1, 2])
def test_outputs_whose_gradients_overlap_keep_their_own(order, dim):
    shapes = {"left": [2, 3, 4], "right": [2, 3, 4], "whole": [2, 3, 4]}
    shapes["whole"][dim] *= 2
    weights = {name: torch.randn(3, shapes[name][2], requires_grad=True) for name in order}
    ids = {name: torch.randint(3, shapes[name][:2]) for name in order}
    tables = {name: kr.Table(shapes[name][2]) for name in order}
    for name, table in tables.items():
        table.write(torch.arange(3), weights[name])
    emb = kr.Embeddings({n: kr.Feature(tables[n], pool="tile", length=shapes[n][1]) for n in order})
    optimizer = kr.optim.SGD(emb, lr=1)
    for rows in emb(ids), {name: weights[name][ids[name]] for name in order}:
        (torch.cat([rows["left"], rows["right"]], dim) + rows["whole"]).square().sum().backward()
    optimizer.step()
    for name, table in tables.items():
        assert_near(table.read(torch.arange(3))[0], weights[name] - weights[name].grad)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.positions = new_table(), nn.Parameter(torch.ones(3, 4))

    def forward(self, ids):
        return (self.rows(ids[None]) + self.positions[None]).square().sum()


def step_under_ddp():
    optimizer = kr.optim.SGD(model := kr.shard(Positioned()), lr=0.1)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(torch.arange(3)).backward()
    optimizer.step()
    return model.rows.read(torch.arange(3))[0]


def test_ddp_on_one_rank_may_rewrite_such_a_parameters_gradient():
    assert_near(ranks.run(1, step_under_ddp)[0], ROWS - 0.2 * (ROWS + 1))


def test_lightning_counts_the_examples_of_a_batch_that_starts_with_bags():
    assert extract_batch_size({"tags": kr.Ragged.from_lists([[1, 2, 3], []]), "y": ROWS[:2]}) == 2


def test_a_gradient_that_nothing_shares_is_not_copied():
    table, gradient = new_table(), torch.ones(4, 4)[:3]
    optimizer = kr.optim.SGD(table)
    table(IDS).backward(gradient)
    gradient.zero_()
    with pytest.raises(kr.KeyrowError, match="changed in place"):
        optimizer.step()


@pytest.mark.parametrize("call", ["table", "embeddings"])
def test_a_step_after_only_eval_lookups_warns_once(call):
    emb = kr.Embeddings({"a": kr.Feature(table := new_table()), "b": kr.Feature(kr.Table(7))})
    optimizer = kr.optim.Combined(kr.optim.SGD(emb, lr=0.1))
    table.eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            table(IDS) if call == "table" else emb({"a": IDS, "b": IDS}).concat().sum().backward()
            optimizer.step()
    [message] = [str(warning.message) for warning in caught]
    assert "train source_a, since" in message
    assert "table.train()" in message
    assert_near(table.read(torch.arange(3))[0], ROWS)


@pytest.mark.filterwarnings("error")
def test_validation_and_frozen_tables_give_no_warning():
    table = new_table()
    optimizer = kr.optim.SGD(table)
    for modes in (False, True), (True, False):
        for is_training in modes:
            table.train(is_training)(IDS)
        optimizer.step()
    with torch.no_grad():
        table.eval()(IDS)
    optimizer.step()
    table.requires_grad_(False)(IDS)
    optimizer.step()
    assert_near(table.read(torch.arange(3))[0], ROWS)


def warnings_of_backwards(shard, end_of_batch):
    """Three tables, one of which two features share, and two lookups for each backward."""
    features = {"a": kr.Feature(new_table()), "b": kr.Feature(shared := new_table())}
    features |= {"c": kr.Feature(shared), "d": kr.Feature(new_table())}
    emb, batch = shard(kr.Embeddings(features)), dict.fromkeys("abcd", IDS)
    stepped, other = kr.optim.SGD(emb.source_a), kr.optim.SGD([shared, emb.source_d])
    said = []
    for number in range(1, 8):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with mock.patch.object(missing_steps, "MOST_BACKWARDS", 3):
                (emb(batch).concat() + emb(batch).concat()).sum().backward()
            stepped.step()
            if end_of_batch and number % 2:
                getattr(other, end_of_batch)()
        said += [(number, str(warning.message)) for warning in caught]
    return said


@pytest.mark.parametrize("end_of_batch", [None, "step", "zero_grad"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_optimizer_that_never_steps_is_warned_of_once(is_sharded, end_of_batch):
    if is_sharded:
        said, _ = ranks.run(2, warnings_of_backwards, kr.shard, end_of_batch)
    else:
        said = warnings_of_backwards(lambda model: model, end_of_batch)
    assert [number for number, _ in said] == ([] if end_of_batch else [3])
    assert all("and 1 more without a step" in message for _, message in said)


def backward_clip_and_step():
    emb = kr.shard(kr.Embeddings({"a": kr.Feature(new_table())}))
    optimizer = kr.optim.SGD(emb)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with mock.patch.object(missing_steps, "MOST_BACKWARDS", 3):
            for _ in range(2):
                emb({"a": IDS}).concat().sum().backward()
                kr.optim.clip_grad_norm_(emb, 1.0)
            optimizer.step()
    return [str(warning.message) for warning in caught]


def test_delivering_gradients_to_their_owners_is_no_backward():
    assert ranks.run(2, backward_clip_and_step) == [[], []]


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.table, self.scale = new_table(), nn.Parameter(torch.tensor(100.0))

    def configure_optimizers(self):
        optimizer = kr.optim.Combined(torch.optim.SGD([self.scale]), kr.optim.SGD(self, lr=1.0))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return optimizer

    def training_step(self, batch):
        return self.scale * self.table(batch["user"]).sum()


class Manual(Plain):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(self.optimizers(), 0.5)


class ClippingItself(Plain):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        kr.optim.clip_grad_value_(self, gradient_clip_val)


def fit(module, **options):
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True, **options)
    trainer.fit(module, kr.Loader({"user": IDS}, columns={"user": kr.Id()}, batch_size=3))
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Plain, {"gradient_clip_val": 0.5}),
        (Plain, {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"}),
        (Manual, {}),
    ],
)
def test_lightnings_own_clipping_is_refused(kind, options):
    with pytest.raises(kr.KeyrowError, match=r"clipping would miss the rows.*lightning\.Module"):
        fit(kind(), **options)


@pytest.mark.filterwarnings("ignore")
def test_a_plain_lightning_module_may_clip_with_keyrow_or_freeze_its_tables():
    module = fit(ClippingItself(), gradient_clip_val=0.5)
    assert_near(module.table.read(IDS)[0], ROWS[IDS] - 0.5)
    (frozen := Plain()).table.requires_grad_(False)
    assert float(fit(frozen, gradient_clip_val=0.5).scale.detach()) == pytest.approx(100 - 0.0005)


@pytest.mark.parametrize("through", ["weights", "transform"])
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_second_derivative_through_a_lookup_is_refused(through, how):
    transform = nn.Linear(4, 4) if through == "transform" else None
    feature = kr.Feature(new_table().requires_grad_(False), pool="sqrtn", transform=transform)
    weights = torch.tensor([0.5, 1.0, 2.0], requires_grad=True)
    leaf = transform.weight if transform else weights
    score = kr.Embeddings({"x": feature})({"x": kr.Ragged(IDS, [0, 3], weights)})["x"].sum()
    [slope] = torch.autograd.grad(score, leaf, create_graph=True)
    loss = score + slope.square().sum()
    with pytest.raises(kr.KeyrowError, match="no second derivative"):
        loss.backward() if how == "backward" else torch.autograd.grad(loss, leaf)


def test_a_penalty_on_the_gradient_of_the_rows_trains_as_in_torch():
    embedding, table = nn.Embedding.from_pretrained(ROWS.clone(), freeze=False), new_table()
    for rows, optimizer in [
        (embedding, torch.optim.SGD(embedding.parameters(), lr=0.1)),
        (table, kr.optim.SGD(table, lr=0.1)),
    ]:
        score = (found := rows(IDS)).tanh().sum()
        [slope] = torch.autograd.grad(score, found, create_graph=True)
        (score + slope.square().sum()).backward()
        optimizer.step()
    assert_near(table.read(torch.arange(3))[0], embedding.weight)
