"""A ranking service that takes up each version that a trainer exports, while it answers.

    python examples/fastapi_service.py train FOLDER &
    python examples/fastapi_service.py serve FOLDER
    curl localhost:8000/rank -H 'content-type: application/json' \\
        -d '[{"user": "ann", "item": 7}, {"user": "ann", "item": 8}]'

The data are made up: even items get clicks, and each hour brings new ones. This needs `fastapi` and
`uvicorn`.
"""

import argparse
import logging
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from torch import nn

import keyrow as kr

FEATURES = {"user": kr.Id(), "item": kr.Id()}
HOURS_A_DAY = 24


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = kr.Embeddings(
            {name: kr.Feature(kr.Table(8, ttl_steps=200)) for name in FEATURES}
        )
        self.head = nn.Linear(8 * len(FEATURES), 1)
        # A buffer is exported with the weights, so an answer can say how fresh it is.
        self.hours = nn.Buffer(torch.tensor(0))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.head(self.embeddings(batch).concat())[:, 0]


def log_of(hour: int) -> dict[str, Any]:
    random = np.random.default_rng(hour)
    items, users = random.integers(200, size=8192) + 100 * hour, random.choice(["ann", "bo"], 8192)
    return {"user": users, "item": items, "click": items % 2 == 0}


def train(folder: str, hours: int, pause_s: float) -> None:
    torch.manual_seed(0)
    model = Ranker()
    optimizers = kr.optim.Adagrad(model, lr=0.3), torch.optim.Adam(model.parameters(), lr=0.03)
    for hour in range(hours):
        for batch in kr.Loader(
            log_of(hour), columns=FEATURES | {"click": kr.Float()}, batch_size=256
        ):
            nn.functional.binary_cross_entropy_with_logits(model(batch), batch["click"]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        model.hours.add_(1)
        # A delta grows until the next full export, so there is one of those each day.
        version = kr.export(folder, model, dtype="int8", incremental=hour % HOURS_A_DAY > 0)
        print(f"Exported version {version}", flush=True)
        time.sleep(pause_s)


def first_version(folder: str, pause_s: float) -> kr.Served[Ranker]:
    while True:
        try:
            return kr.Served(folder, Ranker(), verify=True)
        except FileNotFoundError as error:
            logging.warning("Waiting, since %s", error)
            time.sleep(pause_s)


def service(folder: str, pause_s: float) -> FastAPI:
    served, encode, closing = (
        first_version(folder, pause_s),
        kr.Encoder(FEATURES),
        threading.Event(),
    )

    def keep_fresh() -> None:
        while not closing.wait(pause_s):
            try:
                served.refresh()
            except kr.KeyrowError:
                logging.exception("Version %d goes on serving", served.version)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        served(encode([{"user": "", "item": 0}]))  # loads the kernels before the first request
        (refresher := threading.Thread(target=keep_fresh)).start()
        yield
        closing.set()
        refresher.join()

    app = FastAPI(lifespan=lifespan)

    @app.post("/rank")
    def rank(records: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            batch = encode(records)
        except kr.KeyrowError as error:  # it names the record and the field
            raise HTTPException(422, str(error)) from None
        with served.pinned() as model:
            return {"hours": model.hours.item(), "scores": model(batch).sigmoid().tolist()}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("folder")
    parser.add_argument("--hours", type=int, default=48, help="how many to train for")
    parser.add_argument("--pause", type=float, default=2, help="seconds between exports or looks")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.role == "train":
        train(arguments.folder, arguments.hours, arguments.pause)
    else:
        torch.set_num_threads(1)  # the requests are what runs side by side
        app = service(arguments.folder, arguments.pause)
        uvicorn.run(app, host="127.0.0.1", port=arguments.port, access_log=False)
