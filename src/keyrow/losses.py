"""List-wise losses, in time and memory that are linear in the batch.

A list is the samples with one value of `sessions`, any int64 ids in any order. For lists that lie
one after another, pass their `lengths` instead. Half-precision logits give a float32 loss.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ops import checks, jagged_segment_ids, scatter_logsumexp, scatter_max, scatter_sum
from keyrow.ops.ids import numbered
from keyrow.ops.library import opaque

__all__ = ["jrc_loss", "listwise_rank_loss"]


def jrc_loss(
    logits: Tensor,
    labels: Tensor,
    sessions: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    alpha: float = 0.5,
    weights: Tensor | float | None = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the loss of joint ranking and calibration (Sheng et al., 2023), for click models.

    It teaches a model both to predict the chance of a click, which is `softmax(z)[1]`, and to rank
    the samples of one list. With logits z and labels y, sample i costs

        alpha · cross_entropy(z_i, y_i) + (1 − alpha) · softplus(logsumexp_j z_j[y_i] − z_i[y_i])

    where j runs over the samples of its list that have the other label. With none, the second term
    is 0. On the CPU the result is deterministic, for a given number of threads.

    Args:
        logits: `(B, 2)` floats: for each sample, the logits of the labels 0 and 1.
        labels: `(B,)` of 0 and 1, in any dtype.
        sessions: `(B,)` integer ids in any order. Samples with the same id form a list.
        lengths: In place of `sessions`, the sizes of lists that lie end to end. They add up to B.
        alpha: The share of the cross entropy, from 0 to 1.
        weights: `(B,)` factors on the samples' costs, or one number for all.
        reduction: "mean" divides the sum of the costs by B, "sum" does not, and "none" keeps each.
        backend: As for `keyrow.ops`. Only "torch" has a second derivative.

    Returns:
        A scalar, or `(B,)` costs for "none". Half-precision logits give float32.

    Example:
        >>> import torch, keyrow as kr
        >>> logits = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [0.0, 2.0]])
        >>> labels, sessions = torch.tensor([1, 0, 0, 1]), torch.tensor([7, 7, 7, 9])
        >>> kr.losses.jrc_loss(logits, labels, sessions)
        tensor(0.3756)
    """
    logits = checks.floats(logits, "logits", 2)
    if logits.shape[1] != 2:
        raise InvalidValueError(f"logits must have shape (B, 2), not {tuple(logits.shape)}")
    if not isinstance(alpha, (int, float, np.floating, Tensor)) or not 0 <= alpha <= 1:
        raise InvalidValueError(f"alpha must be from 0 to 1, not {alpha}")
    if reduction not in ("mean", "sum", "none"):
        raise InvalidValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    factors = None if weights is None else _factors(weights, logits)
    checks.parallel(logits=logits, labels=_flat(labels), weights=factors)
    classes = _binary(labels.detach())
    lists, room, _ = _lists(logits, sessions, lengths)

    own = torch.where(classes == 1, logits[:, 1], logits[:, 0])
    other = torch.where(classes == 1, logits[:, 0], logits[:, 1])
    # Each sample is a rival of those with the other label, and competes with that label's logit.
    joins, faces = 2 * lists + 1 - classes, 2 * lists + classes
    tops = _tops(other, joins, 2 * room, backend)
    rivals = scatter_logsumexp(other - tops[joins], joins, 2 * room, backend=backend)
    ranking = functional.softplus(rivals.index_select(0, faces) + (tops[faces] - own))
    costs = alpha * functional.softplus(other - own) + (1 - alpha) * ranking
    costs = costs if factors is None else costs * factors
    if reduction == "none":
        return costs
    return costs.sum() / (max(costs.shape[0], 1) if reduction == "mean" else 1)


