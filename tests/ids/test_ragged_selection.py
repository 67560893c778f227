"""Indexing, repeating and joining bags, against lists."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from accelerate.utils import send_to_device
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import keyrow as kr
from keyrow import KeyrowError, Ragged
from keyrow.errors import OutOfRangeError
from tests.frozen.models import Calling, exported
from tests.reference import table_of
from tests.versions import NEEDS_STRICT_EXPORT

LISTS = st.lists(st.lists(st.integers(-99, 99), max_size=4), max_size=6)
BOUND = st.none() | st.integers(-8, 8)
THREE = Ragged.from_lists([[1, 2], [], [3]])


def weighted(lists):
    """Each value's weight is half of it, so the two can be seen to stay together."""
    return Ragged.from_lists(lists, [[value / 2 for value in bag] for bag in lists])


def assert_holds(bags, lists):
    Ragged(bags.values, bags.offsets, bags.weights)  # which checks them
    assert (bags.tolist(), bags.values.dtype) == (lists, torch.int64)
    assert bags.weights.tolist() == [value / 2 for bag in lists for value in bag]


@given(LISTS)
def test_an_integer_gives_a_bags_values_and_a_loop_gives_all(lists):
    bags = weighted(lists)
    assert [bag.tolist() for bag in bags] == lists
    for number in range(-len(lists), len(lists)):
        for form in int, np.int32, np.array, torch.tensor:
            assert bags[form(number)].tolist() == lists[number]


@given(LISTS, BOUND, BOUND, st.sampled_from([None, 1, 2, -1, -3]))
def test_slices(lists, start, stop, step):
    assert_holds(weighted(lists)[start:stop:step], lists[start:stop:step])


@given(LISTS, st.randoms())
def test_numbers_and_masks(lists, random):
    bags, count = weighted(lists), len(lists)
    numbers = [random.randrange(-count, count) for _ in range(2 * count)]
    mask = [random.random() < 0.5 for _ in lists]
    for index in numbers, np.array(numbers, np.int8), torch.tensor(numbers, dtype=torch.int32):
        assert_holds(bags[index], [lists[number] for number in numbers])
    for index in mask, np.array(mask, bool), torch.tensor(mask, dtype=torch.bool):
        assert_holds(bags[index], [bag for bag, is_in in zip(lists, mask, strict=True) if is_in])


def test_a_data_frames_positions_masks_and_lengths_serve_as_they_are():
    scores = pl.Series([0.5, 0.9, 0.1])
    order = scores.arg_sort()
    assert order.dtype == pl.UInt32
    for index in order, order.to_numpy(), order.to_arrow(), pd.Series([2, 0, 1], index=[1, 2, 0]):
        assert THREE[index].tolist() == [[3], [1, 2], []]
    for mask in scores > 0.2, pd.Series([True, True, False], index=[2, 1, 0]):
        assert THREE[mask].tolist() == [[1, 2], []]
    assert THREE.repeat_interleave(order.to_numpy()).tolist() == [[1, 2], [1, 2], [3]]


def test_unsigned_ids_are_picked_and_joined():
    hashes = [np.array([2**64 - 2, 5], np.uint64), np.array([7], np.uint64)]
    bags = Ragged.from_lists(hashes)
    assert bags[[1, 0]].repeat_interleave([2, 1]).tolist() == [[7], [7], [2**64 - 2, 5]]
    assert Ragged.cat([bags, THREE]).tolist() == [[-2, 5], [7], *THREE.tolist()]
    assert Ragged.from_lists([*hashes, [-9]]).tolist() == [[-2, 5], [7], [-9]]


@given(LISTS, st.integers(0, 3))
def test_repeats(lists, times):
    for repeats in times, torch.tensor(times), [times]:
        expected = [bag for bag in lists for _ in range(times)]
        assert_holds(weighted(lists).repeat_interleave(repeats), expected)
    each = [(times + number) % 4 for number in range(len(lists))]
    expected = [bag for bag, own in zip(lists, each, strict=True) for _ in range(own)]
    assert_holds(weighted(lists).repeat_interleave(torch.tensor(each).int()), expected)


@given(st.lists(LISTS, min_size=1, max_size=4))
def test_cat(parts):
    assert_holds(Ragged.cat(list(map(weighted, parts))), [bag for part in parts for bag in part])


def test_cat_gives_unweighted_values_a_weight_of_one():
    assert Ragged.cat([THREE, THREE]).weights is None
    assert Ragged.cat([THREE, weighted([[8]])]).weights.tolist() == [1, 1, 1, 4]


def test_rows_and_weights_get_their_gradients():
    rows, weights = torch.randn(3, 2, 4).requires_grad_(), torch.ones(3, requires_grad=True)
    bags = Ragged(rows, THREE.offsets, weights)
    parts = [Ragged.from_lists([[]]), bags[[2, 0, 2]], bags[1:], bags.repeat_interleave([2, 5, 0])]
    joined = Ragged.cat(parts)
    assert torch.equal(joined.values, rows[[2, 0, 1, 2, 2, 0, 1, 0, 1]])
    # DDP and FSDP2 find the tensors only in this class.
    assert {type(each) for each in (joined, *parts[1:])} == {type(bags)} != {Ragged}
    (joined.values.sum() + joined.weights.sum() + bags[0].sum()).backward()
    assert (rows.grad[:, 0, 0].tolist(), weights.grad.tolist()) == ([4, 4, 3], [3, 3, 3])


