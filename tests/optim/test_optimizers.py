"""The optimizers against those of torch, each run on one row."""

import copy
import gc
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import keyrow as kr
from tests.reference import (
    OPTIMIZERS,
    DictTable,
    assert_near,
    assert_same_rows,
    contents,
    table_of,
)

SETTINGS = [
    *((name, {}) for name in OPTIMIZERS),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    ("RowwiseAdagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    ("Adam", {"betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"betas": (0.0, 0.0), "maximize": True}),
    ("AdamW", {"weight_decay": 0.3}),
]
LOOKUPS = st.lists(st.lists(st.integers(-3, 4), min_size=1, max_size=6), min_size=1, max_size=2)


def backward_through_both(table, model, ids):
    gradient = torch.randn(len(ids), table.dim)
    rows = table(torch.tensor(ids))
    new = [key for key in dict.fromkeys(ids) if key not in model.rows]
    model.write(new, table.read(torch.tensor(new, dtype=torch.int64))[0])
    rows.backward(gradient.to(rows.device))
    model(ids).backward(gradient.double())


@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
@settings(max_examples=8)
@given(steps=st.lists(LOOKUPS, min_size=1, max_size=4), width=st.sampled_from([1, 7, 16, 85]))
def test_trained_rows_match_torch(device, name, options, steps, width):
    table, model = kr.Table(width, init=1, device=device), DictTable(width, name, lr=0.1, **options)
    optimizer = getattr(kr.optim, name)(table, lr=0.1, **options)
    for lookups in steps:
        for ids in lookups:
            backward_through_both(table, model, ids)
        optimizer.step()
        model.step()
    assert_same_rows(table, model)


def test_a_large_skewed_batch_matches_a_dense_embedding(device):
    ids = (torch.rand(3, 6000) ** 6 * 3000).long()
    dense = nn.Embedding(3000, 8)
    table = kr.Table(8, device=device)
    table.write(torch.arange(3000) << 40, dense.weight)
    optimizers = kr.optim.Adagrad(table, lr=0.1), torch.optim.Adagrad(dense.parameters(), lr=0.1)
    for batch in ids:
        target = torch.randn(6000, 8)
        for rows in table(batch << 40).cpu(), dense(batch):
            (rows - target).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_near(table.read(torch.arange(3000) << 40)[0], dense.weight, 2e-3)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_defaults_are_those_of_torch(name):
    theirs = getattr(torch.optim, name)([nn.Parameter(torch.zeros(1))]).defaults
    ours = getattr(kr.optim, name)(kr.Table(1)).defaults
    assert ours == {setting: theirs[setting] for setting in ours}


def test_lr_decay_and_schedulers_follow_torch(device):
    table, row = table_of({7: 1}, device), nn.Parameter(torch.ones(1, 1))
    optimizers = [
        kr.optim.Adagrad(table, lr=0.5, lr_decay=0.3),
        torch.optim.Adagrad([row], lr=0.5, lr_decay=0.3),
    ]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    for _ in range(5):
        (table(torch.tensor([7])).square().sum().cpu() + row.square().sum()).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert_near(table.read(torch.tensor([7]))[0], row)


def test_two_features_on_one_id_make_one_update(device):
    table = table_of({7: 0}, device)
    emb = kr.Embeddings({"a": kr.Feature(table), "b": kr.Feature(table)}).to(device)
    optimizer = kr.optim.Adagrad(emb, lr=1)
    emb({"a": torch.tensor([7]), "b": torch.tensor([7])}).concat().sum().backward()
    optimizer.step()
    assert_near(table.read(torch.tensor([7]))[0], [[-1]])


@pytest.mark.parametrize("release", ["step", "zero_grad"])
def test_step_and_zero_grad_both_release_the_gradients(device, release):
    table = table_of({7: 0}, device)
    optimizer = kr.optim.SGD(table, lr=1)
    table(torch.tensor([7])).sum().backward()
    getattr(optimizer, release)()
    optimizer.step()
    assert contents(table) == {7: [-1 if release == "step" else 0]}


def test_groups_have_their_own_settings():
    first, second, third = (table_of({7: 0}) for _ in range(3))
    optimizer = kr.optim.SGD([{"params": first}, {"params": [second], "lr": 3}], lr=1)
    optimizer.add_param_group({"params": third, "lr": 5})
    sum(table(torch.tensor([7])).sum() for table in (first, second, third)).backward()
    optimizer.step()
    assert [contents(table)[7] for table in (first, second, third)] == [[-1], [-3], [-5]]


