"""Raw ids to vectors for PyTorch recommenders, wherever the vectors live.

Names are imported on first use, so `import keyrow` costs nothing and starts nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "errors": ["KeyrowError"],
    "ragged": ["Ragged"],
    "ids": ["to_ids"],
    "tables.source": ["Source"],
    "tables.initial": ["Normal"],
    "tables.table": ["Table"],
    "tables.mapped": ["MappedTable"],
    "embeddings": ["Embeddings", "Feature"],
    "data": ["Csv", "Float", "FloatList", "Id", "IdList", "Int", "Join", "JoinFile", "Loader"],
    "enrich": [
        "Cache",
        "EnrichmentPolicy",
        "Payload",
        "PayloadFormat",
        "RedisStore",
        "SqliteStore",
        "Store",
        "publish",
    ],
    "sharding": ["embedding_parallel_lookup", "shard"],
    "checkpoint": ["load", "save"],
}
_MODULES = ["errors", "losses", "metrics", "ops", "optim"]
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = [*_HOME_OF, *_MODULES]  # noqa: PLE0604

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"keyrow.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'keyrow' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"keyrow.{_HOME_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted([*__all__, "__version__"])
