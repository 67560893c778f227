"""A prefetch sends the ids to their owners, who find them ahead. It changes no result."""

import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import keyrow as kr
from keyrow.errors import UsageError
from keyrow.lookups import lookup, prefetching
from keyrow.sharding import requester
from keyrow.tables.prefetching import beside_the_step
from tests import ranks
from tests.reference import contents
from tests.sharding.test_training import over_gloo


def on_any_device():
    """Tables on the CPU have the same index, and take far more steps in a test's time."""
    return mock.patch.object(prefetching, "finds_ahead", return_value=True)


def model_of(shard, placement, **limits):
    short, long = (kr.Table(4, init=1, seed=seed, **limits) for seed in range(2))
    features = {
        "one": kr.Feature(short, transform=nn.Tanh()),
        "mean": kr.Feature(long, pool="mean", column="bags"),
        "weighted": kr.Feature(long),
        "tile": kr.Feature(short, pool="tile", length=2, column="weighted"),
    }
    return shard(kr.Embeddings(features), placement=placement)


def batch_of(step):
    torch.manual_seed(1000 * dist.get_rank() + step)
    ids, lengths = torch.randint(150, (2, 60)), torch.tensor([25, 0, 35])
    weighted = kr.Ragged.from_lengths(ids[1], lengths, torch.rand(60))
    return {
        "one": ids[0, :3],
        "bags": kr.Ragged.from_lengths(ids[0], lengths),
        "weighted": weighted,
    }


def change(batch, draw):
    part = draw.choice([batch["one"], batch["weighted"].weights, batch["bags"].offsets[1:-1]])
    part += 1


def trained(prefetches, shard, placement, limits):
    emb, draw, outputs = model_of(shard, placement, **limits), random.Random(0), []
    optimizer, batches = kr.optim.Adagrad(emb, lr=0.1), list(map(batch_of, range(44)))
    for step, batch in enumerate(batches[:40]):
        out = emb.train(draw.random() < 0.8)(batch)
        # The next batch, a later one, one that is over, or none.
        for ahead in draw.choice([[1], [1], [1], [1, 2], [3], [0], []]):
            if prefetches:
                emb.prefetch(batches[step + ahead])
        if (changer := draw.randrange(8)) < dist.get_world_size():
            own = random.Random(step)
            change(batches[step + 1] if changer == dist.get_rank() else batch_of(0), own)
        joined = torch.cat([out.concat(), out["tile"].flatten(1)], 1)
        outputs.append(joined.tolist())
        if emb.training:
            joined.sin().sum().backward()
            optimizer.step()
    return outputs, contents(emb.source_one), contents(emb.source_mean)


def compare(*arguments):
    with on_any_device():
        assert trained(True, *arguments) == trained(False, *arguments)


@pytest.mark.parametrize(
    ("size", "shard", "placement", "limits"),
    [
        (2, kr.shard, "by_id", {}),
        (2, over_gloo, "by_table", {"capacity": 120, "ttl_steps": 2}),
        (3, over_gloo, "by_id", {"capacity": 40, "evict": "lfu", "admit_after": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_training_is_the_same_whatever_is_prefetched(size, shard, placement, limits):
    ranks.run(size, compare, shard, placement, limits)


def rows_after(shared_ahead, shared_later):
    """An id counts once in a tensor that two features share, and twice in two equal tensors."""
    table, ids = kr.Table(4, admit_after=2), torch.arange(10) + 10 * dist.get_rank()
    emb = kr.shard(kr.Embeddings({"a": kr.Feature(table), "b": kr.Feature(table)}))
    with on_any_device():
        emb.prefetch({"a": ids, "b": ids if shared_ahead else ids.clone()})
    emb({"a": ids, "b": ids if shared_later else ids.clone()})
    return len(table)


def rows_after_each():
    return [rows_after(ahead, later) for later in (True, False) for ahead in (True, False)]


def test_the_lookups_own_tensors_decide_how_often_an_id_counts():
    assert [*map(sum, zip(*ranks.run(2, rows_after_each), strict=True))] == [0, 0, 20, 20]


def compiled_steps(prefetches):
    emb = model_of(kr.shard, "by_id")

    @torch.compile(backend="eager")
    def step(batch, coming):
        if prefetches:
            emb.prefetch(coming)
        return emb(batch).concat().sin()

    with on_any_device():
        return [step(batch_of(n), batch_of(n + 1)).tolist() for n in range(3)]


def test_a_compiled_step_may_prefetch():
    assert ranks.run(2, compiled_steps, True) == ranks.run(2, compiled_steps, False)


def work_left(placement, prefetches):
    """How often a lookup deals ids out, and for how many features it searches an index."""
    emb, batch, searched, find = model_of(kr.shard, placement), batch_of(0), [], lookup.find

    def counted(records, learns):
        searched.extend(filter(None, records["index"]))
        return find(records, learns)

    with on_any_device():
        if prefetches:
            emb.prefetch(batch)
    beside_the_step(lambda: None).result()
    with (
        mock.patch.object(requester, "prepare", wraps=requester.prepare) as prepare,
        mock.patch.object(lookup, "find", counted),
    ):
        emb(batch)
    return prepare.call_count, len(searched)


@pytest.mark.parametrize("placement", ["by_id", "by_table"])
def test_a_lookup_neither_sends_nor_finds_what_was_prefetched(placement):
    assert all(all(work) for work in ranks.run(2, work_left, placement, False))
    assert ranks.run(2, work_left, placement, True) == [(0, 0)] * 2


def exchanges_after_a_stray_prefetch():
    emb, counts = model_of(over_gloo, "by_id").eval(), []
    with on_any_device():
        emb.prefetch(batch_of(99))
    for _ in range(8):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as call:
            emb(batch_of(0))
        counts.append(call.call_count)
    with on_any_device(), pytest.raises(UsageError, match="at different calls"):
        (emb.prefetch if dist.get_rank() else emb)(batch_of(0))
    return counts


def test_a_batch_that_never_comes_is_forgotten():
    assert ranks.run(2, exchanges_after_a_stray_prefetch) == [[3] * 5 + [2] * 3] * 2


def warnings_of_a_step(prefetch_mode, lookup_mode):
    emb = model_of(kr.shard, "by_id")
    optimizer = kr.optim.SGD(emb)
    with on_any_device(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        emb.train(prefetch_mode).prefetch(batch_of(0))
        if lookup_mode is not None:
            emb.train(lookup_mode)(batch_of(1))
        optimizer.step()
    return sum("in eval mode" in str(warning.message) for warning in caught)


def test_a_prefetch_is_no_lookup_to_the_warning_of_eval_mode():
    assert ranks.run(2, warnings_of_a_step, False, None) == [0, 0]
    assert ranks.run(2, warnings_of_a_step, True, False) == [1, 1]
