"""What each release stored still opens, and does what it did. `released/make.py` stored it."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from tests.released import objects, runs
from tests.released.make import use_pickle

ARCHIVES = {r: Path(__file__).with_name("fixtures") / f"release-{r}.zip" for r in ("0.1", "0.2")}
RESULTS = {}
for release, path in ARCHIVES.items():
    with zipfile.ZipFile(path) as archive, archive.open("results.pt") as file:
        RESULTS[release] = torch.load(file)


def for_each(kind):
    cases = [(release, name) for release in RESULTS for name in RESULTS[release][kind]]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture
def unpacked(release, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("old")  # short, since the path of a socket must be
    shutil.unpack_archive(ARCHIVES[release], folder)
    monkeypatch.chdir(folder)


def assert_same(now, then, place="result"):
    """Processors differ in fused multiply-add. A dict, such as `stats()`, may have gained keys."""
    if isinstance(then, dict):
        for key in then:
            assert_same(now[key], then[key], f"{place}[{key!r}]")
    elif isinstance(then, list):
        for position, pair in enumerate(zip(now, then, strict=True)):
            assert_same(*pair, f"{place}[{position}]")
    elif isinstance(then, torch.Tensor):
        tolerance = 1e-6 if then.is_floating_point() else 0
        torch.testing.assert_close(
            now, then, rtol=tolerance, atol=tolerance, msg=lambda text: f"{place}: {text}"
        )
    else:
        assert now == then, place


@for_each("pickles")
def test_a_pickle_opens_and_works(release, name, unpacked, request):
    if name == "RedisStore":
        request.getfixturevalue("servers")
    assert_same(objects.plain(use_pickle(name)), RESULTS[release]["pickles"][name])


@for_each("saved")
def test_a_saved_job_trains_on(release, name, unpacked):
    assert_same(objects.plain(objects.SAVED[name]()), RESULTS[release]["saved"][name])


@for_each("runs")
def test_the_same_seeds_train_to_the_same_weights(release, name, set_threads):
    set_threads(4)
    assert_same(runs.RUNS[name](), RESULTS[release]["runs"][name])
