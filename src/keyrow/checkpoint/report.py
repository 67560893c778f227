"""What a warm start has taken, and what it has left."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class WarmStartReport:
    """Sorted names of tables and weights. It prints as a table.

    Attributes:
        loaded: The model's names that got something.
        missing: The model's names that got nothing.
        unused: The saved names that were not taken.
        notes: By a name of the model, why it is missing, or under which other name it was saved.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    notes: dict[str, str]

    def __repr__(self) -> str:
        rows = [("outcome", "name", "note")]
        for outcome, names in ("loaded", self.loaded), ("missing", self.missing):
            rows += [(outcome, name, self.notes.get(name, "")) for name in names]
        rows += [("unused", name, "") for name in self.unused]
        rows = [(outcome, name or "(the model itself)", note) for outcome, name, note in rows]
        width = max(len(name) for _, name, _ in rows)
        return "\n".join(f"{what:7}  {name:{width}}  {note}".rstrip() for what, name, note in rows)
