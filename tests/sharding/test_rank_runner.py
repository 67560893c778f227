"""The runner of ranks reports every way in which a rank can end."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests import ranks


def total(start):
    value = torch.tensor(start + dist.get_rank())
    dist.all_reduce(value)
    return dist.get_rank(), int(value)


def fail_on_rank_one():
    if dist.get_rank() == 1:
        raise KeyError("only here")
    dist.barrier()


def die_or_sleep():
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def test_results_come_in_rank_order():
    assert ranks.run(3, total, 10) == [(0, 33), (1, 33), (2, 33)]


def test_one_failure_is_raised_while_the_others_still_wait():
    with pytest.raises(KeyError, match="on rank 1"):
        ranks.run(2, fail_on_rank_one, fresh=True)


def test_dead_and_hung_ranks_are_told_apart():
    dead, hung = ranks.outcomes(2, die_or_sleep, fresh=True, timeout=4)
    assert isinstance(dead, ranks.RankDied)
    assert isinstance(hung, ranks.RankHung)
