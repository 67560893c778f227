"""The `keyrow` command. Commands import what they need when they run, so that `--help` is quick."""

import sys

import typer

from keyrow.cli.demo import demo
from keyrow.cli.info import info
from keyrow.cli.pack import pack
from keyrow.cli.push import push
from keyrow.errors import KeyrowError

app = typer.Typer(
    help="Raw ids to vectors, for PyTorch recommenders.",
    no_args_is_help=True,
    add_completion=False,
    # They would print local variables, such as a URL with its password.
    pretty_exceptions_enable=False,
)
for command in (demo, pack, push, info):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="keyrow")
    except KeyrowError as error:
        sys.exit(f"error: {error}")
