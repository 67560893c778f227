"""Store what the keyrow on the path makes of `runs` and `objects`.

With a release on the path: `python -m tests.released.make tests/fixtures/release-X.Y.zip`.
"""

import gzip
import json
import os
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import torch
from pyarrow import csv, feather, orc, parquet

import keyrow as kr
from tests.released import objects, runs, since_0_2

OBJECTS = objects.OBJECTS | since_0_2.OBJECTS


class RelativePickler(pickle._Pickler):
    """Paths are stored relative, and made absolute again where they are opened.

    Only the pickler that is written in Python lets a string be replaced.
    """

    def save(self, value, save_persistent_id=True):
        if isinstance(value, str | Path) and os.getcwd() in str(value):
            is_path = os.path.isabs(value)  # or else a label that quotes one
            value = type(value)(str(value).replace(os.getcwd() + os.sep, ""))
            if is_path:
                absolute = Path.absolute if isinstance(value, Path) else os.path.abspath
                return self.save_reduce(absolute, (value,))
        return super().save(value, save_persistent_id)


def write_inputs():
    events = pa.table(objects.EVENTS)
    parquet.write_table(events, "events.parquet", row_group_size=3)
    orc.write_table(events, "events.orc")
    feather.write_feather(events, "events.arrow")
    csv.write_csv(events, "events.csv")
    Path("events.csv.gz").write_bytes(gzip.compress(Path("events.csv").read_bytes()))
    Path("events.json").write_text(json.dumps(events.to_pylist(), indent=1))
    Path("events.jsonl").write_text("".join(json.dumps(row) + "\n" for row in events.to_pylist()))
    Path("users.csv").write_text("user,tags,shares,n\n1,x|y,1|2,10\n3,z,3,30\n")
    mapped = kr.MappedTable.create("mapped", objects.IDS[:3], objects.ROWS)
    kr.publish(mapped, objects.sqlite_store(), objects.PAYLOAD)


def write_saves():
    model, optimizers = runs.limited_job(seed=1)
    events = objects.loader("events.csv", shuffle=True, seed=5)
    next(iter(events))
    job = {"optimizers": optimizers, "loader": events}
    for steps in range(8), range(8, 10):
        runs.train(model, optimizers, steps, ids=200)
        kr.save("checkpoint", model, **job, extra={"step": steps.stop}, incremental=steps.start > 0)
    torch.save([part.state_dict() for part in (model, *optimizers)], "state-dicts.pt")


def use_pickle(name):
    with Path("pickles", f"{name}.pickle").open("rb") as file:
        thing = pickle.load(file)
    if name != "RedisStore":
        return OBJECTS[name][1](thing)
    from tests.servers import Server

    with Server("--unixsocket", Path("redis.sock").absolute()):
        return OBJECTS[name][1](thing)


def main(archive):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs(), write_saves(), os.mkdir("pickles")
        for name, (make, _) in OBJECTS.items():
            torch.manual_seed(1)
            with Path("pickles", f"{name}.pickle").open("wb") as file:
                RelativePickler(file).dump(make())
        results = {"runs": {name: run() for name, run in runs.RUNS.items()}, "pickles": {}}
        for name in OBJECTS:
            with tempfile.TemporaryDirectory() as copy:  # a use may write
                shutil.copytree(folder, copy, dirs_exist_ok=True)
                with chdir(copy):
                    results["pickles"][name] = use_pickle(name)
        results["saved"] = {name: load() for name, load in objects.SAVED.items()}
        torch.save(objects.plain(results), "results.pt")
        for file in filter(Path.is_file, Path().rglob("*")):
            assert Path(folder).name.encode() not in file.read_bytes(), f"{file} holds a path"
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
