"""What everything that holds rows has in common."""

from typing import Protocol, runtime_checkable

import torch


@runtime_checkable
class Source(Protocol):
    """Rows by id. `Table`, `MappedTable` and `Cache` are sources, and so is any class like this."""

    @property
    def dim(self) -> int:
        """The width of a row."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the rows that `read` gives."""

    def read(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows `(N, dim)`, zeros where an id is not found, and the bool mask `(N,)` of the found."""
