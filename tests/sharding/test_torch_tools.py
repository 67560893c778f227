"""Other tools' checkpoints and loaders keep every rank's rows, or say that they cannot."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader, IterableDataset

import keyrow as kr
from tests import ranks
from tests.reference import contents

IDS = torch.arange(20)
LONE = "holds only this rank's rows"


def new_model():
    table = kr.Table(2, seed=1, capacity=50, ttl_steps=9, admit_after=12)
    return kr.Embeddings({"user": kr.Feature(table)})


def train(model, ids=IDS, occurrences=12):
    """The same step on any number of ranks that divides 6."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    optimizer = kr.optim.Adam(model, lr=0.1)
    model({"user": ids.repeat(occurrences // size)}).concat().square().mean().backward()
    optimizer.step()
    return model


def first_half():
    return train(train(kr.shard(new_model())), torch.tensor([0, 77]), 6)


def second_half(state):
    (model := kr.shard(new_model())).load_state_dict(state)
    return contents(train(model, torch.tensor([1, 77]), 6).source_user)


def save_with_dcp(folder):
    with pytest.warns(match=LONE):
        state = first_half().state_dict()
    dcp.save({"model": state}, checkpoint_id=folder)
    return state


@pytest.mark.parametrize("size", [1, 2, 3])
def test_dcp_keeps_every_shard_and_they_load_on_any_number_of_ranks(tmp_path, size):
    ranks.run(2, save_with_dcp, tmp_path / "dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")["model"]
    shards = ranks.run(size, second_half, state) if size > 1 else [second_half(state)]
    actual = {key: row for shard in shards for key, row in shard.items()}
    assert (sum(map(len, shards)), 77 in actual) == (21, True)
    torch.testing.assert_close(actual, second_half(first_half().state_dict()), rtol=0, atol=1e-5)


def load_own_shard(states, spelling):
    own = states[dist.get_rank()]
    if spelling == "mixed":  # as torch.distributed.checkpoint.load leaves the plain names
        own = own | {key: value for key, value in states[0].items() if "shard_" not in key}
    if spelling == "plain":
        own = {key: own[key] for key in own if "shard_" not in key}
    return len(second_half(own))


def test_a_lone_shard_loads_only_in_its_own_place(tmp_path):
    states = ranks.run(2, save_with_dcp, tmp_path)
    for spelling in "whole", "mixed", "plain":
        assert sum(ranks.run(2, load_own_shard, states, spelling)) == 21
    for strict in True, False:
        with pytest.raises(kr.KeyrowError, match=r"source_user.*rank 0 of 2.*keyrow\.save"):
            new_model().load_state_dict(states[0], strict=strict)
    plain = {name: states[0][name] for name in states[0] if "shard_" not in name}
    with pytest.raises(kr.KeyrowError, match="rank 0 of 2"):
        new_model().load_state_dict(plain)
    for error in ranks.outcomes(3, second_half, states[1]):
        assert "only some shards" in str(error)


def test_version_1_of_the_shards_state_dicts_still_loads():
    table = kr.Table(1)
    table.load_state_dict(load_file(Path(__file__).parents[1] / "fixtures/shards-v1.safetensors"))
    assert contents(table) == {key: [key] for key in range(6)}


def as_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1")


def new_loader():
    return kr.Loader({"user": IDS}, columns={"user": kr.Id()}, batch_size=5)


def fit_with_lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.table, self.head = kr.Table(4), nn.Linear(4, 1)

        def configure_optimizers(self):
            return [kr.optim.SGD(self, lr=0.1), torch.optim.SGD(self.parameters(), lr=0.1)]

        def training_step(self, batch):
            self.manual_backward(self.head(self.table(batch["user"])).sum())
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    as_launched()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[LightningEnvironment()],
        callbacks=[ModelCheckpoint(folder, "model")],
    )
    with pytest.warns(match=f"{LONE}.*ModelCheckpoint"):
        trainer.fit(kr.shard(Model()), new_loader())


def test_lightnings_checkpoint_of_shards_warns_and_does_not_pass_for_the_whole(tmp_path):
    ranks.run(2, fit_with_lightning, tmp_path, fresh=True)
    whole = nn.ModuleDict({"table": kr.Table(4), "head": nn.Linear(4, 1)})
    with pytest.raises(kr.KeyrowError, match="only some shards"):
        whole.load_state_dict(torch.load(tmp_path / "model.ckpt")["state_dict"])


class Wrapper(IterableDataset):
    def __iter__(self):
        for batch in new_loader():
            yield from batch["user"]


def load_with_accelerate():
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    as_launched()
    for dispatch, data, size in (True, new_loader(), None), (False, Wrapper(), 2):
        settings = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=settings)
        with pytest.raises(kr.KeyrowError, match=r"out of prepare\(\)"):
            list(accelerator.prepare(DataLoader(data, batch_size=size)))
    return [user for batch in accelerator.prepare(new_loader()) for user in batch["user"].tolist()]


def test_accelerate_may_not_deal_a_ranks_rows_again():
    first, second = ranks.run(2, load_with_accelerate, fresh=True)
    assert sorted(first + second) == IDS.tolist()
