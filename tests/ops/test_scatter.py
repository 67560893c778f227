import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keyrow as kr
from tests.ops.comparing import FLOATS, INDICES, assert_same_as_torch, strided

NAMES = ["sum", "mean", "max", "logsumexp", "softmax"]
INF = math.inf


def scatter(name):
    return getattr(kr.ops, f"scatter_{name}")


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=15)
@given(
    groups=st.lists(st.integers(0, 4), max_size=12),
    shape=st.sampled_from([(), (0,), (1,), (3,), (2, 5), (37,)]),
    dtype=FLOATS,
    index_dtype=INDICES,
    is_strided=st.booleans(),
)
def test_kernels_match_torch(backend, name, groups, shape, dtype, index_dtype, is_strided):
    src = (3 * torch.randn(len(groups), *shape)).to(backend.device, dtype)
    index = torch.tensor(groups, dtype=index_dtype, device=backend.device)
    if is_strided:
        src, index = strided(src), strided(index)
    assert_same_as_torch(scatter(name), (src, index, 6), backend)


@pytest.mark.parametrize("name", NAMES)
def test_torch_back_end_matches_a_loop_over_groups(name):
    src, index = torch.randn(30, 3), torch.randint(4, (30,))
    out = scatter(name)(src, index, 4, backend="torch")
    for group in range(4):
        own = src[index == group]
        expected = own.amax(0) if name == "max" else getattr(own, name)(0)
        torch.testing.assert_close(
            out[index == group] if name == "softmax" else out[group], expected
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("width", [1, 5])
def test_infinities_nan_and_ties_match_torch(backend, name, width):
    values = [-INF, -INF, -INF, 2, INF, 1, math.nan, 3, 4, 4, 1e4, 1e4 + 1, -200, 0]
    src = torch.tensor(values, device=backend.device)[:, None].repeat(1, width)
    index = torch.arange(len(values), device=backend.device) // 2
    actual = scatter(name)(src, index, 8, backend=backend.name)
    expected = scatter(name)(src, index, 8, backend="torch")
    torch.testing.assert_close(actual, expected, equal_nan=True)
    ordered = (index != 2) & (index != 3)
    assert_same_as_torch(scatter(name), (src[ordered], index[ordered], 8), backend)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
@pytest.mark.parametrize(("width", "size"), [(1, 3), (21, 3), (1, 60_000)])
def test_extreme_values_match_torch_in_any_order(name, width, size):
    """Each group has three values, one in each third of the rows, and masked rows between."""
    extremes = [-INF, torch.finfo().min, -1e30, 0, 0.5, 3, torch.finfo().max, INF, math.nan]
    triples = torch.tensor(list(itertools.product(extremes, repeat=3))).T
    src = torch.cat([triples, torch.full((3, size), -INF)], 1).view(-1, 1).repeat(1, width)
    index = (torch.arange(len(src) // 3) % triples.shape[1]).repeat(3)
    groups = [src[index == group] for group in range(triples.shape[1])]
    out = scatter(name)(src, index, len(groups))
    for group, own in enumerate(groups):
        if name == "logsumexp":
            torch.testing.assert_close(out[group], own.logsumexp(0), equal_nan=True)
        else:
            expected = torch.zeros_like(own) if own.isneginf().all() else own.softmax(0)
            torch.testing.assert_close(out[index == group], expected, equal_nan=True)


@pytest.mark.parametrize("width", [1, 17])
def test_logsumexp_is_exact_for_lone_values_and_precise_for_a_rising_series(width):
    lone = torch.randn(100, width) * torch.logspace(-20, 20, 100)[:, None]
    assert kr.ops.scatter_logsumexp(lone, torch.arange(100), 100).equal(lone)
    rising = torch.arange(20_000.0)[:, None].repeat(1, width) / 2**12
    out = kr.ops.scatter_logsumexp(rising, torch.zeros(20_000, dtype=torch.int64), 1)
    torch.testing.assert_close(out[0].double(), rising.double().logsumexp(0), rtol=0, atol=1e-5)


def test_masked_groups_have_no_gradient(backend):
    src = torch.tensor([-INF, -INF, -INF, 2], device=backend.device, requires_grad=True)
    index = torch.tensor([0, 0, 1, 1], device=backend.device)
    for name in "logsumexp", "max":
        out = scatter(name)(src, index, 2, backend=backend.name)
        assert out.tolist() == [-INF, 2]
        assert torch.autograd.grad(out, src, torch.ones_like(out))[0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(backend, dtype):
    ones = torch.ones(4096, dtype=dtype, device=backend.device)
    index = torch.zeros(4096, dtype=torch.int64, device=backend.device)
    assert kr.ops.scatter_sum(ones, index, 1, backend=backend.name).tolist() == [4096]
    assert kr.ops.scatter_mean(ones, index, 1, backend=backend.name).tolist() == [1]


def test_the_fast_exponential_is_accurate_over_its_whole_range():
    src = torch.stack([torch.zeros(20_000), -torch.linspace(0, 87, 20_000)])
    out = kr.ops.scatter_softmax(src, torch.tensor([0, 0]), 1)
    torch.testing.assert_close(out.double(), src.double().softmax(0), rtol=4e-7, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(20_000, 24), (300_001,)])
def test_bits_do_not_depend_on_the_threads(set_threads, name, shape):
    src, index = torch.randn(shape, requires_grad=True), (torch.rand(shape[0]) ** 3 * 500).long()

    def run(threads):
        set_threads(threads)
        out = scatter(name)(src, index, 500)
        return out, torch.autograd.grad(out, src, out.detach().clamp(-1, 1))[0]

    assert all(map(torch.equal, run(1), run(3)))


@pytest.mark.parametrize("name", NAMES)
def test_gradcheck_and_opcheck(name):
    src, index = torch.randn(7, 2, dtype=torch.float64, requires_grad=True), torch.arange(7) % 3
    assert torch.autograd.gradcheck(lambda src: scatter(name)(src, index, 3), [src])
    torch.library.opcheck(getattr(torch.ops.keyrow, f"scatter_{name}"), (src, index, 3))


def test_a_second_derivative_names_the_back_end_that_has_one():
    src = torch.randn(3, requires_grad=True)
    out = kr.ops.scatter_logsumexp(src, torch.tensor([0, 0, 0]), 1)
    [slope] = torch.autograd.grad(out.sum(), src, create_graph=True)
    with pytest.raises(kr.KeyrowError, match="backend='torch'"):
        slope.square().sum().backward()


@pytest.mark.parametrize("backend_name", ["auto", "torch"])
@pytest.mark.parametrize(
    ("src", "index", "size", "message"),
    [
        (torch.ones(2), torch.tensor([0, -1]), 2, r"index\[1\] is -1"),
        (torch.ones(2), torch.tensor([2, 0]), 2, r"index\[0\] is 2"),
        (torch.ones(2), torch.tensor([0]), 2, "length 2, but index has length 1"),
        (torch.ones(2), torch.ones(2), 2, "index must be int32 or int64"),
        (torch.ones(2, 1), torch.tensor([[0], [0]]), 2, "index must have 1 dimension"),
        (torch.tensor([1]), torch.tensor([0]), 2, "src must be float"),
        (torch.ones(1), torch.tensor([0]), -1, "dim_size"),
        (torch.ones(1), torch.tensor([0]), 1.0, "dim_size must be an integer"),
    ],
)
def test_bad_input_is_named(backend_name, src, index, size, message):
    with pytest.raises(kr.KeyrowError, match=message):
        kr.ops.scatter_max(src, index, size, backend=backend_name)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
@pytest.mark.parametrize("width", [0, 1, 5])
@pytest.mark.parametrize("bad", [-1, 7, 2**40, 2**63 - 1, -(2**63)])
def test_one_bad_group_among_many_is_named(name, width, bad):
    index = torch.randint(7, (200_000,))
    index[150_001] = bad
    with pytest.raises(kr.KeyrowError, match=rf"index\[150001\] is {bad},"):
        scatter(name)(torch.ones(len(index), width), index, 7)
    with pytest.raises(kr.KeyrowError, match=r"out of the range \[0, 0\)"):
        scatter(name)(torch.ones(len(index), width), index, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [48, 56, 57])
def test_large_outputs_are_the_same_bits(monkeypatch, dtype, width):
    src, index = torch.randn(3000, width, dtype=dtype), torch.randint(50, (3000,))
    expected = kr.ops.scatter_softmax(src, index, 50)
    monkeypatch.setattr("keyrow.pooling.cpu_groups._LARGE", 0)
    assert kr.ops.scatter_softmax(src, index, 50).equal(expected)


def test_back_ends_by_name(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    arguments = torch.ones(1), torch.tensor([0]), 1
    assert kr.ops.scatter_sum(*arguments, backend="recis").tolist() == [1]
    with pytest.raises(ValueError, match="backend must be one of"):
        kr.ops.scatter_sum(*arguments, backend="cuda")
    with pytest.raises(ValueError, match="'triton' cannot run on cpu"):
        kr.ops.scatter_sum(*arguments, backend="triton")
