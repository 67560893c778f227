"""Save and load a whole training job. docs/formats.md specifies the folder."""

from keyrow.checkpoint.loading import load
from keyrow.checkpoint.saving import save
from keyrow.checkpoint.warm_starting import warm_start

__all__ = ["load", "save", "warm_start"]
