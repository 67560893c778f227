"""The demo's model, its training and its test."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import keyrow as kr
from keyrow.cli import common
from keyrow.cli.demo import movielens
from keyrow.disk import durable
from keyrow.errors import InvalidValueError
from keyrow.lookups.feature import Pool

_DIM, _BATCH, _LIKED, _STEPS_A_SAVE = 16, 1024, 4.0, 5000


class Settings(NamedTuple):
    folder: Path | None
    loss: str
    epochs: int
    checkpoint: Path | None
    store: str | None
    device: str
    export: Path | None
    stored_dtype: str


class Recommender(nn.Module):
    """Gives two logits, for "not liked" and "liked"."""

    def __init__(self, device: str, stored_dtype: str = "float32") -> None:
        super().__init__()
        pools: dict[str, Pool] = {"userId": "sum", "movieId": "sum", "genres": "mean"}
        self.embeddings = kr.Embeddings(
            {
                name: kr.Feature(
                    kr.Table(_DIM, device=device, stored_dtype=stored_dtype), pool=pool
                )
                for name, pool in pools.items()
            }
        )
        width = len(pools) * _DIM + movielens.CONTENT_DIM
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.head(torch.cat([self.embeddings(batch).concat(), batch["content"]], dim=1))


def run(settings: Settings) -> dict[str, Any] | None:
    """The report, on rank 0."""
    with ExitStack() as stack:
        rank, ranks = stack.enter_context(_ranks(settings.device))
        if settings.export and rank == 0:  # a bad path should not cost the training
            with durable.storage_errors("write", folder := durable.local_path(settings.export)):
                durable.make_folder(folder)
        torch.manual_seed(0)
        model = kr.shard(Recommender(settings.device, settings.stored_dtype))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keyrow-demo-")))
        data = movielens.prepare(settings.folder, scratch)
        content: Any = data.content
        if settings.store:
            url = str(scratch / "store.db") if settings.store == "sqlite" else settings.store
            kr.publish(content, store := common.store_at(url, "keyrow-demo:movie:{id}"))
            content = stack.enter_context(kr.Cache(store, kr.Payload(content.dim)))
        joins: list[Any] = [data.genres, kr.Join(content, on="movieId", name="content")]

        def loader(rows: Any, batch_size: int, **options: Any) -> kr.Loader:
            options |= {"columns": movielens.RATINGS, "joins": joins, "device": settings.device}
            return kr.Loader(rows, batch_size=batch_size, **options)

        group_by = None if settings.loss == "bce" else "list"
        batches = loader(data.train, max(_BATCH // ranks, 1), shuffle=True, group_by=group_by)
        report = {"loss": str(settings.loss), "ranks": ranks, "train_ratings": data.train_count}
        report |= _train(model, batches, settings, rank, ranks)
        report |= _test(model, loader(data.test, 1 << 14), data)
        version = kr.export(settings.export, model) if settings.export else None
        report |= {"exported_version": version, "user": data.user}
        if settings.export is None:
            report["recommendations"] = _recommend(model.eval(), joins, data, settings.device)
        elif rank == 0:  # a served model has all rows, and needs no other rank
            served = kr.Served(settings.export, Recommender(settings.device), version=version)
            report["recommendations"] = _recommend(served, joins, data, settings.device)
        report["cache"] = content.stats() if settings.store else None
    return report if rank == 0 else None


@contextmanager
def _ranks(device: str) -> Iterator[tuple[int, int]]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, 1
        return
    on_gpus = device.startswith("cuda") and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _loss(kind: str, logits: Tensor, batch: dict[str, Any]) -> Tensor:
    liked = batch["rating"] >= _LIKED
    if kind == "jrc":
        return kr.losses.jrc_loss(logits, liked, batch["userId"])
    if kind == "listwise":
        return kr.losses.listwise_rank_loss(logits[:, 1] - logits[:, 0], liked, batch["userId"])
    return nn.functional.cross_entropy(logits, liked.long(), reduction="sum") / max(len(liked), 1)


def _train(
    model: Any, loader: kr.Loader, settings: Settings, rank: int, ranks: int
) -> dict[str, Any]:
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizers = [
        kr.optim.Adagrad(model, lr=0.05),
        torch.optim.Adam(model.head.parameters(), lr=0.003),
    ]
    state: dict[str, Any] = {"optimizers": optimizers, "loader": loader}
    resumed, extra = None, {"loss": str(settings.loss)}
    if settings.checkpoint:
        with suppress(FileNotFoundError):
            if (saved := kr.load(settings.checkpoint, model, **state)) != extra:
                raise InvalidValueError(
                    f"{settings.checkpoint} was trained with {saved}; use another folder"
                )
            resumed = loader.epoch

    step = loader.epoch * len(loader) + loader.state_dict()["batch"]
    samples, started = 0, None
    with common.progress_bar("Training steps", shown=rank == 0) as move:
        while loader.epoch < settings.epochs:
            for batch in loader:
                _loss(settings.loss, wrapped(batch), batch).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                move(step := step + 1, settings.epochs * len(loader))
                if settings.checkpoint and not (step % _STEPS_A_SAVE and step % len(loader)):
                    kr.save(settings.checkpoint, model, extra=extra, **state)
                # The clock starts after the first step, which may compile kernels.
                samples += len(batch["rating"]) * ranks if started else 0
                started = started or time.perf_counter()
    speed = round(samples / (time.perf_counter() - started)) if started and samples else None
    return {"resumed_at_epoch": resumed, "samples_per_second": speed}


@torch.no_grad()
def _predict(model: nn.Module, loader: kr.Loader) -> dict[str, Tensor]:
    """The loader's plain columns and the scores, on the host."""
    model.eval()
    parts = {name: [torch.empty(0, dtype=torch.int64)] for name in (*movielens.RATINGS, "score")}
    for batch in loader:
        batch["score"] = model(batch).diff()[:, 0]
        for name in parts.keys() & batch.keys():
            parts[name].append(batch[name].cpu())
    return {name: torch.cat(values) for name, values in parts.items()}


@torch.no_grad()
def _recommend(model: Any, joins: list[Any], data: movielens.MovieLens, device: str) -> list[str]:
    """The titles of the best five movies that the user has not rated."""
    movies = np.setdiff1d(np.intersect1d(data.trained_movies, list(data.titles)), data.rated)
    request = {"userId": np.full(len(movies), data.user), "movieId": movies}
    encode = kr.Encoder(dict.fromkeys(request, kr.Id()), joins=joins, device=device)
    best = model(encode(request)).diff()[:, 0].argsort(descending=True)[:5]
    return [data.titles[movie] for movie in movies[best.numpy(force=True)]]


def _test(model: nn.Module, loader: kr.Loader, data: movielens.MovieLens) -> dict[str, Any]:
    columns, group = _predict(model, loader), dist.group.WORLD
    scores, liked = columns["score"], columns["rating"] >= _LIKED
    unseen = ~torch.isin(columns["movieId"], torch.from_numpy(data.trained_movies))
    figures = {
        "auc": kr.metrics.auc(scores, liked, group=group),
        "gauc": kr.metrics.grouped_auc(scores, liked, columns["userId"], group=group),
        "unseen_auc": kr.metrics.auc(scores[unseen], liked[unseen], group=group),
    }
    counts = torch.tensor([len(scores), int(unseen.sum())], device=next(model.parameters()).device)
    if group is not None:
        dist.all_reduce(counts)
    known = {name: None if math.isnan(value) else value for name, value in figures.items()}
    return known | dict(zip(("test_ratings", "unseen_ratings"), counts.tolist(), strict=True))
