"""The settings in a Redis URL.

No error here quotes a URL that may hold a password, or is chained to an error that does.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, parse_qs, urlsplit

import redis
from redis import exceptions
from redis.connection import parse_url

from keyrow.errors import InvalidTypeError, InvalidValueError

NO_SENTINEL = "keyrow does not follow Sentinel; give the address of the primary itself"

# Each scheme that is taken, and what redis-py calls it.
_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
_FORM = (
    "url must look like redis://[[user]:password@]host[:port][/db][?option=value], with rediss:// "
    "for TLS, valkey:// or valkeys://, or like unix://[[user]:password@]/path"
)
_ENCODE = "Percent-encode any special characters in the password"
_OWN_OPTIONS = ("decode_responses", "socket_timeout", "socket_connect_timeout", "retry_on_timeout")


class Url:
    """The connection settings in a URL. No message of this class shows a secret."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise InvalidTypeError(f"url must be a string, not {type(url).__name__}")
        parts, options = _parse(url)
        self.options: dict[str, Any] = {"protocol": 2, "socket_read_size": 1 << 16} | options
        self.connection_class = self.options.pop("connection_class", redis.Connection)
        for name in _OWN_OPTIONS:
            if name in self.options:
                raise InvalidValueError(
                    f"take {name} out of the url: keyrow reads bytes, and takes its deadlines and "
                    "retries from EnrichmentPolicy"
                )
        if not re.fullmatch("[!-~]*", self.options.get("client_name", "")):
            raise InvalidValueError("client_name must be printable ASCII without spaces")
        unopened = self._unopened(parts.query)
        self.scheme = parts.scheme
        self.endpoint = None if self.scheme == "unix" else (unopened.host, unopened.port)
        self.database = unopened.db
        # A cluster's nodes as last learnt, so that reconnecting does not depend on the first.
        self.known_nodes: list[tuple[str, int] | None] = []

    def describe(self, endpoint: tuple[str, int] | None) -> str:
        if endpoint is None:
            return f"unix://{self.options['path']}"
        host, port = endpoint
        host = f"[{host}]" if ":" in host else host
        return f"{self.scheme}://{host}:{port}" + (f"/{self.database}" if self.database else "")

    def scrub(self, text: str) -> str:
        for name in ("password", "ssl_password"):
            if secret := self.options.get(name):
                text = text.replace(secret, "***")
        return text

    def _unopened(self, query: str) -> Any:
        try:
            return self.connection_class(**self.options)
        except (TypeError, ValueError, exceptions.RedisError) as error:
            reason = self.scrub(str(error))
        # What looks like an option may be the rest of a password with a raw "?" or "&".
        if "@" in query or "password" in query.lower():
            raise InvalidValueError(f"url has an option that redis-py does not take. {_ENCODE}.")
        raise InvalidValueError(f"url has a bad option: {reason}")


def _parse(url: str) -> tuple[SplitResult, dict[str, Any]]:
    scheme, _, rest = url.partition(":")
    scheme = scheme.lower()
    if re.fullmatch(r"(\w+[+-])?sentinels?", scheme):
        raise InvalidValueError(NO_SENTINEL)
    if scheme == "unix" and not rest.startswith("//"):
        rest = f"//{rest}" if rest.startswith("/") else f"//?path={rest.replace('?', '&', 1)}"
    with suppress(KeyError, ValueError):
        parts, options = urlsplit(url), parse_url(f"{_SCHEMES[scheme]}:{rest}")
        query = parse_qs(parts.query)
        for name in ("username", "password", "ssl_password"):
            if name in query and not getattr(parts, name, None):
                options[name] = query[name][0]  # which older releases of redis-py decode twice
            options.get(name, "").encode()  # would fail later, with the text in its error
        if _is_split_rightly(parts) and (scheme != "unix" or options["path"]):
            return parts, options
    raise InvalidValueError(f"{_FORM}. {_ENCODE}.")


def _is_split_rightly(parts: SplitResult) -> bool:
    """False if some of a password may have been read as the host, the port or the path.

    A raw "/", "?" or "#" does that, and leaves the "@" that ends the password further on.
    """
    host, later = parts.netloc.rpartition("@")[2], f"{parts.path}?{parts.query}"
    if (
        parts.fragment
        or any("@" in option.partition("=")[0] for option in parts.query.split("&"))
        or "password=" in f"{parts.username}{host}{parts.path}".lower()
    ):
        return False
    if parts.scheme == "unix":
        if host:
            return ":" not in host and "@" not in later
        return "@/" not in later if parts.netloc else not re.search(":.*@", parts.path)
    is_database = parts.path.strip("/") == "" or parts.path[1:].isdigit()
    return is_database and not (host.startswith(":") and "@" in later)
