"""`keyrow push`: write a table to a store."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from keyrow.cli import common
from keyrow.cli.pack import build
from keyrow.errors import InvalidValueError


def push(
    source: Annotated[Path, typer.Argument(help="A mapped table or a checkpoint.")],
    url: Annotated[str, typer.Argument(help="A Redis or Valkey URL, or a SQLite file.")],
    table: common.TableName = None,
    key: Annotated[str, typer.Option(help="The template of a row's key.")] = "{id}",
    field: Annotated[str | None, typer.Option(help="The field of each key's hash.")] = None,
    encoding: Annotated[
        str, typer.Option("--format", help="raw, json, thrift (fbthrift) or apache_thrift.")
    ] = "raw",
    half: Annotated[bool, typer.Option("--float16", help="Write floats as float16.")] = False,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="The URL is a cluster's node.")
    ] = False,
) -> None:
    """Write the rows of a mapped table, or of a checkpoint's table, to Redis or SQLite."""
    import torch

    import keyrow as kr
    from keyrow.checkpoint.reading import SavedVectors
    from keyrow.stores.store import may_hold_a_password

    if may_hold_a_password(str(source)) and not os.path.exists(source):
        raise InvalidValueError(
            "SOURCE looks like a URL; the table comes first, and then the store"
        )
    if "{key}" in key:
        raise InvalidValueError("a table holds ids and not their original keys; use {id} in --key")
    with tempfile.TemporaryDirectory(prefix="keyrow-") as scratch:
        if common.is_checkpoint(source):
            # All of it is verified before the first row goes out, and it need not fit in memory.
            rows = build(SavedVectors(source, table), Path(scratch))
        else:
            common.refuse_unused("a mapped table", table=table)
            rows = kr.MappedTable(source)
        dtype = torch.float16 if half else rows.dtype
        payload = kr.Payload(rows.dim, dtype=dtype, format=encoding, field=field)
        store = common.store_at(url, key, cluster)
        with common.progress_bar("Pushing rows") as move:
            kr.publish(rows, store, payload, progress=move)
    print(
        f"Wrote {len(rows):,} rows to {store!r}. Read them with "
        f"kr.Payload({rows.dim}, dtype={dtype}, format={encoding!r}, field={field!r})."
    )
