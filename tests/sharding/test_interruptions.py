"""A signal or a failure on one rank leaves all ranks in step, or says that they are not."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist

import keyrow as kr
from keyrow.errors import RankError, UsageError
from keyrow.sharding import owner
from tests import ranks
from tests.faults import signalled_at
from tests.reference import contents, table_of

IDS = torch.arange(12)


def merged(shards):
    return {key: row for shard in shards for key, row in shard.items()}


def signal_rank_0_at_each_moment():
    """Each step takes 1 from every row. Rank 0 makes a call again if it had not begun."""
    table = kr.shard(kr.Table(1, init=0))
    optimizer, channel = kr.optim.SGD(table, lr=1), table._table_state.distribution.router.channel
    announce, begun = channel.announce, []
    channel.announce = lambda *arguments: begun.append(True) or announce(*arguments)

    def interrupted(moment, call):
        begun.clear()
        was_signalled = signalled_at(moment if dist.get_rank() == 0 else -1, call)
        if not begun:
            call()
        return was_signalled

    steps, signalled = 0, True
    while signalled:
        moment, steps = 7 * steps, steps + 1
        lookup = functools.partial(table, IDS + 100 * steps)
        signalled = torch.tensor(int(interrupted(moment, lookup)))
        table(IDS).sum().backward()
        signalled += interrupted(moment, optimizer.step)
        dist.all_reduce(signalled)
    del channel.announce
    return steps, contents(table)


def test_ctrl_c_on_one_rank_waits_for_the_end_of_the_exchange():
    outcomes = ranks.run(2, signal_rank_0_at_each_moment)
    steps = outcomes[0][0]
    expected = {key + 100 * n: [0] for key in IDS.tolist() for n in range(1, steps + 1)}
    expected |= {key: [-steps] for key in IDS.tolist()}
    assert (merged(shard for _, shard in outcomes), steps > 20) == (expected, True)


def save_from_different_places(folder, shared_memory):
    os.environ["KEYROW_SHARED_MEMORY"] = shared_memory
    table = kr.shard(kr.Table(1, init=0))
    optimizer = kr.optim.SGD(table, lr=1)
    table(IDS).sum().backward()
    with pytest.raises(UsageError, match=r"different calls.*signal"):
        optimizer.step() if dist.get_rank() else kr.save(folder, table)
    optimizer.step()
    kr.save(folder, table)


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_a_save_on_one_rank_alone_is_refused_on_all_and_loses_no_gradient(tmp_path, shared_memory):
    ranks.run(2, save_from_different_places, tmp_path, shared_memory, fresh=True)
    kr.load(tmp_path, table := kr.Table(1))
    assert contents(table) == {key: [-1] for key in IDS.tolist()}


def look_up_in_a_source_that_fails_once(training):
    source = table_of({key: key for key in range(10)})
    table = kr.shard(kr.Table(1, init=source, fall_back=True)).train(training)
    if dist.get_rank() == 1:
        source.read = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError if dist.get_rank() else RankError):
        table(IDS)
    assert not len(table)
    vars(source).pop("read", None)
    bags = kr.Ragged(IDS[:10].repeat(20), torch.tensor([0, 200]))
    features = {"sum": kr.Feature(table), "each": kr.Feature(table, transform=torch.nn.Identity())}
    out = kr.Embeddings(features)({"sum": bags, "each": torch.tensor([[dist.get_rank(), 9]])})
    return out.concat().tolist(), len(table)


@pytest.mark.parametrize("training", [True, False])
def test_a_source_that_fails_on_one_rank_changes_no_shard_and_can_be_tried_again(training):
    first, second = ranks.run(2, look_up_in_a_source_that_fails_once, training)
    assert (first[0], second[0], first[1] + second[1]) == ([[900, 9]], [[900, 10]], 10 * training)


def fail_within_an_exchange(folder):
    table = kr.shard(kr.Table(1))
    table(IDS)
    if dist.get_rank() == 0:
        owner.look_up = lambda *_: 1 / 0
    with contextlib.suppress(ZeroDivisionError):
        table(IDS)
    try:
        kr.save(folder, table)
    except RankError as error:
        (folder / "error").write_text(str(error))
        os._exit(1)


def test_a_rank_that_fails_within_an_exchange_sends_nothing_more(tmp_path):
    outcomes = ranks.outcomes(2, fail_within_an_exchange, tmp_path, fresh=True)
    assert isinstance(outcomes[1], RankError)
    assert "interrupted by ZeroDivisionError" in (tmp_path / "error").read_text()


def fork_a_rank():
    table = kr.shard(kr.Table(1))
    table(IDS)
    if not (child := os.fork()):
        with contextlib.suppress(UsageError):
            table(IDS)
            os._exit(0)
        os._exit(len(table))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(table(IDS))


def test_a_forked_child_may_read_its_shard_but_not_speak_for_its_rank():
    first, second = ranks.run(2, fork_a_rank)
    assert (first[0] + second[0], first[1], second[1]) == (12, 12, 12)
