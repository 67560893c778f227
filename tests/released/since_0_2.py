"""The public objects that 0.2 has added, in the form of `objects`."""

from functools import partial

import torch

import keyrow as kr
from tests.released import runs
from tests.released.objects import (
    COLUMNS,
    EVENTS,
    IDS,
    join_file,
    loader,
    resume,
    train_on,
    train_table,
    trained_job,
    trained_table,
)

NEW_COLUMNS = {
    "Bucket": kr.Bucket([1, 4.5], column="price"),
    "Cross": kr.Cross("Id", "Bucket"),
    "optional": kr.Id(optional=True),
}
CSV_RECORD = {"price": " 1,75", "day": "03/04/2024"}
CSV_COLUMNS = {"price": kr.Float(), "day": kr.Int(format="%d/%m/%Y")}


def loader_with_all():
    joins = [join_file(), kr.Join(kr.MappedTable("mapped"), on="Id", name="j")]
    return loader("events.csv", columns=COLUMNS | NEW_COLUMNS, joins=joins)


def combined_job():
    model, optimizers = trained_job("Adam")
    return model, [kr.optim.Combined(*optimizers, torch.optim.SGD(model.parameters(), lr=0.01))]


def left_padded():
    return kr.Embeddings({"tile": runs.feature(trained_table(), "tile", pad="left")})


def warm_start():
    return kr.warm_start("checkpoint", runs.limited_job(seed=2)[0], skip=["source_SGD"])


def frozen(dtype=None):
    torch.manual_seed(1)
    model = kr.Embeddings(runs.shared() | {"mean": runs.transforms()["mean"]})
    return kr.freeze(runs.train(model, [runs.OPTIMIZERS["SGD"](model)]), dtype=dtype)


def look_up(model):
    return model(runs.draw(0, bags=3, weighted=True))


def load_frozen(state):
    model = frozen("int8")
    for buffer in model.buffers():
        buffer.zero_()
    model.load_state_dict(state)
    return look_up(model)


OBJECTS = {
    "OutOfRangeError": (lambda: kr.errors.OutOfRangeError("no luck"), repr),
    "Loader of new columns": (loader_with_all, list),
    "Encoder": (lambda: loader_with_all().encoder(), lambda encode: encode(EVENTS)),
    "Encoder of a Csv": (
        lambda: kr.Encoder(CSV_COLUMNS, csv=kr.Csv(decimal=",")),
        lambda encode: encode([CSV_RECORD]),
    ),
    "report of a warm start": (warm_start, vars),
    "Combined": (combined_job, resume),
    "Table of half rows": (
        partial(trained_table, stored_dtype="bfloat16"),
        lambda table: [table.read(IDS), str(table.stored_dtype)],
    ),
    "Table on a Disk": (lambda: trained_table(spill=kr.Disk("spill", resident=80)), train_table),
    "HostMemory": (lambda: kr.HostMemory(resident=80), lambda spill: spill.resident),
    "Table that falls back": (
        lambda: kr.Table(4, init=kr.MappedTable("mapped"), fall_back=True),
        lambda table: table.read(IDS),
    ),
    "Embeddings with left padding": (left_padded, train_on),
    "output with a mask": (lambda: look_up(left_padded().eval()), lambda out: out.mask("tile")),
    "frozen model": (frozen, look_up),
    "state_dict of a frozen model": (lambda: frozen("int8").state_dict(), load_frozen),
}
