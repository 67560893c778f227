"""Tools of torch that see only parameters work on tables, or are refused."""

import copy
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import keyrow as kr
from tests.faults import start_child
from tests.reference import contents, table_of

IDS = torch.tensor([1])


def new_model(**options):
    return nn.Sequential(table_of({1: 1}, **options), nn.Linear(1, 1))


def test_averaging_is_refused_for_tables_that_train_and_both_ways_out_work():
    model = new_model()
    with pytest.raises(kr.KeyrowError, match="AveragedModel cannot average"):
        AveragedModel(model)
    model[0].requires_grad_(False)
    whole, head = AveragedModel(model), AveragedModel(model[1])
    for weight in 1.0, 3.0:
        model[1].load_state_dict({"weight": torch.tensor([[weight]]), "bias": torch.zeros(1)})
        whole.update_parameters(model)
        head.update_parameters(model[1])
    assert whole(IDS).item() == head(model[0](IDS)).item() == 2
    with pytest.raises(kr.KeyrowError, match="AveragedModel cannot average"):
        pickle.loads(pickle.dumps(whole)).update_parameters(model.requires_grad_())


@pytest.mark.parametrize("keep_on_host", [False, True])
def test_a_table_in_shared_memory_serves_and_refuses_every_change(keep_on_host, tmp_path):
    model = new_model(keep_on_host=keep_on_host)
    table, optimizer = model[0], kr.optim.SGD(model)
    kr.save(tmp_path, model)
    table(IDS).sum().backward()
    model.share_memory()

    def use():
        assert table.eval()(IDS).item() == 1
        for change in (
            lambda: table.train()(IDS),
            optimizer.step,
            lambda: table.write(IDS, [[2.0]]),
            lambda: table.remove(IDS),
            lambda: (optimizer.zero_grad(), table.load_state_dict(table.state_dict())),
            lambda: kr.load(tmp_path, model),
        ):
            with pytest.raises(kr.KeyrowError, match=r"share_memory\(\)"):
                change()

    (child := start_child(use)).join(60)
    assert child.exitcode == 0
    use()
    assert contents(table) == {1: [1]}


def test_only_a_copy_that_shares_memory_is_read_only():
    table = table_of({1: 1}).share_memory()
    for private in copy.deepcopy(table), pickle.loads(pickle.dumps(table)):
        assert private.remove(IDS) == 1
    with pytest.raises(kr.KeyrowError, match="share_memory"):
        pickle.loads(ForkingPickler.dumps(table)).remove(IDS)


def test_a_spawned_process_gets_a_table_that_it_may_only_read():
    context, table = multiprocessing.get_context("spawn"), table_of({1: 1})
    children = [context.Process(target=use, args=[IDS]) for use in (table.read, table.remove)]
    for child in children:
        child.start()
    assert [child.join() or child.exitcode for child in children] == [0, 1]
