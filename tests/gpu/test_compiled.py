"""What the kernels compile to for Ampere and Hopper, which takes no GPU and shows no speed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.versions import NEEDS_TRITON, needs

pytestmark = NEEDS_TRITON

ARCHITECTURES = "80", "90"
KERNELS = {
    *("initialise", "pool", "max_gradient", "weight_gradient", "bag_totals"),
    *("itemise", "sum_stretches", "update", "reduce_stretches", "reduce", "spread"),
}
# How many matrices a rule reads and writes: the rows, and its state.
MATRICES = {"norm": 0, "keep": 0, "rowwise_adagrad": 1, "sgd": 2, "adagrad": 2, "adam": 4}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(architecture):
        # What Triton warns of here, it would tell every user at the first step.
        command = [sys.executable, "-Werror::UserWarning", "-mtests.gpu.compile_for", architecture]
        lines = subprocess.check_output(command, env=environment, text=True).splitlines()
        return [json.loads(line) for line in lines]

    with ThreadPoolExecutor() as threads:
        return dict(zip(ARCHITECTURES, threads.map(compile_for, ARCHITECTURES), strict=True))


@pytest.fixture(params=ARCHITECTURES)
def variants(request, compiled):
    return compiled[request.param]


def of_wide_rows(variants, *cases):
    """Those that move rows of 64 numbers or more."""
    own = [each for each in variants if each["case"] in cases]
    return [
        each
        for each in own
        if each["constants"].get("COLUMNS", 0) > 1 or each["kernel"] == "spread"
    ]


def test_every_kernel_compiles(variants):
    assert {each["kernel"] for each in variants} == KERNELS


def test_no_kernel_spills(variants):
    assert [each for each in variants if each["spilled"]] == []


@needs("triton", "3.9", "this budget")  # 3.4 takes 83 on Hopper, and still spills none
def test_a_float32_training_step_takes_few_registers(variants):
    step = [
        each for each in of_wide_rows(variants, "aligned") if each["kernel"] in ("pool", "update")
    ]
    assert max(each["registers"] for each in step) <= 80


def test_aligned_rows_move_128_bits_at_a_time(variants):
    own = of_wide_rows(variants, "aligned", "halves", "wide")
    assert {each["kernel"] for each in own} == KERNELS - {"itemise", "bag_totals"}
    for each in own:
        kernel, constants = each["kernel"], each["constants"]
        loads, stores = {
            "initialise": (0, 1),
            "pool": (1 if constants.get("MAXIMUM") else 4, 1),
            "max_gradient": (2, 0),
            "weight_gradient": (2, 0),
            "spread": (1 if constants.get("STEP") == "copy" else 3, 1),
        }.get(kernel, (1, 0))
        if kernel == "update":
            stores = MATRICES[constants["RULE"]]
            loads += stores
        assert each["loads"].get("128", 0) >= loads, each
        assert each["stores"].get("128", 0) >= stores, each
        assert "16" not in each["loads"] | each["stores"], each


def test_an_odd_width_gets_no_wide_access(variants):
    own = of_wide_rows(variants, "odd")
    assert {"initialise", "pool", "update", "spread"} <= {each["kernel"] for each in own}
    assert [each for each in own if "128" in each["loads"] | each["stores"]] == []


def test_rows_are_still_loaded_wide_for_an_output_that_is_not_aligned(variants):
    pools = [each for each in of_wide_rows(variants, "odd_output") if each["kernel"] == "pool"]
    assert [("128" in each["loads"], set(each["stores"])) for each in pools] == [(True, {"32"})] * 2
