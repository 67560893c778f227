"""Where a table's rows live."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from keyrow.pooling.owners import owners_of

if TYPE_CHECKING:
    from keyrow.sharding.router import Router


@dataclass(frozen=True)
class Distribution:
    """By default all rows are here. With a `router`, this is `rank` of `size`, and owns some ids.

    `number` names the table alike on all ranks.
    """

    router: "Router | None" = None
    rank: int = 0
    size: int = 1
    number: int = 0

    @property
    def is_sharded(self) -> bool:
        return self.router is not None

    def owns(self, ids: np.ndarray) -> np.ndarray:
        """The mask of the ids whose rows belong here."""
        return owners_of(np.ascontiguousarray(ids.reshape(-1)), self.size) == self.rank