def test_step_runs_a_closure():
    table = table_of({7: 2})

    def closure():
        loss = table(torch.tensor([7])).sum()
        loss.backward()
        return loss

    assert kr.optim.SGD(table, lr=1).step(closure).item() == 2
    assert contents(table) == {7: [1]}


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("max_norm", [0.1, 1000])
def test_clipping_covers_tables_and_dense_parameters(device, norm_type, max_norm):
    rng = random.Random(0)
    table, model = kr.Table(5, init=1, device=device), DictTable(5, "SGD", lr=1)
    head = nn.Linear(3, 1, device=device)
    optimizer = kr.optim.SGD(table, lr=1)
    for _ in range(2):
        backward_through_both(table, model, [rng.randrange(6) for _ in range(9)])
    head(torch.randn(4, 3, device=device)).sum().backward()
    own_head = [nn.Parameter(p.detach().cpu().double()) for p in head.parameters()]
    for own, parameter in zip(own_head, head.parameters(), strict=True):
        own.grad = parameter.grad.cpu().double()

    expected = nn.utils.clip_grad_norm_([*model.rows.values(), *own_head], max_norm, norm_type)
    assert_near(
        kr.optim.clip_grad_norm_(nn.ModuleList([table, head]), max_norm, norm_type), expected
    )
    optimizer.step()
    model.step()
    assert_same_rows(table, model)
    assert_near(head.weight.grad, own_head[0].grad)


def test_clipping_can_refuse_a_gradient_that_is_not_finite():
    table = kr.Table(2)
    _optimizer = kr.optim.SGD(table)
    (table(torch.tensor([1])) * math.inf).sum().backward()
    with pytest.raises(kr.KeyrowError, match="inf"):
        kr.optim.clip_grad_norm_(table, 1, error_if_nonfinite=True)


def test_a_copy_of_model_and_optimizer_trains_on_alone():
    table = table_of({7: 0})
    pair = table, kr.optim.Adagrad(table, lr=1)

    def step(table, optimizer):
        table(torch.tensor([7])).sum().backward()
        optimizer.step()
        return contents(table)

    step(*pair)
    twin = copy.deepcopy(pair)
    assert step(*twin) == step(*pair) == {7: [pytest.approx(-1 - 0.5**0.5)]}


