"""A DLRM-style click model on Criteo's layout, with DDP, gradient accumulation and resuming.

    python examples/click_through.py [FILES] [--checkpoint DIR]
    torchrun --nproc-per-node 2 examples/click_through.py 'day_*.gz' --checkpoint DIR

A row is a label, 13 counts and 26 hex ids, with tabs between, no header, and many blanks. Without
files, a small log of that shape is made up.
"""

import argparse
import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import keyrow as kr

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = {
    "label": kr.Float(),
    **{name: kr.Float(fill=0) for name in COUNTS},
    **{name: kr.Id() for name in IDS},  # a blank is an id like any other
}
DIM, ACCUMULATED, STEPS_A_SAVE = 16, 2, 1000


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = kr.Embeddings(
            {
                name: kr.Feature(kr.Table(DIM, init=0.1, capacity=2_000_000, admit_after=2))
                for name in IDS
            }
        )
        self.bottom = nn.Sequential(nn.Linear(len(COUNTS), 64), nn.ReLU(), nn.Linear(64, DIM))
        pairs = len(IDS) * (len(IDS) + 1) // 2
        self.top = nn.Sequential(nn.Linear(DIM + pairs, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(torch.stack([batch[name] for name in COUNTS], 1).clamp(min=0).log1p())
        vectors = torch.cat([dense, self.embeddings(batch).concat()], 1).unflatten(1, (-1, DIM))
        first, second = torch.triu_indices(len(IDS) + 1, len(IDS) + 1, offset=1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT)[:, first, second]], 1))[:, 0]


def made_up_log(path: Path, rows: int = 30_000) -> Path:
    random = np.random.default_rng(0)
    counts, ids = random.poisson(3, (rows, len(COUNTS))), random.zipf(1.3, (rows, len(IDS))) % 2**32
    clicked = random.logistic(size=rows) + 2 * (ids[:, 0] % 2) + counts[:, 0] > 5
    cells = np.hstack([counts.astype(str), np.char.mod("%08x", ids * 2654435761 % 2**32)])
    cells[random.random(cells.shape) < 0.1] = ""
    np.savetxt(path, np.column_stack([clicked.astype(int), cells]), "%s", "\t")
    return path


def main(files: list[str] | Path, checkpoint: str, epochs: int) -> None:
    torch.manual_seed(0)
    model = kr.shard(Dlrm())
    ddp = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else None
    optimizers = (
        kr.optim.RowwiseAdagrad(model, lr=0.05),
        torch.optim.Adam(model.parameters(), 0.003),
    )
    csv = kr.Csv(delimiter="\t", names=list(COLUMNS))
    loader = kr.Loader(files, columns=COLUMNS, batch_size=256, shuffle=True, csv=csv)
    state: dict[str, Any] = {"optimizers": optimizers, "loader": loader}
    seen = 0
    with suppress(FileNotFoundError):
        seen = kr.load(checkpoint, model, **state)

    while loader.epoch < epochs:
        recent: list[tuple[torch.Tensor, torch.Tensor]] = []
        for batch in loader:
            seen += 1
            ends_epoch = seen % len(loader) == 0
            steps = ends_epoch or seen % ACCUMULATED == 0
            with ddp.no_sync() if ddp and not steps else nullcontext():
                scores = (ddp or model)(batch)
                loss = nn.functional.binary_cross_entropy_with_logits(scores, batch["label"])
                (loss / ACCUMULATED).backward()
            recent = [*recent[-49:], (scores.detach(), batch["label"])]
            if steps:
                kr.optim.clip_grad_norm_(model, 1.0)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            if ends_epoch or seen % (ACCUMULATED * STEPS_A_SAVE) == 0:
                kr.save(checkpoint, model, extra=seen, incremental=not ends_epoch, **state)
        # Each batch was scored before it was trained on.
        auc = kr.metrics.auc(*map(torch.cat, zip(*recent, strict=True)), group=dist.group.WORLD)
        if os.environ.get("RANK", "0") == "0":
            print(f"Epoch {loader.epoch}: AUC of the last batches {auc:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--checkpoint", default="click-checkpoint")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        files = arguments.files or made_up_log(Path(scratch) / "log.tsv")
        main(files, arguments.checkpoint, arguments.epochs)
    if dist.is_initialized():
        dist.destroy_process_group()
