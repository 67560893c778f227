"""A page's `python` blocks run in order, in an empty folder. `py` blocks are fragments."""

import re
import runpy
from pathlib import Path

import pytest

import keyrow as kr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These run in tests/torchrec, where TorchRec is installed.
TORCHREC_PAGES = ["migrating.md"]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run_page(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("page.py").write_text(code_of(page))
    assert runpy.run_path("page.py")["kr"] is kr


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page.name not in TORCHREC_PAGES],
    ids=lambda page: page.name,
)
def test_code_runs(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_fragments_parse_and_links_lead_somewhere(page):
    for fragment in re.findall(r"^```py\n(.*?)^```", page.read_text(), re.M | re.S):
        compile(fragment, page.name, "exec")
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    modules = [getattr(kr, name) for name in ("ops", "optim", "losses", "metrics")]
    names = [*kr.__all__, *(name for module in modules for name in module.__all__)]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
