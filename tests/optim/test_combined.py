"""`Combined` against its parts, stepped one by one."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import keyrow as kr

IDS = torch.tensor([3, 5, 5])


def model_and_parts():
    torch.manual_seed(0)
    model = nn.Sequential(kr.Table(4, init=1), nn.Linear(4, 2), nn.Linear(2, 1))
    first = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.5)
    last = torch.optim.Adam(model[:2].parameters(), lr=0.01)  # with the table's anchor
    return model, [first, kr.optim.Adagrad(model, lr=0.1), last]


def train(model, optimizers, schedulers=(), steps=3):
    for _ in range(steps):
        model(IDS).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [lambda o: StepLR(o, 1, 0.5), lambda o: OneCycleLR(o, 0.2, 10, cycle_momentum=False)],
)
def test_it_trains_as_its_parts_do_also_after_loading(schedule):
    expected, apart = model_and_parts()
    train(expected, apart, list(map(schedule, apart)), steps=6)

    model, parts = model_and_parts()
    both = kr.optim.Combined(*parts)
    train(model, [both], [scheduler := schedule(both)])
    resumed, parts = model_and_parts()
    again = kr.optim.Combined(kr.optim.Combined(*parts[:2]), parts[2])
    new_scheduler = schedule(again)
    for new, old in (resumed, model), (again, both), (new_scheduler, scheduler):
        new.load_state_dict(old.state_dict())
    train(resumed, [again], [new_scheduler])
    assert_same(resumed, expected)


def test_the_closure_runs_once_with_gradients():
    (expected, apart), (model, parts), losses = model_and_parts(), model_and_parts(), []
    train(expected, apart, steps=1)

    def closure():
        losses.append(model(IDS).square().sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [kr.optim.Combined(*parts).step(closure)] == losses
    assert_same(model, expected)


def test_zero_grad_reaches_every_part():
    (expected, _), (model, parts) = model_and_parts(), model_and_parts()
    both = kr.optim.Combined(*parts)
    model(IDS).sum().backward()
    both.zero_grad()
    both.step()
    torch.testing.assert_close(model(IDS), expected(IDS))


def test_a_dense_optimizers_zero_grad_leaves_the_rows_their_gradients():
    (expected, apart), (model, parts) = model_and_parts(), model_and_parts()
    train(expected, [apart[1], apart[0], apart[2]])
    train(model, [parts[2], parts[0], parts[1]])
    assert_same(model, expected)


def test_its_state_is_that_of_the_parts():
    model, parts = model_and_parts()
    both = kr.optim.Combined(*parts)
    assert not both.state
    train(model, [both])
    assert dict(both.state) == {**parts[0].state, **parts[2].state}
    del both.state[model[1].bias]
    assert model[1].bias not in both.state
    both.state[model[1].bias] = {"mark": 1}
    assert parts[2].state[model[1].bias] == {"mark": 1}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_alone(clone):
    model, parts = model_and_parts()
    train(model, [both := kr.optim.Combined(*parts)])
    other, others = clone((model, both))
    train(model, [both])
    train(other, [others])
    assert_same(other, model)


@pytest.mark.parametrize("saved_as_one", [True, False])
def test_checkpoints_take_it_for_its_parts(tmp_path, saved_as_one):
    (model, parts), (other, other_parts) = model_and_parts(), model_and_parts()
    train(model, parts)
    saved = [kr.optim.Combined(*parts)] if saved_as_one else parts
    loaded = other_parts if saved_as_one else [kr.optim.Combined(*other_parts)]
    kr.save(tmp_path, model, optimizers=saved)
    kr.load(tmp_path, other, optimizers=loaded)
    train(model, saved)
    train(other, loaded)
    assert_same(other, model)


def test_hooks_of_the_whole_and_of_the_parts_run():
    model, parts = model_and_parts()
    both, seen = kr.optim.Combined(*parts), []
    both.register_step_post_hook(lambda *_: seen.append("step"))
    both.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    both.register_state_dict_post_hook(lambda _, state: state | {"whole": 1})
    parts[0].register_state_dict_post_hook(lambda _, state: state | {"part": 2})
    both.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["whole"]))
    parts[0].register_load_state_dict_pre_hook(lambda _, state: seen.append(state["part"]))
    both.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    train(model, [both], steps=1)
    both.load_state_dict(both.state_dict())
    assert seen == ["step", "saving", 1, 2, "loaded"]


def test_grad_scaler_is_refused():
    model, parts = model_and_parts()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(IDS).sum()).backward()
    with pytest.raises(kr.errors.UsageError, match="GradScaler"):
        scaler.step(kr.optim.Combined(*parts))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _, parts: kr.optim.Combined(), "at least one"),
        (lambda _, parts: kr.optim.Combined(parts), "not list"),
        (lambda _, parts: kr.optim.Combined(*parts, parts[0]), "0 and 3.*same parameter"),
        (lambda m, parts: kr.optim.Combined(parts[1], kr.optim.SGD(m)), "same parameter or table"),
        (lambda m, _: kr.optim.Combined(torch.optim.LBFGS(m.parameters())), "LBFGS"),
        (lambda _, parts: kr.optim.Combined(*parts).add_param_group({}), "one of the parts"),
        (lambda _, parts: kr.optim.Combined(*parts).param_groups.pop(), "one of the parts"),
        (lambda _, parts: setattr(kr.optim.Combined(*parts), "state", {}), "one of the parts"),
        (lambda _, p: kr.optim.Combined(*p).load_state_dict(p[0].state_dict()), r"groups of \[2\]"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(kr.KeyrowError, match=message):
        misuse(*model_and_parts())
