"""A training step on two gloo ranks, of one thread each, against TorchRec with its own plan."""

import os
import tempfile

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from benchmarks import harness, workloads
from benchmarks.workloads import DISTRIBUTIONS, SHAPES, Keyrow, Shape

RANKS = 2


class TorchRec:
    def __init__(self, shape: Shape):
        self.shape, self.names = shape, [f"f{n}" for n in range(shape.tables)]
        first = torch.cat([rows for _, rows in workloads.first_rows(shape)])
        configs = [
            torchrec.EmbeddingBagConfig(shape.rows, shape.width, name, feature_names=[name])
            for name in self.names
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(
            RowWiseAdagrad, bags.parameters(), {"lr": workloads.LR, "eps": 1e-8}
        )
        self.model = DistributedModelParallel(bags, device=torch.device("cpu"))
        for weight in self.model.state_dict().values():
            for shard in weight.local_shards():
                (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
                shard.tensor.copy_(first[row : row + rows, column : column + columns])

    def prepare(self, numbers: torch.Tensor) -> None:
        lengths = torch.full(
            (self.shape.tables * self.shape.batch,), self.shape.bag, dtype=torch.int32
        )
        self.batches = [
            torchrec.KeyedJaggedTensor(self.names, own.flatten(), lengths=lengths)
            for own in numbers
        ]
        # Its output has the features in the order of its plan.
        self.order = [self.names.index(name) for name in self.model(self.batches[0]).wait().keys()]  # noqa: SIM118
        self.gradient = self.reordered(workloads.gradient_for(self.shape), self.order)

    def reordered(self, matrix: torch.Tensor, order) -> torch.Tensor:
        return matrix.view(len(matrix), len(order), -1)[:, order].flatten(1)

    def __call__(self, step: int) -> torch.Tensor:
        out = self.model(self.batches[step % len(self.batches)]).wait().values()
        out.backward(self.gradient)
        return out


def run(rank: int, folder: str) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(RANKS)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = []
    for shape in SHAPES:
        sides = {"ours": Keyrow(shape), "theirs": TorchRec(shape)}
        for distribution in DISTRIBUTIONS:
            for side in sides.values():
                side.prepare(workloads.draw(shape, distribution, 66, seed=rank))
            ours, theirs = sides.values()
            workloads.check_same(lambda step: theirs.reordered(ours(step), theirs.order), theirs)
            results.append(
                [shape.name, distribution, *harness.cells(*harness.alternate(sides).values())]
            )
        sides = side = ours = theirs = None
    if rank == 0:
        print(harness.describe_machine("torchrec"), "\n")
        harness.print_table(["Shape", "Ids", "keyrow ms", "TorchRec ms", "Ratio"], results)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (scratch,), RANKS)
