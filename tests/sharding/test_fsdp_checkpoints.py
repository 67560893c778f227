"""Checkpoints hold whole tensors, whatever FSDP2 or ZeRO did with them on the ranks."""

from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

import keyrow as kr
from keyrow.checkpoint import dense
from keyrow.checkpoint.job import TrainingJob
from tests import ranks
from tests.sharding import fsdp_jobs as jobs
from tests.versions import needs

pytestmark = needs("torch", "2.7", "FSDP2 on CPU ranks")


def on(size, function, *args):
    return ranks.run(size, function, *args) if size > 1 else [function(*args)]


def save(folder, job, **options):
    kr.save(folder, job.model, optimizers=job.optimizer, **options)


def load(folder, job):
    return kr.load(folder, job.model, optimizers=job.optimizer)


def first_half(folder, layout, kind=torch.optim.Adam):
    jobs.train(job := jobs.new_job(layout, kind), range(2))
    save(folder, job)
    jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


def second_half(folder, layout, kind=torch.optim.Adam):
    load(folder, job := jobs.new_job(layout, kind))
    jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "root"), (4, "layers")),
        ((4, "hsdp"), (2, "nested")),
        ((4, "mixed"), (1, None)),
        ((1, None), (4, "hsdp")),
    ],
)
def test_a_run_goes_on_with_other_ranks_and_units(tmp_path, before, after):
    on(before[0], first_half, tmp_path, before[1])
    jobs.assert_weights(on(after[0], second_half, tmp_path, after[1]), jobs.reference(4)[1])


