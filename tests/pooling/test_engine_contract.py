"""Each function of `Engine`, on every engine, against plain PyTorch."""

import math

import numpy as np
import pytest
import torch

from keyrow.buffers import address_of
from keyrow.kernels.cpu.records import SETTINGS, UPDATE
from keyrow.pooling import engine_named, matrices
from keyrow.pooling.bags import MODES, Bags
from keyrow.pooling.engine import Engine
from tests.reference import assert_near, pool_bags

LENGTHS, SLOTS, WIDTHS = [2, 0, 3, 1], [1, 4, 4, -1, 0, 1], [3, 17, 1, 3, 20]


@pytest.fixture
def engine(backend):
    return engine_named("cpu" if backend.name == "numba" else "gpu")


class Work:
    """A weighted pooling in each mode, side by side, and what torch makes of them."""

    def __init__(self, device, dtype):
        def leaves(shapes):
            return [(torch.rand(shape, dtype=dtype) + 0.1).requires_grad_() for shape in shapes]

        self.rows, self.weights = leaves((5, width) for width in WIDTHS), leaves([6] * len(WIDTHS))
        slots, offsets = np.array(SLOTS, np.int32), np.cumsum([0, *LENGTHS])
        self.poolings, results = [], []
        for rows, weights, mode in zip(self.rows, self.weights, MODES, strict=True):
            bags = Bags(len(LENGTHS), offsets=offsets, weights=weights.detach())
            self.poolings.append(
                matrices.Pooling(rows.detach().to(device), slots, bags, MODES[mode])
            )
            entries = rows[SLOTS] * torch.from_numpy(slots >= 0)[:, None]
            results.append(pool_bags(entries, weights, LENGTHS, mode))
        self.expected = torch.cat(results, 1)
        self.expected.backward(gradient := torch.randn_like(self.expected))
        self.gradient, self.records = gradient.to(device), matrices.records_of(self.poolings)
        self.records["column"] = np.cumsum([0, *WIDTHS[:-1]])

    def gradients(self, engine):
        matrices.point_at(self.records, [self.gradient])
        self.routed = matrices.unpool_maxima(engine, self.records, [4], self.gradient)
        return self.records

    def updates(self, *settings):
        self.settings = np.array([*settings, *[0] * SETTINGS][:SETTINGS], np.float32)
        updates = np.zeros(len(WIDTHS), UPDATE)
        updates["rows"], updates["width"], updates["extent"] = self.records["rows"], WIDTHS, 5
        updates["settings"], self.records["update"] = address_of(self.settings), range(len(WIDTHS))
        return updates


def test_an_engine_has_every_name_of_the_protocol(engine):
    names = {*Engine.__annotations__, *(name for name in vars(Engine) if name[0] != "_")}
    assert (names - set(vars(engine)), "norms" in names) == (set(), True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pooling_and_its_gradients(engine, backend, dtype):
    work = Work(backend.device, dtype)
    matrices.point_at(work.records, [out := engine.empty(4, sum(WIDTHS), dtype, backend.device)])
    engine.pool(work.records, out)
    assert_near(out, work.expected)
    gradients = work.gradients(engine)
    of_weights = matrices.weight_gradients(engine, gradients, out)
    of_rows = matrices.row_gradients(engine, gradients, [5] * len(WIDTHS), out)
    for actual, leaf in zip([*of_weights, *of_rows], work.weights + work.rows, strict=True):
        assert_near(actual, leaf.grad)


@pytest.mark.parametrize("power", [1, 2, math.inf])
def test_norms(engine, backend, power):
    work = Work(backend.device, torch.float32)
    terms = engine.norms(work.gradients(engine), work.updates(power), work.gradient)
    expected = torch.cat([rows.grad.flatten() for rows in work.rows]).norm(power)
    assert_near(terms.max() if power == math.inf else terms.sum() ** (1 / power), expected)


def test_an_update_scales_its_gradients_and_stamps_its_rows(engine, backend):
    work, stamps = Work(backend.device, torch.float32), np.zeros(5, np.int32)
    expected = [rows.detach() - 0.5 * 3 * rows.grad for rows in work.rows]
    gradients, updates = work.gradients(engine), work.updates(0.5)
    gradients["scale"], updates["stamps"][0], updates["stamp"] = 3, address_of(stamps), 7
    engine.apply("sgd", gradients, updates, work.gradient)
    for pooling, rows in zip(work.poolings, expected, strict=True):
        assert_near(pooling.rows, rows)
    assert stamps.tolist() == [7, 7, 0, 0, 7]
