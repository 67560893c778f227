"""keyrow under Lightning's `Trainer`. docs/lightning.md is the guide."""

from keyrow.errors import MissingDependencyError as _MissingDependencyError

try:
    import lightning.pytorch as _lightning  # noqa: F401
except ImportError as _error:
    raise _MissingDependencyError(
        "keyrow.integrations.lightning needs Lightning, which comes with keyrow's extra "
        f"`lightning`: pip install 'keyrow[lightning]' ({_error})"
    ) from _error

from keyrow.integrations.lightning.module import Module

__all__ = ["Module"]
