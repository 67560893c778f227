"""Tables spread over ranks. `router.py` describes a step."""

from keyrow.sharding.parallel_lookup import embedding_parallel_lookup
from keyrow.sharding.setup import shard

__all__ = ["embedding_parallel_lookup", "shard"]
