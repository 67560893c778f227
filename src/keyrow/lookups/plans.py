"""Keep the plan of a lookup up to date."""

from collections.abc import Mapping
from typing import Any

import torch

from keyrow.errors import UsageError
from keyrow.lookups.feature import Feature, with_parts
from keyrow.lookups.plan import LookupPlan
from keyrow.tables.state import ANCHOR, TableState, state_of
from keyrow.torch_private import is_exporting

_MOST_PLANS = 8


def refuse_export() -> None:
    if is_exporting():
        raise UsageError(
            "torch.export cannot trace keyrow's kernels; export keyrow.freeze(model), "
            "which is a copy of the model in standard ops"
        )


class Plans:
    """The `LookupPlan` of some features for each mode, made when it is first needed."""

    def __init__(
        self,
        features: Mapping[str, Feature],
        labels: Mapping[str, str] | None = None,
        inserts: bool = True,
    ) -> None:
        self._features, self._labels, self._inserts = dict(features), labels, inserts
        self._tables: dict[TableState, Any] = {}
        for name, feature in features.items():
            if state := state_of(feature.source):
                self._features[name], self._tables[state] = (
                    with_parts(feature, source=state),
                    feature.source,
                )
        sources = (feature.source for feature in self._features.values())
        self._states = list({source: None for source in sources if isinstance(source, TableState)})
        self._plans: list[tuple[tuple[Any, ...], LookupPlan]] = []

    def current(
        self, device: torch.device, is_training: bool | None = None, is_lookup: bool = True
    ) -> LookupPlan:
        """A table learns in its own training mode, unless `is_training` says that for all."""
        states, learners = self._states, []
        for state in states if torch.is_grad_enabled() else ():
            if not state.parameters[ANCHOR].requires_grad:
                continue
            if learns := self._tables[state].training if is_training is None else is_training:
                learners.append(state)
            if is_lookup and not state.has_learnt:
                state.has_learnt = learns
        key = device, learners, [state.whereabouts for state in states]
        for known, plan in self._plans:
            if known == key:
                return plan
        plan = LookupPlan(self._features, set(learners), device, self._labels, self._inserts)
        self._plans = [(key, plan), *self._plans[: _MOST_PLANS - 1]]
        return plan
