"""Build the model of a version: a copy of the user's, with that version's weights and rows."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from keyrow import torch_private
from keyrow.checkpoint import dense, trees
from keyrow.checkpoint.job import TrainingJob
from keyrow.checkpoint.matching import Matcher
from keyrow.disk.tensorfile import TensorReader
from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.exports.additions import constants_of, refuse_additions
from keyrow.exports.copying import private_copy, refuse_lost_code, shared_parts
from keyrow.exports.manifest import Manifest, path_of
from keyrow.exports.pacing import Pause, PausingMemo
from keyrow.exports.references import refuse_leads_to
from keyrow.exports.served_table import ServedTable
from keyrow.exports.stand_ins import copies_of, viewed_weights
from keyrow.names import the_table
from keyrow.sources.mapped_reader import MappedRows
from keyrow.sources.source import fall_back_of
from keyrow.tables.state import state_of, tables_in


class _ServingJob(TrainingJob):
    HOLDER, WAY_OUT = "export", "Build the model with the code that built the exported one."


class _Vacancy(nn.Module):
    """The place of a table, and the little that a served one takes over from it."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.dim, self.device, self.constants = table.dim, table.device, constants_of(table)


class Blueprint:
    """A private copy of the model without its tables, so that the user's may change or go."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
        _refuse_unfit(model)
        vacancies = {table: _Vacancy(table) for table in tables_in([model]).values()}
        self._model = private_copy(model, vacancies.items())
        self._job, self._shared = _ServingJob(self._model, (), None), shared_parts(self._model)
        self._viewed_weights = viewed_weights(self._model, self._shared)
        self._vacancies = {
            self._job.plain(name): part
            for name, part in self._model.named_modules()
            if isinstance(part, _Vacancy)
        }
        self._fall_backs = {
            vacancy: vacancies.get(source, source) if isinstance(source, nn.Module) else source
            for table, vacancy in vacancies.items()
            if (source := fall_back_of(table)) is not None
        }
        inits = {f"the init of {n!r}": self._fall_backs.get(v) for n, v in self._vacancies.items()}
        refuse_leads_to(model, inits.items(), set())

    def build(
        self,
        folder: Path,
        manifest: Manifest,
        reader: TensorReader,
        rows: Mapping[str, MappedRows],
        pause: Pause,
    ) -> nn.Module:
        """`reader` has the version's dense file, and `rows` are by the names that were exported."""
        matcher = Matcher(self._job, trees.read(reader, "contents") | {"tables": rows}, {})
        pause()
        state = trees.read(reader, "dense")
        try:
            pause()
            names = matcher.tables_one_to_one(self._vacancies)
            pause()
            new_names = matcher.new_weight_names(state)
            state = {new_names.get(name, name): value for name, value in state.items()}
            dense.check(self._job, state)
            self._refuse_untied(state, matcher, pause)
            memo, tables = PausingMemo(pause), self._tables(manifest, names, rows, pause)
            memo.update(self._shared | {id(vacancy): table for vacancy, table in tables.items()})
            memo.update(copies_of(self._viewed_weights, memo))
            job = _ServingJob(model := copy.deepcopy(self._model, memo), (), None)
            pause()
            dense.load_model(job, state)
            pause()
            model.eval()  # only now, since it may merge weights, or keep what it has computed
            pause()
        except InvalidValueError as error:
            path = path_of(folder, manifest.number)
            raise InvalidValueError(f"cannot serve {path}: {error}") from None
        for message in matcher.reorderings():
            warnings.warn(message, stacklevel=6)
        return model

    def _refuse_untied(self, state: dense.State, matcher: Matcher, pause: Pause) -> None:
        """Of the saved weights that are one in the model, the last would win."""
        for name, value in state.items():
            pause()
            for other in self._job.aliases.of(name):
                is_apart = other > name and other not in matcher.saved_aliases.of(name)
                if is_apart and other in state and not dense.is_equal(value, state[other]):
                    raise InvalidValueError(
                        f"{name} and {other} are tied in the model, but differ in the export. "
                        + self._job.WAY_OUT
                    )

    def _tables(
        self,
        manifest: Manifest,
        names: Mapping[str, str],
        rows: Mapping[str, MappedRows],
        pause: Pause,
    ) -> dict[_Vacancy, ServedTable]:
        exported = {vacancy: names[name] for name, vacancy in self._vacancies.items()}
        tables: dict[Any, ServedTable] = {}
        # A table that others fall back to comes before them.
        for vacancy in sorted(exported, key=self._fall_back_depth):
            pause()
            name, source = exported[vacancy], self._fall_backs.get(vacancy)
            if (dim := rows[name].dim) != vacancy.dim:
                raise InvalidValueError(
                    f"{the_table(name)} has width {vacancy.dim} in the model, but {dim} in the "
                    "export"
                )
            source = tables[source] if isinstance(source, _Vacancy) else source
            count = manifest.tables[name].rows
            tables[vacancy] = ServedTable(rows[name], count, vacancy.device, source)
            vars(tables[vacancy]).update(vacancy.constants)
        return tables

    def _fall_back_depth(self, vacancy: _Vacancy) -> int:
        source = self._fall_backs.get(vacancy)
        return 1 + self._fall_back_depth(source) if isinstance(source, _Vacancy) else 0


def _refuse_unfit(model: nn.Module) -> None:
    if any(isinstance(part, ServedTable) for part in model.modules()):
        raise UsageError("this model is served already; pass one whose tables are keyrow.Tables")
    if any(map(torch_private.is_managed_by_fsdp, model.modules())):
        raise UsageError("cannot serve a model that FSDP has sharded; build one without FSDP")
    tables = {name: part for name, part in model.named_modules() if state_of(part)}
    refuse_lost_code(
        model, {id(t): repr(n) if n else "the model" for n, t in tables.items()}, "serve"
    )
    for name, table in tables.items():
        refuse_additions(table, repr(name) if name else "the model")
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        if tensor.is_meta:
            raise UsageError(
                f"{name} is on the meta device, where nothing can be loaded; "
                "build the model on the device that will serve it"
            )
