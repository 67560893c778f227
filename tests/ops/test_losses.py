import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import keyrow as kr
from keyrow.losses import jrc_loss, listwise_rank_loss

SAMPLES = st.lists(st.tuples(st.sampled_from([7, -1, 2**62]), st.integers(0, 1)), min_size=1)


def quadratic_jrc(logits, labels, sessions, alpha):
    """Each sample's softmax over itself and its rivals, by a B × B mask."""
    rivals = (sessions[:, None] == sessions) & (labels[:, None] != labels)
    scores = logits.t()[labels].masked_fill(~(rivals | torch.eye(len(labels)).bool()), -math.inf)
    calibration = functional.cross_entropy(logits, labels, reduction="none")
    return alpha * calibration - (1 - alpha) * scores.log_softmax(1).diagonal()


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual.sum(), inputs)],
        [expected, *torch.autograd.grad(expected.sum(), inputs)],
    )


@given(SAMPLES, st.sampled_from([0, 0.3, 1]))
def test_jrc_matches_a_quadratic_mask(samples, alpha):
    sessions, labels = torch.tensor(samples).unbind(1)
    logits = torch.randn(len(samples), 2, dtype=torch.float64, requires_grad=True)
    weights = torch.rand(len(samples), dtype=torch.float64)
    for reduction in "none", "sum", "mean":
        expected = quadratic_jrc(logits, labels, sessions, alpha) * weights
        expected = expected if reduction == "none" else getattr(expected, reduction)()
        options = {"alpha": alpha, "weights": weights, "reduction": reduction}
        assert_same_with_gradients(jrc_loss(logits, labels, sessions, **options), expected, logits)


@given(SAMPLES)
def test_listwise_matches_a_loop_over_lists(samples):
    sessions, labels = torch.tensor(samples).unbind(1)
    logits = torch.randn(len(samples), dtype=torch.float64, requires_grad=True)
    temperature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    costs = []
    for session in sessions.unique():
        logs, own = (
            (logits / temperature)[sessions == session].log_softmax(0),
            labels[sessions == session],
        )
        costs.append(-logs[own == 1].mean() if 0 < own.sum() < len(own) else logs.sum() * 0)
    actual = listwise_rank_loss(logits, labels * 3.0, sessions, temperature=temperature)
    assert_same_with_gradients(actual, torch.stack(costs).mean(), [logits, temperature])


def test_the_documented_values():
    logits, labels = torch.tensor([[0.0, 1], [1, 0], [0, 0], [0, 2]]), torch.tensor([1, 0, 0, 1])
    assert jrc_loss(logits, labels, lengths=[3, 1]).item() == pytest.approx(0.375557, abs=1e-6)
    logits, labels = torch.tensor([2.0, 1, 0, 4, 4]), torch.tensor([1, 0, 0, 0, 0])
    loss = listwise_rank_loss(logits, labels, lengths=[3, 2])
    assert loss.item() == pytest.approx(0.203803, abs=1e-6)


