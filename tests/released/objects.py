"""Every public object that 0.1 can pickle: how it is made, and how it is then used.

Paths are relative to the unpacked fixture, which must be the working directory.
"""

from functools import partial

import torch
from torch import nn

import keyrow as kr
from tests.released import runs

IDS = [1, 2, 3, 99]
ROWS = torch.arange(12.0).view(3, 4) / 8
EVENTS = {
    "user": [1, 1, 2, 3, 3, 3, 4],
    "price": [0.5, None, 2.0, 3.0, 4.0, 5.0, 6.0],
    "clicks": [3, 1, None, 0, 2, 9, 4],
    "tags": ["a|b", "c", "b|c|d", "a", "d", "a|c", "b"],
    "shares": ["1|2", "3", "4|5|6", "7", "8", "9|1", "2"],
    "place": [f"[{n}, 0.5]" for n in range(7)],
}
FILES = ["parquet", "orc", "arrow", "csv", "csv.gz", "jsonl", "json"]
COLUMNS = {
    "Id": kr.Id(keep_keys=True, column="user"),
    "IdList": kr.IdList("|", "shares", 2, True, column="tags"),
    "Float": kr.Float(-1.0, column="price"),
    "Int": kr.Int(7, column="clicks"),
    "FloatList": kr.FloatList(2, column="place", fill=0.0),
}
PAYLOAD = kr.Payload(4, format="json", field="f")
REDIS_URL = "unix://?path=redis.sock"


