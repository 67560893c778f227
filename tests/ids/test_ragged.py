import copy
import pickle

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree
from torch.utils.data import DataLoader

from keyrow import KeyrowError, Ragged

bags = st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5), max_size=6)


@given(bags)
def test_lists_lengths_and_nested_tensors_agree(lists):
    ragged = Ragged.from_lists(lists)
    assert (ragged.tolist(), len(ragged), ragged.values.dtype) == (lists, len(lists), torch.int64)
    assert ragged.lengths.tolist() == [len(bag) for bag in lists]
    assert Ragged.from_lengths(ragged.values, ragged.lengths.int()).tolist() == lists
    assert Ragged.from_lists([torch.tensor(bag) for bag in lists]).tolist() == lists
    assert Ragged.from_nested(ragged.to_nested()).tolist() == lists


@given(bags, st.integers(0, 6), st.sampled_from(["first", "last"]))
def test_to_padded(lists, length, keep):
    values, mask = Ragged.from_lists(lists).to_padded(length, keep=keep)
    kept = [bag[:length] if keep == "first" else bag[max(len(bag) - length, 0) :] for bag in lists]
    assert values.tolist() == [bag + [0] * (length - len(bag)) for bag in kept]
    assert mask.tolist() == [[place < len(bag) for place in range(length)] for bag in kept]
    values, mask = Ragged.from_lists(lists).to_padded(length, keep=keep, pad="left")
    assert values.tolist() == [[0] * (length - len(bag)) + bag for bag in kept]
    assert mask.tolist() == [[False] * (length - len(bag)) + [True] * len(bag) for bag in kept]


@pytest.mark.parametrize(
    "form", [list, tuple, lambda bag: np.array(bag, object), lambda bag: np.array(bag, str)]
)
def test_strings_go_through_the_id_rule(form):
    hashed = xxhash.xxh64_intdigest(b"user_7") - 2**64
    ragged = Ragged.from_lists(list(map(form, [["user_7", "42"], [], ["7.0"]])), [[1, 2], [], [3]])
    assert (ragged.tolist(), ragged.weights.tolist()) == ([[hashed, 42], [], [7]], [1, 2, 3])


def test_numbers_beside_strings_are_ids_too_and_alone_stay_as_they_are():
    hashed, null = (xxhash.xxh64_intdigest(text) - 2**64 for text in (b"user_7", b""))
    assert Ragged.from_lists([[3, b"user_7"], [None]]).tolist() == [[3, hashed], [null]]
    assert Ragged.from_lists([np.array([3.0]), ["user_7"]]).tolist() == [[3], [hashed]]
    assert Ragged.from_lists([[0.5], [2]]).tolist() == [[0.5], [2.0]]


def test_text_is_hashed_as_a_bytearray_and_from_a_generator():
    hashed = xxhash.xxh64_intdigest(b"user_7") - 2**64
    assert Ragged.from_lists([[bytearray(b"user_7")]]).tolist() == [[hashed]]
    bags = Ragged.from_lists(map(str.split, ["user_7 4", ""]), iter([[1, 2], []]))
    assert (bags.tolist(), bags.weights.tolist()) == ([[hashed, 4], []], [1, 2])


def test_text_is_hashed_in_compiled_code():
    hashed = xxhash.xxh64_intdigest(b"user_7") - 2**64
    compiled = torch.compile(lambda lists: Ragged.from_lists(lists).values + 1, backend="eager")
    assert compiled([["user_7"], ["4"]]).tolist() == [hashed + 1, 5]


def test_rows_keep_their_gradient():
    rows = torch.arange(8.0).view(4, 2).requires_grad_()
    ragged = Ragged(rows, torch.tensor([0, 3, 3, 4], dtype=torch.int32))
    assert ragged.offsets.dtype == torch.int64
    assert ragged.to_padded()[0].shape == (3, 3, 2)
    (ragged.to_padded(2)[0].sum() + ragged.to_nested().values().sum()).backward()
    assert rows.grad[:, 0].tolist() == [2, 2, 1, 2]


def test_from_padded_drops_the_padding_and_its_weights():
    ragged = Ragged.from_padded(torch.tensor([[-1, 0], [-1, -1], [5, -1]]), -1, torch.eye(3, 2) + 1)
    assert (ragged.tolist(), ragged.weights.tolist()) == ([[0], [], [5]], [1, 1])


def test_the_ids_of_codes_never_change():
    codes = torch.tensor([[7, 7, 7], [1, 2, 3], [0, -1, 2**63 - 1]])
    assert Ragged.from_codes(codes, torch.tensor([True, False, True])).tolist() == [
        [7, 7 + 2**52, 7 + 2**53],
        [],
        [0, 2**52 - 1, 2**53 - 1 - 2**63],
    ]
    assert Ragged.from_codes(codes[:2, :2].int()).tolist() == [[7, 7 + 2**52], [1, 2 + 2**52]]


