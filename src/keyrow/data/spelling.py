"""How the text in a request is read: as the text of the files that the model was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from keyrow.data.files import Csv
from keyrow.data.files.base import DataFile
from keyrow.data.files.delimited import DelimitedFile
from keyrow.data.files.header import Origin
from keyrow.data.mixed import is_mixed, mix, parts_of
from keyrow.data.numbers import Notation, plain


@dataclass(frozen=True)
class Spelling(Origin):
    """By default that of a table in memory.

    Args:
        trims: Whether text loses the space around it, and is null if blank, as a CSV's cells do.
        notations: The fields whose numbers are not spelled as `usual`.
    """

    label: str = "the request"
    is_text: bool = False
    trims: bool = False
    usual: Notation = field(default_factory=Notation)
    notations: Mapping[str, Notation] = field(default_factory=dict)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        notations = {name: Notation(**each) for name, each in fields["notations"].items()}
        return cls(**{**fields, "usual": Notation(**fields["usual"]), "notations": notations})

    @classmethod
    def of_csv(cls, csv: Csv) -> Self:
        usual = Notation(continental=csv.delimiter == ";")
        if csv.decimal:
            usual = Notation(csv.decimal, stated=True)
        return cls(is_text=True, trims=True, usual=usual)

    @classmethod
    def of_files(cls, files: Sequence[DataFile], sources: Sequence[str]) -> Self:
        """What was stated for the files, and what was detected in them."""
        delimited = [file for file in files if isinstance(file, DelimitedFile)]
        notations = {name: _agreed({file.notation(name) for file in delimited}) for name in sources}
        is_text = any(file.is_text for file in files)
        return cls(is_text=is_text, trims=bool(delimited), notations=notations)

    def notation(self, name: str) -> Notation:
        return self.notations.get(name, self.usual)

    def as_cells(self, array: Any) -> Any:
        """The values as they would come out of such a file."""
        if not self.trims:
            return array
        if is_mixed(array):
            rows, parts = zip(*parts_of(array), strict=True)
            return mix([self.as_cells(part) for part in parts], rows)
        if not pa.types.is_string((cells := plain(array)).type):
            return array
        cells = pc.utf8_trim_whitespace(cells)
        return pc.if_else(pc.equal(cells, ""), None, cells)


def _agreed(notations: set[Notation]) -> Notation:
    """Where files differ in their decimal mark, `1,234` and `1.234` are both left in doubt."""
    marks = {notation.decimal for notation in notations} - {None}
    return Notation(
        next(iter(marks)) if len(marks) == 1 else None,
        any(notation.continental for notation in notations),
        any(notation.stated for notation in notations),
    )