def test_the_optimizer_state_dict_carries_the_settings():
    table = table_of({7: 0})
    optimizer = kr.optim.SGD(table, lr=1)
    optimizer.load_state_dict(kr.optim.SGD(kr.Table(1), lr=4).state_dict())
    table(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert contents(table) == {7: [-4]}


def test_a_table_that_no_keyrow_optimizer_owns_says_what_to_add():
    table = kr.Table(2)
    _dense = torch.optim.Adam(table.parameters())
    with pytest.raises(kr.KeyrowError, match=r"keyrow\.optim\.Adagrad"):
        table(torch.tensor([1])).sum().backward()


def test_a_dense_optimizer_ignores_the_table():
    model = nn.Sequential(table_of({7: 1}), nn.Linear(1, 1))
    _sparse, dense = kr.optim.SGD(model), torch.optim.AdamW(model.parameters())
    model(torch.tensor([7])).sum().backward()
    dense.step()
    assert contents(model[0]) == {7: [1]}
    assert len(dense.state) == 2


def test_grad_scaler_is_refused():
    table = table_of({7: 0})
    optimizer, scaler = kr.optim.SGD(table, lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(table(torch.tensor([7])).sum()).backward()
    with pytest.raises(kr.KeyrowError, match="GradScaler"):
        scaler.step(optimizer)
    assert contents(table) == {7: [0]}


def test_autograd_grad_records_nothing_for_the_table():
    table, scale = table_of({7: 3}), torch.ones(1, requires_grad=True)
    optimizer = kr.optim.SGD(table, lr=1)
    weighted = kr.Ragged(torch.tensor([7]), torch.tensor([0, 1]), scale)
    loss = kr.Embeddings({"f": kr.Feature(table)})({"f": weighted}).concat().sum()
    assert torch.autograd.grad(loss, scale, retain_graph=True)[0].item() == 3
    loss.backward(inputs=[scale])
    optimizer.step()
    assert contents(table) == {7: [3]}


def test_a_gradient_that_changes_before_the_step_is_refused():
    table, gradient = table_of({7: 0}), torch.ones(1, 1)
    optimizer = kr.optim.SGD(table, lr=1)
    table(torch.tensor([7])).backward(gradient)
    gradient.mul_(2)
    with pytest.raises(kr.KeyrowError, match="changed in place"):
        optimizer.step()
    assert contents(table) == {7: [0]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda table: kr.optim.SGD(table.parameters()), "pass the model itself"),
        (lambda _: kr.optim.SGD(nn.Linear(1, 1)), "no keyrow.Table"),
        (lambda table: kr.optim.SGD(table, lr=-1), "lr"),
        (lambda table: kr.optim.SGD(table, lr=math.nan), "lr"),
        (lambda table: kr.optim.SGD(table, nesterov=True), "momentum"),
        (lambda table: kr.optim.Adam(table, betas=(0.9, 1)), "betas"),
        (lambda table: kr.optim.SGD([{"params": table, "betas": (0.9, 0.9)}]), "betas"),
        (lambda table: kr.optim.SGD([{"params": table}, {"params": table}]), "more than one"),
        (lambda table: kr.optim.clip_grad_norm_(table, -1), "max_norm"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(kr.KeyrowError, match=message):
        make(kr.Table(2))


def test_hooks_and_the_profiler_see_a_step():
    optimizer, calls = kr.optim.AdamW(kr.Table(1)), []
    optimizer.step()
    with optimizer.register_step_post_hook(lambda *_: calls.append("own")):
        optimizer.step()
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        optimizer.step()
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert calls == ["own", "global"]
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "Adam"])
def test_the_kernels_for_one_width_and_for_packed_terms_give_the_same_bits(name, monkeypatch):
    ids, gradient = (torch.rand(4096, 9) ** 4 * 5000).long(), torch.randn(4096, 16)

    def train():
        emb = kr.Embeddings({"f": kr.Feature(kr.Table(16, seed=1), pool="mean")})
        optimizer = getattr(kr.optim, name)(emb)
        for _ in range(2):
            emb({"f": ids}).concat().backward(gradient)
            optimizer.step()
        return contents(emb.source_f), emb({"f": ids}).concat().tolist()

    tuned = train()
    monkeypatch.setattr(kr.pooling.cpu, "_FIXED_WIDTHS", set())
    monkeypatch.setattr(kr.pooling.cpu, "_MOST_PACKED_BYTES", 0)
    assert train() == tuned


def test_slots_that_take_three_sorting_passes():
    table, ids = kr.Table(1, init=0), torch.arange(2**22 + 9)
    optimizer, picked = kr.optim.SGD(table, lr=1), ids[torch.randint(len(ids), (9000,))].repeat(2)
    table(ids)
    table(picked := torch.cat([picked, ids[-3:]])).sum().backward()
    optimizer.step()
    assert table.read(ids)[0].view(-1).equal(-picked.bincount().float())


def test_a_passing_optimizer_does_not_disown_the_table():
    table = table_of({7: 0})
    optimizer = kr.optim.SGD(table, lr=1)
    kr.optim.Adam(table)
    gc.collect()
    table(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert contents(table) == {7: [-1]}


def test_rows_that_are_concatenated_with_a_parameter_accumulate():
    table, token = table_of({7: 0}), nn.Parameter(torch.zeros(1, 1))
    optimizer = kr.optim.SGD(table, lr=1)
    for _ in range(2):
        (torch.cat([token, table(torch.tensor([7]))]) * 3).sum().backward()
    optimizer.step()
    assert (contents(table), token.grad.item()) == ({7: [-6]}, 6)


def test_a_maximum_whose_rows_changed_before_its_backward_is_refused():
    table = table_of({1: 1, 2: 0.5})
    emb, optimizer = kr.Embeddings({"f": kr.Feature(table, pool="max")}), kr.optim.SGD(table, lr=1)
    first, second = (emb({"f": torch.tensor([[1, 2]])})["f"].sum() for _ in range(2))
    first.backward()
    optimizer.step()
    with pytest.raises(kr.KeyrowError, match="rows changed between"):
        second.backward()


def test_a_table_with_gradients_pending_stays_where_it_is():
    table = kr.Table(1)
    _optimizer = kr.optim.SGD(table)
    table(torch.tensor([7])).sum().backward()
    with pytest.raises(kr.KeyrowError, match="cannot move"):
        table.to("meta")