def test_a_nested_view_with_gaps():
    starts, lengths = torch.tensor([1, 0, 2]), torch.tensor([2, 0, 1])
    view = torch.nested.narrow(torch.arange(12).view(3, 4), 1, starts, lengths, torch.jagged)
    assert Ragged.from_nested(view).tolist() == [[1, 2], [], [10]]


FOUR = torch.arange(4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Ragged(FOUR, [0, 3, 1, 4]), r"offsets\[2\] is 1 after 3"),
        (lambda: Ragged(FOUR, [0, 2]), "ends at 2"),
        (lambda: Ragged(FOUR, [0, 9]), "ends at 9"),
        (lambda: Ragged(FOUR, []), "is empty"),
        (lambda: Ragged(FOUR, [1, 4]), "starts at 1"),
        (lambda: Ragged(FOUR, [0.0, 4.0]), "int64"),
        (lambda: Ragged(FOUR, [[0, 4]]), "1-D"),
        (lambda: Ragged(FOUR, [0, 4], torch.ones(3)), r"weights must have shape \(4,\)"),
        (lambda: Ragged.from_lengths(FOUR, [5, -1]), r"lengths\[1\] is negative"),
        (lambda: Ragged.from_lengths(FOUR, [1, 1]), "add up to 2"),
        (lambda: Ragged.from_lengths(FOUR, [2**63 - 1, 2**63 - 1, 6]), "never fall"),
        (lambda: Ragged.from_lists([[1], [2, 3]], [[1, 1], [1]]), "bag 0"),
        (lambda: Ragged.from_lists([["a"], [], [7, 1.5]]), r"lists\[2\]\[1\]: 1.5 is not a whole"),
        (lambda: Ragged.from_lists(Ragged(FOUR, [0, 4])), "Ragged.cat"),
        (lambda: Ragged.from_lists([Ragged(FOUR[:1], [0, 1])] * 2), "Ragged.cat"),
        (lambda: Ragged.from_lists(["ab", "c"]), "a single string"),
        (lambda: Ragged.from_lists([["a"]], [["b"]]), "weights must hold numbers"),
        (lambda: Ragged(FOUR, [0, 4]).to_padded(2, pad="both"), "pad must be"),
        (lambda: Ragged.from_lists([1, 2]), "a list for each bag"),
        (lambda: Ragged.from_codes(FOUR), "2-D"),
        (lambda: Ragged.from_codes(FOUR.view(2, 2), torch.ones(2)), "bool"),
        (lambda: Ragged.from_nested(FOUR), "jagged"),
        (lambda: Ragged(FOUR, [0, 4]).to(torch.float16), "takes a device"),
        (lambda: Ragged(FOUR, [0, 4]).to_padded(-1), "length"),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises(KeyrowError, match=words):
        make()


def test_numpy_parts_of_any_layout():
    assert Ragged(np.arange(3)[::-1], np.array([0, 1, 3])).tolist() == [[2], [1, 0]]


@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        lambda ragged: pickle.loads(pickle.dumps(ragged)),
        lambda ragged: ragged.to(torch.device("cpu"), non_blocking=True),
        lambda ragged: _pytree.tree_map(torch.clone, {"bags": ragged})["bags"],
        lambda ragged: next(iter(DataLoader([{"bags": ragged}], batch_size=None)))["bags"],
        lambda ragged: next(iter(DataLoader([ragged], batch_size=None, num_workers=1))),
    ],
)
def test_bags_survive_the_trip(carry):
    carried = carry(Ragged.from_lists([[1, 2], []], weights=[[3, 4], []]))
    assert (carried.tolist(), carried.weights.tolist()) == ([[1, 2], []], [3.0, 4.0])


def test_every_part_moves_and_is_pinned(monkeypatch):
    ragged = Ragged.from_lists([[1]], [[2.0]])
    assert [part.is_meta for part in _pytree.tree_leaves(ragged.to("meta"))] == [True] * 3
    # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    pinned = torch.utils.data._utils.pin_memory.pin_memory({"bags": ragged})["bags"]
    assert [part.is_meta for part in _pytree.tree_leaves(pinned)] == [True] * 3


def test_compiles_as_input_and_output():
    @torch.compile(backend="eager", fullgraph=True)
    def double(ragged):
        return Ragged(ragged.values * 2, ragged.offsets)

    assert double(Ragged.from_lists([[1], [2, 3]])).tolist() == [[2], [4, 6]]
