"""What 0.1 stored still opens, and does what it did then. `released/make.py` made the fixture."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from tests.released import objects, runs
from tests.released.make import use_pickle

ARCHIVE = Path(__file__).with_name("fixtures") / "release-0.1.zip"
with zipfile.ZipFile(ARCHIVE) as archive, archive.open("results.pt") as file:
    RESULTS = torch.load(file)


@pytest.fixture
def unpacked(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("old")  # short, since the path of a socket must be
    shutil.unpack_archive(ARCHIVE, folder)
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


@pytest.mark.parametrize("name", RESULTS["pickles"])
def test_a_pickle_opens_and_works(name, unpacked, request):
    if name == "RedisStore":
        request.getfixturevalue("servers")
    assert_same(objects.plain(use_pickle(name)), RESULTS["pickles"][name])


@pytest.mark.parametrize("name", RESULTS["saved"])
def test_a_saved_job_trains_on(name, unpacked):
    assert_same(objects.plain(objects.SAVED[name]()), RESULTS["saved"][name])


@pytest.mark.parametrize("name", RESULTS["runs"])
def test_the_same_seeds_train_to_the_same_weights(name, set_threads):
    set_threads(4)
    assert_same(runs.RUNS[name](), RESULTS["runs"][name])
