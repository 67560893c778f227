"""What older releases of the dependencies lack. This is also a plugin of pytest."""

from importlib.metadata import PackageNotFoundError, version

import pyarrow as pa
import pytest
from packaging.version import Version

UUID_TYPE = pa.uuid() if hasattr(pa, "uuid") else pa.binary(16)
# Words of a failure, and the release before which it is expected. Pages and docstrings run as
# tests too, and cannot carry a mark.
EXPECTED = {
    "exporting a frozen model needs torch 2.8": ("torch", "2.8"),
    "needs torch 2.7 or later to find the entries": ("torch", "2.7"),
    "unexpected keyword argument 'ignored_params'": ("torch", "2.7"),
    "'Stream' object has no attribute 'record_event'": ("torch", "2.7"),
    "Can't get attribute 'FileSystem._from_uri'": ("pyarrow", "17"),
}


def has(package, least):
    try:
        return Version(version(package)).release >= Version(least).release
    except PackageNotFoundError:
        return False


def needs(package, least, reason):
    """A mark that skips a test where the package is older, or missing."""
    return pytest.mark.skipif(not has(package, least), reason=f"{reason} needs {package} {least}")


NEEDS_TRITON = needs("triton", "3.4", "the GPU engine")
NEEDS_STRICT_EXPORT = needs("torch", "2.10", "a strict export")
NEEDS_STREAMED_PAGES = pytest.mark.skipif(
    has("pyarrow", "17") and not has("pyarrow", "19"), reason="this Arrow cannot stream pages"
)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo and item.path.name != "test_old_torch.py":
        is_doctest = isinstance(item, pytest.DoctestItem)
        said = report.longreprtext if is_doctest else str(call.excinfo.value)
        for words, (package, least) in EXPECTED.items():
            if words in said and not has(package, least):
                reason = f"needs {package} {least} ({words})"
                report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
                break
    return report


def pytest_ignore_collect(collection_path):
    """The search for doctests imports each module, and these cannot do without Triton."""
    patterns = "keyrow/kernels/gpu/*.py", "keyrow/pooling/gpu*.py", "tests/gpu/compile_for.py"
    return True if any(map(collection_path.match, patterns)) and not has("triton", "3.4") else None
