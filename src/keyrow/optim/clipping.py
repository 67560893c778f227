"""Clip the gradients of tables and dense parameters by their joint norm."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from keyrow import signals
from keyrow.errors import InvalidValueError, UsageError
from keyrow.optim.pending import gradients_of, modules_of, routers_of
from keyrow.pooling import engine_for
from keyrow.pooling.jobs import Update
from keyrow.tables import claims
from keyrow.tables.table import Table, tables_in


@torch.no_grad()
def clip_grad_norm_(
    module: nn.Module | Iterable[nn.Module],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, over a module's tables and dense parameters together.

    An id's gradient is its sum over all lookups so far. With sharded tables this is collective.

    Returns:
        The norm before clipping.
    """
    power = float(norm_type)
    if not float(max_norm) >= 0 or not power > 0:
        raise InvalidValueError(
            f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}"
        )
    modules = modules_of(module)
    tables = tables_in(modules)
    parameters = dict.fromkeys(p for module in modules for p in module.parameters())
    dense = [p.grad for p in parameters if p.grad is not None and p.grad.numel()]

    terms = [_table_terms([table for table in tables if not table._shard], power)]
    for router, sharded in routers_of(tables).items():
        router.deliver_gradients(sharded)
        terms.append(router.gather_terms(_combine(_table_terms(sharded, power), power)))
    for gradient in dense:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        wide = torch.promote_types(values.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, power, dtype=wide).cpu().double().view(1)
        terms.append(norm if power == math.inf else norm**power)
    total = _combine(torch.cat(terms), power)
    total = total if power == math.inf else total ** (1 / power)

    if error_if_nonfinite and not math.isfinite(total):
        raise UsageError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    scale = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
    if scale != 1:
        with signals.deferred():
            for gradient in dense:
                gradient.mul_(scale)
            for table in tables:
                for block, _ in table._pending:
                    block.scale *= scale
    return total.float()


def _table_terms(tables: Sequence[Table], power: float) -> Tensor:
    updates: dict[torch.device, list[Update]] = {}
    with claims.reading(tables):
        for table in tables:
            if table._pending:
                update = Update(gradients_of(table), None, table._storage.index.extent)
                updates.setdefault(table.device, []).append(update)
        terms = [engine_for(device).norms(own, power).cpu() for device, own in updates.items()]
    return torch.cat([torch.zeros(1, dtype=torch.float64, device="cpu"), *terms])


def _combine(terms: Tensor, power: float) -> Tensor:
    return terms.max() if power == math.inf else terms.sum()