class Factored(torch.optim.SGD):
    """Its state has another shape than the parameter."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                squares = p.grad.square().sum().view(1, 1) + self.state[p].get("squares", 0)
                self.state[p]["squares"] = squares
                p.sub_(0.01 * p.grad / squares.sqrt().item())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.ASGD])
def test_a_resumed_run_is_exact(tmp_path, kind):
    arguments = tmp_path, "root", kind
    expected = ranks.run(2, first_half, *arguments)
    torch.testing.assert_close(ranks.run(2, second_half, *arguments), expected, rtol=0, atol=0)


def test_optimizer_state_of_another_shape(tmp_path):
    ranks.run(2, first_half, tmp_path, "root", Factored)
    resumed = ranks.run(2, second_half, tmp_path, "root", Factored)
    jobs.assert_weights(resumed, jobs.reference(4, dense=Factored)[1])


def test_the_dense_file_is_what_one_process_writes(tmp_path):
    ranks.run(2, first_half, tmp_path / "two", "root")
    first_half(tmp_path / "one", None)
    one, two = (load_file(*tmp_path.glob(f"{name}/*/shared.*")) for name in ("one", "two"))
    del one["contents"], two["contents"]  # it says on how many ranks the tables lay
    assert two["dense/head.0.weight"].shape == (5, 7)
    torch.testing.assert_close(two, one)


def save_and_load_after_evaluating(folder):
    for act, steps in (save, range(2)), (load, [7]):
        jobs.train(job := jobs.new_job("root"), steps)
        with torch.no_grad():
            jobs.loss_of(job.model, 9)  # which leaves the root with whole parameters
        act(folder, job)
        jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


def test_after_a_forward_without_a_backward(tmp_path):
    expected = jobs.reference(4)[1]
    jobs.assert_weights(ranks.run(2, save_and_load_after_evaluating, tmp_path), expected)
    jobs.assert_weights([second_half(tmp_path, None)], expected)


def save_with_an_early_optimizer(folder):
    early = kr.optim.Adagrad(model := kr.shard(jobs.Model()), lr=0.1)
    job = jobs.job_of(jobs.spread(model, "root"))
    job.optimizer = kr.optim.Combined(early, job.optimizer.optimizers[1])
    jobs.train(job, range(2))
    save(folder, job)


def test_the_tables_optimizer_may_be_made_before_fully_shard(tmp_path):
    ranks.run(2, save_with_an_early_optimizer, tmp_path)
    jobs.assert_weights([second_half(tmp_path, None)], jobs.reference(4)[1])


def resume_from_meta(folder):
    with torch.device("meta"):
        model = jobs.Model()
    model = jobs.spread(kr.shard(model), "nested")
    with pytest.raises(kr.KeyrowError, match=r"meta device.*to_empty"):
        kr.load(folder, model)
    load(folder, job := jobs.job_of(model.to_empty(device="cpu")))
    jobs.train(job, range(2, 4))
    return jobs.weights_of(model)


def test_a_model_that_was_built_on_meta(tmp_path):
    first_half(tmp_path, None)
    jobs.assert_weights(ranks.run(2, resume_from_meta, tmp_path), jobs.reference(4)[1])


def resume_with_activation_checkpointing(folder):
    def new_job():
        model = kr.shard(jobs.Model())
        model.head[0] = checkpoint_wrapper(model.head[0])
        model.emb.transform_item = checkpoint_wrapper(model.emb.transform_item)
        return jobs.job_of(jobs.spread(model, "nested"))

    jobs.train(job := new_job(), range(2))
    save(folder, job)
    load(folder, job := new_job())
    jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


def test_activation_checkpointing(tmp_path):
    resumed = ranks.run(2, resume_with_activation_checkpointing, tmp_path)
    jobs.assert_weights(resumed, jobs.reference(4)[1])
    jobs.assert_weights([second_half(tmp_path, None)], jobs.reference(4)[1])


def fail_on_rank_1(*_):
    if dist.get_rank() == 1:
        raise kr.errors.UsageError("planted")


def fail_to_load(folder, job=None):
    jobs.train(job := job or jobs.new_job("root"), [0])
    job.optimizer.optimizers[1].register_load_state_dict_post_hook(fail_on_rank_1)
    with pytest.raises(kr.KeyrowError, match="planted"):
        load(folder, job)
    jobs.train(job, [1, 2])
    return jobs.weights_of(job.model)


def test_a_load_that_fails_on_one_rank_changes_nothing(tmp_path):
    first_half(tmp_path, None)
    jobs.assert_weights(ranks.run(2, fail_to_load, tmp_path), jobs.reference(3)[1])


def fail_to_save(folder):
    jobs.train(job := jobs.new_job("root"), range(2))
    save(folder, job)
    jobs.train(job, [2])
    weight, adam = job.model.head[0].weight, job.optimizer.optimizers[1]

    def refused(words, **options):
        with pytest.raises(kr.KeyrowError, match=words):
            save(folder, job, **options)

    refused("extra/0 has the type set", extra=[{1}])
    refused("extra/0 is a DTensor.*full_tensor", extra=[weight])
    with job.model.head.register_state_dict_pre_hook(fail_on_rank_1):
        refused("planted")
    adam.state[weight]["own"] = weight.to_local().detach()
    refused(r"Adam keeps plain tensors for the sharded parameter 'head\.0\.weight'")
    adam.state[weight]["own"] = weight.detach() if dist.get_rank() else 0
    refused("ranks 0 and 1 differ.*/own")
    return second_half(folder, "root")


def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_the_last(tmp_path):
    jobs.assert_weights(ranks.run(2, fail_to_save, tmp_path), jobs.reference(4)[1])


def save_over_half_the_mesh(folder):
    model = kr.shard(jobs.Model(), jobs.mesh_of(2, 2).get_group("shards"))
    with pytest.raises(kr.KeyrowError, match="which the tables' group lacks"):
        kr.save(folder, jobs.spread(model, "root"))


def test_the_tables_group_must_cover_the_mesh(tmp_path):
    ranks.run(4, save_over_half_the_mesh, tmp_path)


def load_a_part():
    jobs.train(job := jobs.new_job("root"), [0])
    own = TrainingJob(job.model, job.optimizer.optimizers[1], None)
    if dist.get_rank() == 0:  # alone, so that it would hang if it were collective
        assert dense.state_of(own)["head.0.weight"].shape == (5, 7)
    state, bias = own.optimizers[0].state_dict(), job.model.head[0].bias
    number = [id(p) for p in job.model.parameters()].index(id(bias))
    state["state"][number] = state["state"][number] | {"exp_avg": torch.arange(5.0)}
    before = job.model.head[0].weight.full_tensor()
    dense.load(own, {"head.0.bias": -torch.arange(5.0)}, [state], ExitStack())
    assert torch.equal(job.model.head[0].weight.full_tensor(), before)
    loaded = bias, job.optimizer.state[bias]["exp_avg"]
    assert [t.full_tensor().tolist() for t in loaded] == [[0, -1, -2, -3, -4], [0, 1, 2, 3, 4]]
    jobs.train(job, [1])


def test_some_whole_tensors_load_among_shards():
    ranks.run(2, load_a_part)


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)


def use_zero(folder):
    first_half(folder, None, zero)
    return fail_to_load(folder, jobs.new_job(None, zero))


def test_zero_redundancy_optimizer(tmp_path):
    jobs.assert_weights(ranks.run(2, use_zero, tmp_path), jobs.reference(3)[1])
    resumed = ranks.run(4, second_half, tmp_path, None, zero)
    jobs.assert_weights(resumed, jobs.reference(4)[1])


def use_fsdp1(folder):
    kr.save(folder, model := kr.shard(jobs.Model()))
    model.head = FullyShardedDataParallel(model.head, device_id=torch.device("cpu"))
    for call in (
        lambda: kr.save(folder, model),
        lambda: kr.load(folder, model),
        lambda: kr.optim.clip_grad_norm_(model, 1),
        lambda: kr.optim.clip_grad_value_(model, 1),
    ):
        with pytest.raises(kr.KeyrowError, match=r"FullyShardedDataParallel.*fully_shard"):
            call()
    with pytest.raises(kr.KeyrowError, match=r"FullyShardedDataParallel.*ignored_states"):
        FullyShardedDataParallel(jobs.Model(), device_id=torch.device("cpu"))


def test_fsdp1_is_refused(tmp_path):
    ranks.run(2, use_fsdp1, tmp_path)


def save_in_inference_mode(folder):
    jobs.train(job := jobs.new_job("root"), range(2))
    with torch.inference_mode():
        save(folder, job, extra={"loss": torch.ones(1)})
    jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


def test_a_validation_loop_may_save_in_inference_mode(tmp_path):
    expected = jobs.reference(4)[1]
    jobs.assert_weights(ranks.run(2, save_in_inference_mode, tmp_path), expected)
    jobs.assert_weights([second_half(tmp_path, None)], expected)


def warm_started(folder, layout):
    """The last layer is wider, a layer is renamed, and one is skipped after a step of its own."""
    model = jobs.Model()
    model.head[2] = nn.Linear(5, 2)
    model.head.insert(0, nn.Identity())
    model = kr.shard(model)
    job = jobs.job_of(jobs.spread(model, layout) if layout else model)
    jobs.train(job, [7])
    with torch.no_grad():
        jobs.loss_of(model, 9)
    report = kr.warm_start(
        folder,
        model,
        optimizers=job.optimizer,
        rename={"head.0": "head.1", "head.2": "head.3"},
        skip=["emb.transform_item.bias"],
    )
    assert report.missing == ["emb.transform_item.bias", "head.3.bias", "head.3.weight"]
    jobs.train(job, range(2, 4))
    return jobs.weights_of(model)


@pytest.mark.parametrize(("size", "layout"), [(2, "root"), (4, "layers"), (4, "hsdp")])
def test_a_warm_start_equals_that_of_one_process(tmp_path, size, layout):
    ranks.run(2, first_half, tmp_path, "nested")
    expected = warm_started(tmp_path, None)
    jobs.assert_weights(ranks.run(size, warm_started, tmp_path, layout), expected)


def warm_second_half(folder):
    job = jobs.new_job("nested")
    kr.warm_start(folder, job.model, optimizers=job.optimizer)
    jobs.train(job, range(2, 4))
    return jobs.weights_of(job.model)


def test_a_warm_start_of_the_same_model_goes_on_like_plain_torch(tmp_path):
    ranks.run(4, first_half, tmp_path, "root")
    jobs.assert_weights(ranks.run(2, warm_second_half, tmp_path), jobs.reference(4)[1])
