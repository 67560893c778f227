"""Rows from a remote store: the cache, its payloads and stores, and publishing."""

from keyrow.enrich.cache import Cache
from keyrow.enrich.payload import Payload, PayloadFormat
from keyrow.enrich.policy import EnrichmentPolicy
from keyrow.enrich.publishing import publish
from keyrow.enrich.redis_store import RedisStore
from keyrow.enrich.sqlite_store import SqliteStore
from keyrow.enrich.store import Store

__all__ = [
    "Cache",
    "EnrichmentPolicy",
    "Payload",
    "PayloadFormat",
    "RedisStore",
    "SqliteStore",
    "Store",
    "publish",
]