@pytest.mark.parametrize(
    ("labels", "sessions"), [([1, 1], [5, 5]), ([0, 0], [5, 5]), ([0, 1], [5, 6]), ([], [])]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_degenerate_batches_give_a_finite_loss_in_the_graph(labels, sessions, dtype):
    logits = torch.randn(len(labels), 2, dtype=dtype, requires_grad=True)
    given = torch.tensor(labels), torch.tensor(sessions, dtype=torch.int64)
    for loss in jrc_loss(logits, *given), listwise_rank_loss(logits[:, 0], *given):
        assert loss.isfinite()
        assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_a_masked_logit_leaves_a_learnable_temperature_finite():
    temperature, labels = torch.tensor(2.0, requires_grad=True), torch.tensor([1, 0, 0])
    logits = torch.tensor([1, 0, -math.inf])
    masked = listwise_rank_loss(logits, labels, lengths=[3], temperature=temperature)
    plain = listwise_rank_loss(logits[:2], labels[:2], lengths=[2], temperature=temperature)
    assert_same_with_gradients(masked, plain, temperature)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([0, 2])}, r"labels\[1\] is 2"),
        ({"labels": torch.tensor([0.5, 1])}, r"labels\[0\] is 0.5"),
        ({"labels": torch.tensor([0])}, "labels has length 1"),
        ({"logits": torch.zeros(2, 3)}, r"\(B, 2\)"),
        ({"sessions": None}, "either sessions or lengths"),
        ({"lengths": torch.tensor([2])}, "either sessions or lengths"),
        ({"sessions": None, "lengths": torch.tensor([3])}, "add up to 3"),
        ({"sessions": torch.tensor([1])}, "sessions has length 1"),
        ({"alpha": 2}, "alpha"),
        ({"alpha": None}, "alpha"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_bad_input_is_named(change, message):
    pair = torch.tensor([0, 1])
    with pytest.raises(kr.KeyrowError, match=message):
        jrc_loss(**{"logits": torch.zeros(2, 2), "labels": pair, "sessions": pair} | change)


LOGITS = torch.tensor([[0.25, 1.0], [1.5, 0.0], [0.5, 0.75], [0.0, 2.0], [1.0, 0.25], [0.5, 0.0]])
LABELS, SESSIONS = torch.tensor([1, 0, 1, 1, 0, 0]), torch.tensor([7, 7, 7, 9, 9, 9])
BOTH_LOSSES = pytest.mark.parametrize(
    ("loss", "logits"),
    [(kr.losses.jrc_loss, LOGITS), (kr.losses.listwise_rank_loss, LOGITS[:, 1])],
    ids=["jrc", "listwise"],
)


@pytest.mark.parametrize("weights", [2, 2.0, torch.tensor(2.0), torch.full((6,), 2)], ids=repr)
def test_jrc_takes_one_weight_for_all_and_whole_numbers(weights):
    weighted = kr.losses.jrc_loss(LOGITS, LABELS, SESSIONS, weights=weights)
    torch.testing.assert_close(weighted, 2 * kr.losses.jrc_loss(LOGITS, LABELS, SESSIONS))


@BOTH_LOSSES
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.uint16], ids=str)
def test_sessions_and_lengths_may_be_narrow_integers(loss, logits, dtype):
    expected = loss(logits, LABELS, SESSIONS)
    torch.testing.assert_close(loss(logits, LABELS, SESSIONS.to(dtype)), expected)
    lengths = torch.tensor([3, 3]).to(dtype)
    torch.testing.assert_close(loss(logits, LABELS, lengths=lengths), expected)


@BOTH_LOSSES
@pytest.mark.parametrize("offset", [1e4, -1e6])
def test_an_offset_on_all_logits_costs_no_precision(loss, logits, offset):
    torch.testing.assert_close(
        loss(logits + offset, LABELS, SESSIONS), loss(logits, LABELS, SESSIONS)
    )


def test_a_low_temperature_costs_no_precision():
    logits, positive = LOGITS[:, 1] / 1e4 + 0.9, LABELS.view(2, 3)
    chances = (logits.double() / 1e-4).view(2, 3).log_softmax(1)
    expected = (-(chances * positive).sum(1) / positive.sum(1)).mean()
    got = kr.losses.listwise_rank_loss(logits, LABELS, SESSIONS, temperature=1e-4)
    assert float(got) == pytest.approx(float(expected), rel=1e-5)


@BOTH_LOSSES
def test_the_advice_for_a_second_derivative_works(loss, logits):
    logits = logits.double().requires_grad_()
    [slope] = torch.autograd.grad(loss(logits, LABELS, SESSIONS), logits, create_graph=True)
    with pytest.raises(kr.KeyrowError, match="backend='torch'"):
        slope.square().sum().backward()
    assert torch.autograd.gradgradcheck(
        lambda given: loss(given, LABELS, SESSIONS, backend="torch"), logits
    )
