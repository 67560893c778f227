"""Each public name has a docstring with its arguments and an example. Pytest runs the examples."""

import ast
import builtins
import doctest
import enum
import inspect
import re

import pytest

import keyrow as kr
from keyrow.embeddings import Vectors

SPECIAL = ("__call__", "__getitem__", "__iter__", "__len__")


def public_names():
    """The functions and classes by their full names, without those of the integrations."""
    names = {"keyrow.embeddings.Vectors": Vectors}
    for name in kr.__all__:
        if not inspect.ismodule(thing := getattr(kr, name)):
            names[f"keyrow.{name}"] = thing
            continue
        members = getattr(thing, "__all__", [n for n in vars(thing) if not n.startswith("_")])
        names |= {f"keyrow.{name}.{member}": getattr(thing, member) for member in members}
    return names


def members_of(kind):
    """The methods and properties that a class has from keyrow."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("keyrow")]
    for name, member in {name: m for base in own for name, m in vars(base).items()}.items():
        member = getattr(member, "__func__", member)
        is_public = not name.startswith("_") or name in SPECIAL
        is_for_the_loader = kind in (kr.Join, kr.JoinFile) and name == "__call__"
        is_code = inspect.isfunction(member) or isinstance(member, property)
        if is_public and is_code and not is_for_the_loader:
            yield name, member


def arguments_of(thing):
    if inspect.isclass(thing):
        if thing is Vectors:  # its constructor is not public
            return []
        if issubclass(thing, Exception | enum.Enum) or getattr(thing, "_is_protocol", False):
            return []
        thing = thing.__init__
    elif isinstance(thing, property):
        return []
    return [name for name in inspect.signature(thing).parameters if name not in ("self", "cls")]


def section(title, text):
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)+)", text, re.M)
    return found[1] if found else ""


def undefined_in(examples):
    """A doctest sees its module's names, but a reader who copies it has only torch."""
    nodes = list(ast.walk(ast.parse("".join(example.source for example in examples))))
    used = {n.id for n in nodes if isinstance(n, ast.Name)}
    made = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    made |= {getattr(n, field, None) for n in nodes for field in ("name", "asname", "arg")}
    return sorted(used - made - {"torch", *vars(builtins)})


def faults_of(name, thing, is_member=False):
    # Not `inspect.getdoc`, which would take the docstring of a base class.
    if not (text := inspect.cleandoc(thing.__doc__ or "")):
        yield f"{name} has no docstring"
        return
    described = re.findall(r"^    \*{0,2}(\w+): \S", section("Args", text), re.M)
    for argument in sorted(set(arguments_of(thing)) - set(described)):
        yield f"{name} has no entry for {argument} under Args:"
    for argument in sorted(set(described) - set(arguments_of(thing))):
        yield f"{name} has no argument {argument}"
    examples = doctest.DocTestParser().get_examples(section("Example", text))
    if not examples and not is_member:
        yield f"{name} has no doctest under Example:"
    for unknown in undefined_in(examples):
        yield f"the example of {name} uses {unknown} without importing or making it"
    for member_name, member in members_of(thing) if inspect.isclass(thing) else ():
        yield from faults_of(f"{name}.{member_name}", member, is_member=True)


@pytest.mark.parametrize("name", public_names())
def test_a_public_name_is_documented(name):
    assert list(faults_of(name, public_names()[name])) == []


def test_the_lightning_module_is_documented():
    pytest.importorskip("lightning")
    from keyrow.integrations.lightning import Module

    assert list(faults_of("Module", Module)) == []


def test_faults_are_found():
    class Thing:
        """A thing.

        Args:
            old: It was renamed.
        """

        __module__ = "keyrow"

        def __init__(self, new): ...

        def bare(self): ...

        def shown(self):
            """Show it.

            Example:
                >>> kr.Table(4)
            """

    assert list(faults_of("Thing", Thing)) == [
        "Thing has no entry for new under Args:",
        "Thing has no argument old",
        "Thing has no doctest under Example:",
        "Thing.bare has no docstring",
        "the example of Thing.shown uses kr without importing or making it",
    ]
