"""Released signatures may gain arguments that have defaults, and must otherwise stay.

After adding one, write the list again with `python -m tests.test_public_api`.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import keyrow as kr
from keyrow.checkpoint.report import WarmStartReport
from keyrow.cli import app
from keyrow.embeddings import Vectors
from keyrow.integrations import lightning
from keyrow.sources.mapped_builder import MappedTableBuilder

PINNED = Path(__file__).with_name("fixtures") / "public-api.txt"
SPECIAL = ("__call__", "__len__", "__iter__", "__getitem__", "__enter__")


def signature(function):
    whole = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(whole.replace(parameters=plain, return_annotation=whole.empty))


def describe(name, thing):
    if inspect.ismodule(thing):
        public = getattr(thing, "__all__", [n for n in vars(thing) if not n.startswith("_")])
        for member in sorted(public):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
    else:
        yield name if getattr(thing, "_is_protocol", False) else name + signature(thing.__init__)
        own = [base for base in thing.__mro__ if base.__module__.startswith("keyrow")]
        for member in sorted({member for base in own for member in vars(base)}):
            is_for_the_loader = thing in (kr.Join, kr.JoinFile) and member == "__call__"
            if not member.startswith("_") or (member in SPECIAL and not is_for_the_loader):
                value = getattr(thing, member)
                yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def public_api():
    lines = list(describe("kr", kr))
    # Users get these three from a call, and do not build them.
    for name in "concat", "mask":
        lines += describe(f"kr.embeddings.Vectors.{name}", getattr(Vectors, name))
    for name in "__enter__", "append":
        lines += describe(f"kr.MappedTable.builder(...).{name}", getattr(MappedTableBuilder, name))
    lines += [f"kr.warm_start(...).{field.name}" for field in dataclasses.fields(WarmStartReport)]
    # Its methods are Lightning's own. tests/torchrec pins the other integration.
    lines.append("keyrow.integrations.lightning.Module" + signature(lightning.Module.__init__))
    for name, command in typer.main.get_command(app).commands.items():
        lines.append(" ".join(["keyrow", name, *(p.opts[0] for p in command.params)]))
    return "\n".join(lines) + "\n"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api().splitlines() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text(public_api())