def plain(value):
    """As tensors and built-in types, which need no keyrow to be stored."""
    if isinstance(value, kr.Ragged):
        return plain([value.values, value.offsets, value.weights])
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if hasattr(value, "items"):
        return {name: plain(each) for name, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def loader(files=EVENTS, **options):
    return kr.Loader(files, **{"columns": COLUMNS, "batch_size": 3, **options})


def started_loader(files, **options):
    started = loader(files, shuffle=True, seed=5, **options)
    list(started), next(iter(started)), started.state_dict()
    # A pass that is under way stays behind in the process that made it.
    started.load_state_dict(started.state_dict())
    return started


def two_epochs(loader):
    return [loader.state_dict()["batch"], len(loader), list(loader), list(loader), loader.epoch]


def joined(join):
    return list(loader(joins=[join]))


def join_file():
    columns = {"side": kr.IdList("|", "shares", keep_keys=True, column="tags"), "n": kr.Int()}
    return kr.JoinFile("users.csv", on="Id", key="user", columns=columns)


def trained_table(**options):
    model = kr.Embeddings({"bag": kr.Feature(table := kr.Table(4, **options))})
    runs.train(model, [runs.OPTIMIZERS["Adam"](model)], ids=200)
    table.write(IDS[:3], ROWS)
    return table


def published_table():
    version = kr.publish(table := trained_table(), kr.SqliteStore("published.db"))
    table.remove([2]), table.write([99], ROWS[:1])
    return table, version


def publish_changes(pair):
    kr.publish(pair[0], store := kr.SqliteStore("published.db"), since=pair[1])
    return store.fetch(["1", "2", "99"])


def train_on(features):
    model = features if isinstance(features, nn.Module) else kr.Embeddings(features)
    return resume((model, [runs.OPTIMIZERS["Adam"](model)]))


def train_table(table):
    return train_on({"bag": kr.Feature(table)})


def trained_job(optimizer):
    model = kr.Embeddings(runs.transforms())
    optimizers = [runs.OPTIMIZERS[optimizer](model)]
    return runs.train(model, optimizers), optimizers


def resume(job):
    runs.train(*job, steps=range(10, 16), ids=200)
    return [runs.summary(job[0]), job[0].eval()(runs.draw(0, bags=3))]


def all_sources():
    sources = {"table": trained_table(), "mapped": kr.MappedTable("mapped"), "cache": cache()}
    return kr.Embeddings(
        {name: kr.Feature(s, column="one", wait=True) for name, s in sources.items()}
    )


def vectors(split):
    model = kr.Embeddings(runs.shared())
    runs.train(model, [runs.OPTIMIZERS["SGD"](model)])
    with torch.no_grad():
        out = model(runs.draw(0, bags=3, weighted=True))
    if split:
        dict(out)
    return out


def sqlite_store():
    return kr.SqliteStore("rows.db", key="item:{id}")


def cache(payload=PAYLOAD, policy=None):
    return kr.Cache(sqlite_store(), payload, 10, policy)


def read_and_close(cache):
    with cache:
        return [cache.read(IDS), cache.stats()["requested"]]


def round_trip(payload, store=None):
    store = store or kr.SqliteStore("scratch.db", key="{group}:{id}" if payload.group else "{id}")
    kr.publish(kr.MappedTable("mapped"), store, payload)
    return [read_and_close(kr.Cache(store, payload)), store.fetch(["1", "7:1"], payload.field)]


def build(builder):
    with builder:
        builder.append(IDS[:3], ROWS)
    return [str(kr.MappedTable("built").stored_dtype), kr.MappedTable("built").read(IDS)]


def caught(call):
    try:
        call()
    except kr.KeyrowError as error:
        return error


def raised(error):
    def throw():
        raise error

    return [type(caught(throw)).__name__, str(error)]


def named(thing):
    """A class or function, which is pickled as its module and name, must be the public one."""
    homes = kr, kr.errors, kr.losses, kr.metrics, kr.ops, kr.optim
    return any(getattr(home, thing.__name__, None) is thing for home in homes)


def public_names():
    found = [getattr(kr, name) for name in kr.__all__]
    for module in [each for each in found if not callable(each)]:
        found += [getattr(module, name) for name in getattr(module, "__all__", vars(module))]
    return [each for each in found if callable(each) and named(each)]


ERRORS = "Keyrow InvalidValue InvalidType MissingKey MissingFile Storage Format Store StoreTimeout"
ERRORS = [f"{name}Error" for name in [*ERRORS.split(), "Usage", "Rank", "MissingDependency"]]
LIMITS = {"capacity": 70, "evict": "lfu", "ttl_steps": 4, "admit_after": 2, "max_waiting": 40}
POLICY = kr.EnrichmentPolicy(batch_size=2, retries=0, missing_ttl_s=None, client_id="old")

OBJECTS = {
    "classes and functions": (public_names, lambda things: [named(each) for each in things]),
    **{name: (partial(getattr(kr.errors, name), "no luck"), raised) for name in ERRORS},
    "error of to_ids": (lambda: caught(lambda: kr.to_ids([1, 1.5])), raised),
    "error of a builder": (
        lambda: caught(lambda: kr.MappedTable.create("twice", [1, 1], ROWS[:2])),
        raised,
    ),
    "error of a row": (
        lambda: caught(lambda: kr.MappedTable.create("big", [1], [[1e9]], dtype="float16")),
        raised,
    ),
    "Ragged": (
        lambda: runs.draw(0, bags=4, weighted=True)["bag"],
        lambda bags: [bags, bags.to_padded()],
    ),
    "Normal": (lambda: kr.Normal(0.2), lambda init: train_table(kr.Table(4, init=init, seed=1))),
    "Table, empty": (lambda: kr.Table(3), train_table),
    "Table": (trained_table, train_table),
    "Table with LRU": (partial(trained_table, capacity=70, init=kr.Normal(0.1)), train_table),
    "Table with all limits": (partial(trained_table, **LIMITS), train_table),
    "Table with a source": (
        lambda: kr.Table(4, init=kr.MappedTable("mapped")),
        lambda table: [table.read(IDS), table(torch.tensor(IDS))],
    ),
    "Table, frozen": (
        lambda: trained_table().requires_grad_(False),
        lambda t: t(torch.tensor(IDS)),
    ),
    "Table, published": (published_table, publish_changes),
    "Feature": (runs.transforms, train_on),
    "Embeddings": (lambda: kr.Embeddings(runs.shared()), train_on),
    "Embeddings of all sources": (all_sources, lambda model: model({"one": torch.tensor(IDS)})),
    "output": (partial(vectors, False), lambda out: [out.concat(), out]),
    "output, split": (partial(vectors, True), lambda out: [out.concat(), out]),
    **{name: (partial(trained_job, name), resume) for name in runs.OPTIMIZERS},
    "MappedTable": (lambda: kr.MappedTable("mapped"), lambda table: table.read(IDS)),
    "builder": (lambda: kr.MappedTable.builder("built", dtype="float16"), build),
    **{
        name: (partial(COLUMNS.get, name), lambda kind: list(loader(columns={"x": kind})))
        for name in COLUMNS
    },
    "Csv": (
        lambda: kr.Csv(",", "utf-8", ["a", "b", "c", "d"], ".", skip_rows=1),
        lambda csv: list(loader("users.csv", columns={"d": kr.Int()}, csv=csv)),
    ),
    "Join": (lambda: kr.Join(kr.MappedTable("mapped"), on="Id", name="j", missing="drop"), joined),
    "Join of a Cache": (lambda: kr.Join(cache(), on="Id", name="j"), joined),
    "JoinFile": (join_file, joined),
    "Loader": (lambda: loader(joins=[join_file()]), two_epochs),
    "Loader of groups": (partial(started_loader, EVENTS, group_by="Id"), two_epochs),
    "Loader of a rank": (partial(started_loader, EVENTS, rank=1, world_size=2), two_epochs),
    **{f"Loader of {end}": (partial(started_loader, f"events.{end}"), two_epochs) for end in FILES},
    "batch": (lambda: next(iter(loader())), dict),
    "Payload": (lambda: kr.Payload(4, dtype=torch.float16, group=7, field="f"), round_trip),
    "PayloadFormat": (
        lambda: list(kr.PayloadFormat),
        lambda formats: [round_trip(kr.Payload(4, format=each)) for each in formats],
    ),
    "EnrichmentPolicy": (lambda: POLICY, lambda p: [p.client_id, read_and_close(cache(policy=p))]),
    "Cache": (
        lambda: cache([PAYLOAD, kr.Payload(2, format="json", field="f", index=1)], POLICY),
        read_and_close,
    ),
    "SqliteStore": (sqlite_store, lambda store: store.fetch(["item:1", "item:99"], "f")),
    "RedisStore": (lambda: kr.RedisStore(REDIS_URL), partial(round_trip, PAYLOAD)),
}


def load_checkpoint():
    model, optimizers = job = runs.limited_job(seed=2)
    events = loader("events.csv", shuffle=True, seed=5)
    extra = kr.load("checkpoint", model, optimizers=optimizers, loader=events)
    return [extra, torch.rand(2), list(events), runs.summary(model), resume(job)]


def load_state_dicts():
    model, optimizers = job = runs.limited_job(seed=2)
    for part, state in zip([model, *optimizers], torch.load("state-dicts.pt"), strict=True):
        part.load_state_dict(state)
    return [runs.summary(model), resume(job)]


SAVED = {"checkpoint": load_checkpoint, "state_dict": load_state_dicts}