def listwise_rank_loss(
    logits: Tensor,
    labels: Tensor,
    sessions: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
) -> Tensor:
    """Compute the softmax loss, which ranks the positives of each list above its negatives.

    A list costs the mean over its positives of `−log softmax(logits / temperature)`, with the
    softmax taken within the list. One that lacks a positive or a negative costs 0. The loss is the
    mean over all lists. On the CPU the result is deterministic, for a given number of threads.

    Args:
        logits: `(B,)` floats. A logit of -inf masks a negative.
        labels: `(B,)` in any dtype. A sample whose label is not 0 is a positive.
        sessions: `(B,)` integer ids in any order. Samples with the same id form a list.
        lengths: In place of `sessions`, the sizes of lists that lie end to end. They add up to B.
        temperature: A number above 0, or a tensor of one element, which may be learnt.
        backend: As for `keyrow.ops`. Only "torch" has a second derivative.

    Returns:
        A scalar. Half-precision logits give float32.

    Example:
        >>> import torch, keyrow as kr
        >>> logits, labels = torch.tensor([2.0, 1.0, 0.0, 5.0]), torch.tensor([1, 0, 0, 0])
        >>> kr.losses.listwise_rank_loss(logits, labels, lengths=torch.tensor([3, 1]))
        tensor(0.2038)
    """
    logits = checks.floats(logits, "logits", 1)
    checks.parallel(logits=logits, labels=_flat(labels))
    if isinstance(temperature, Tensor) and temperature.numel() == 1:
        temperature = temperature.reshape(())
    elif not isinstance(temperature, (int, float, np.floating)) or not temperature > 0:
        raise InvalidValueError(f"temperature must be one number above 0, not {temperature}")
    lists, room, count = _lists(logits, sessions, lengths)

    positive, masked = labels != 0, logits == -torch.inf
    logits = logits - _tops(logits, lists, room, backend)[lists]
    # A logit of -inf masks a sample. Dividing it would give the temperature a NaN gradient.
    scores = (logits.masked_fill(masked, 0) / temperature).masked_fill(masked, -torch.inf)
    columns = [scores.masked_fill(~positive, 0), positive.to(scores), (~positive).to(scores)]
    totals = scatter_sum(torch.stack(columns, 1), lists, room, backend=backend)
    sums, positives, negatives = totals.unbind(1)
    costs = scatter_logsumexp(scores, lists, room, backend=backend) - sums / positives.clamp(min=1)
    return costs.masked_fill((positives == 0) | (negatives == 0), 0).sum() / count


def _tops(logits: Tensor, groups: Tensor, count: int, backend: str) -> Tensor:
    """Each group's largest logit. Taking it off first keeps the small differences of large ones."""
    return scatter_max(logits.detach(), groups, count, backend=backend).nan_to_num(0, 0, 0)


def _factors(weights: Tensor | float, logits: Tensor) -> Tensor:
    if isinstance(weights, (int, float, np.integer, np.floating)):
        return logits.new_full(logits.shape[:1], float(weights))
    if isinstance(weights, Tensor) and not (weights.is_floating_point() or weights.is_complex()):
        weights = weights.to(logits.dtype)
    if isinstance(weights, Tensor) and weights.dim() == 0:
        weights = weights.to(logits.device).expand(logits.shape[0])
    return checks.floats(weights, "weights", 1)


def _flat(labels: Tensor) -> Tensor:
    if not isinstance(labels, Tensor):
        raise InvalidTypeError(f"labels must be a tensor, not {type(labels).__name__}")
    if labels.dim() != 1:
        raise InvalidValueError(f"labels must have shape (B,), not {tuple(labels.shape)}")
    return labels


def _lists(
    logits: Tensor, sessions: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, int, Tensor | int]:
    """Each sample's list, a bound on those numbers, and how many lists there are, at least 1."""
    size = logits.shape[0]
    if (sessions is None) == (lengths is None):
        raise InvalidValueError("pass either sessions or lengths, to say which samples form a list")
    if lengths is not None:
        if isinstance(lengths, (list, tuple)):
            lengths = torch.tensor(lengths, dtype=None if lengths else torch.int64)
        lists = jagged_segment_ids(lengths, size).to(logits.device)
        return lists, lengths.shape[0], max(lengths.shape[0], 1)
    lists = numbered(checks.integers(sessions, "sessions")).to(logits.device)
    checks.parallel(logits=logits, sessions=lists)
    return lists, size, lists.max() + 1 if size else 1


@opaque(
    "(Tensor labels) -> Tensor", lambda labels: labels.new_empty(labels.shape, dtype=torch.int64)
)
def _binary(labels: Tensor) -> Tensor:
    if (other := (labels != 0) & (labels != 1)).any():
        at = int(other.nonzero()[0])
        raise InvalidValueError(
            f"labels must be 0 or 1, but labels[{at}] is {labels[at].item():g}; "
            "compare ratings with a threshold first"
        )
    return (labels == 1).long().contiguous()