def test_each_part_stays_on_its_device():
    bags = Ragged(THREE.values.to("meta"), THREE.offsets, torch.ones(3))
    for result in bags[[2, 0]], bags[:2], bags.repeat_interleave(2), Ragged.cat([bags, bags]):
        parts = result.values, result.offsets, result.weights
        assert [part.device.type for part in parts] == ["meta", "cpu", "cpu"]
    joined = Ragged.cat([weighted([[]]), weighted([[1]]).to("meta")])
    assert {part.device.type for part in (joined.values, joined.offsets, joined.weights)} == {
        "meta"
    }


@pytest.mark.parametrize(
    "index",
    [3, -4, 2**70, [0, 3], torch.tensor([-4]), [True, False], np.array([2**64 - 1], np.uint64)],
)
def test_an_index_out_of_range_is_an_index_error(index):
    with pytest.raises(IndexError, match="3 bags") as caught:
        THREE[index]
    assert isinstance(caught.value, OutOfRangeError)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: THREE[0, 1], "not tuple"),
        (lambda: THREE[True], "not bool"),
        (lambda: THREE["values"], "not str"),
        (lambda: THREE[torch.ones(2)], "float32"),
        (lambda: THREE[torch.ones(3, dtype=torch.uint8)], "uint8 for a mask"),
        (lambda: THREE[[[0]]], r"shape \(1, 1\)"),
        (lambda: THREE[::0], "zero"),
        (lambda: THREE[0.5:], "integers"),
        (lambda: THREE.repeat_interleave(-1), "negative"),
        (lambda: THREE.repeat_interleave([1, 2]), "each of the 3 bags"),
        (lambda: THREE.repeat_interleave(1.5), "integer"),
        (lambda: Ragged.cat([]), "empty"),
        (lambda: Ragged.cat(THREE), "a list of Ragged"),
        (lambda: Ragged.cat([THREE, THREE.values]), "a list of Ragged"),
        (lambda: Ragged.cat([THREE, Ragged.from_lists([[0.5]])]), "destroy ids"),
        (lambda: Ragged.cat([THREE, Ragged.from_lists([[[1, 2]]])]), r"\(1, 2\)"),
        (lambda: Ragged.cat([THREE, THREE.to("meta")]), "on meta"),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises(KeyrowError, match=words):
        make()


def test_trainers_do_not_take_bags_for_a_list():
    batch = {"label": torch.ones(3), "bags": weighted([[1, 2], [], [3]])}
    with pytest.raises(MisconfigurationException):  # and not the size of the first bag
        extract_batch_size(batch["bags"])
    assert_holds(send_to_device(batch, "cpu")["bags"], THREE.tolist())
    with pytest.raises(TypeError, match="Ragged"):
        torch.utils.data.default_collate([batch, batch])


def test_a_model_that_selects_bags_compiles_and_exports():
    def forward(self, batch):
        bags = Ragged.from_lengths(*batch["bags"])
        joined = Ragged.cat([bags[batch["picked"]], bags.repeat_interleave(2)])
        return self.emb({"bags": joined})["bags"][:, 0]

    emb = kr.Embeddings({"bags": kr.Feature(table_of({1: 1.0, 2: 10.0, 3: 100.0}))})
    model = Calling(forward, emb=emb).eval()
    program = exported(kr.freeze(model), {"bags": kr.as_tuples(THREE), "picked": torch.arange(2)})
    batch = {"bags": kr.as_tuples(Ragged.from_lists([[3, 1], [2]])), "picked": torch.tensor([-1])}
    for run in program.module(), torch.compile(model, backend="eager"):
        assert run(batch).tolist() == [10, 101, 101, 10, 10]


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=NEEDS_STRICT_EXPORT)])
def test_an_export_repeats_bags_by_a_dynamic_size(strict):
    def forward(self, batch):
        bags = Ragged.from_lengths(*batch["bags"])
        joined = Ragged.cat([bags, bags.repeat_interleave(batch["candidates"].shape[0])])
        return self.emb({"bags": joined})["bags"][:, 0]

    emb = kr.Embeddings({"bags": kr.Feature(table_of({1: 1.0, 2: 10.0, 3: 100.0}))})
    example = {"bags": kr.as_tuples(THREE), "candidates": torch.arange(2)}
    program = exported(kr.freeze(Calling(forward, emb=emb)), example, strict=strict).module()
    batch = {"bags": kr.as_tuples(Ragged.from_lists([[3, 1], [2]])), "candidates": torch.arange(3)}
    assert program(batch).tolist() == [101, 10, 101, 101, 101, 10, 10, 10]
