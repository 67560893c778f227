import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyrow as kr
from keyrow.metrics import auc, grouped_auc

SAMPLES = st.lists(
    st.tuples(
        st.sampled_from([-math.inf, -1.5, -0.0, 0.0, 0.25, 0.25 + 2**-54, 3.0, math.inf]),
        st.integers(0, 1),
        st.sampled_from([0, -1, 5, 2**63 - 1, -(2**63)]),
    ),
    max_size=40,
)


def auc_by_pairs(samples):
    positives = [score for score, label, _ in samples if label]
    negatives = [score for score, label, _ in samples if not label]
    wins = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    return sum(wins) / len(wins) if wins else math.nan


def grouped_auc_by_pairs(samples):
    lists = [[s for s in samples if s[2] == session] for session in {s[2] for s in samples}]
    lists = [own for own in lists if not math.isnan(auc_by_pairs(own))]
    total = sum(auc_by_pairs(own) * len(own) for own in lists)
    return total / sum(map(len, lists)) if lists else math.nan


def columns(samples):
    dtypes = torch.float64, torch.int64, torch.int64
    return [torch.tensor([s[n] for s in samples], dtype=dtype) for n, dtype in enumerate(dtypes)]


@given(SAMPLES)
def test_metrics_equal_a_count_of_pairs(samples):
    scores, labels, sessions = columns(samples)
    assert auc(scores, labels) == pytest.approx(auc_by_pairs(samples), nan_ok=True)
    assert grouped_auc(scores, labels, sessions) == pytest.approx(
        grouped_auc_by_pairs(samples), nan_ok=True
    )


def test_takes_what_a_model_and_a_data_frame_give():
    scores = torch.tensor([1.0, 2.0, 3.0, 0.0], dtype=torch.bfloat16, requires_grad=True)
    assert auc(scores, torch.tensor([False, True, False, False])) == 2 / 3
    assert grouped_auc(scores, np.array([0.0, 1, 0, 0]), ["ann", "ann", "bo", "bo"]) == 1


def test_counts_stay_exact_where_float32_would_round():
    scores = torch.arange(200_000)
    assert auc(scores, scores % 2) == 100_001 / 200_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [0], [1, 1]), "2 scores, but 1 labels"),
        (([1, 2], [0, 1], [1]), "2 scores, but 1 sessions"),
        (([1, math.nan], [0, 1], [1, 1]), r"scores\[1\] is NaN"),
        (([1, 2], [0, 4.5], [1, 1]), r"labels\[1\] is 4.5"),
        (([[1], [2]], [0, 1], [1, 1]), r"shape \(N,\), not \(2, 1\)"),
        ((["a", "b"], [0, 1], [1, 1]), "real numbers"),
        (([1, 2], [0, 1], None), "an id for each sample"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(kr.KeyrowError, match=message):
        grouped_auc(*arguments)


def test_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="process group"):
        auc([1, 2], [0, 1], group=[7, 7])
