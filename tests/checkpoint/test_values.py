"""Whatever `save` accepts, `load` gives back. The rest is refused, and the old checkpoint stays."""

import enum
import functools
import json
import math
import re
import tempfile
import types
from collections import Counter, OrderedDict, UserDict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import keyrow as kr
from keyrow.disk.tensorfile import DTYPE_CODES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of torch's rarer tensors

Level = enum.IntEnum("Level", "LOW")
Mode = enum.Enum("Mode", {"FAST": "fast"}, type=str)
Bound = enum.Enum("Bound", {"NONE": math.inf}, type=float)


class Token(str):
    __hash__, __eq__ = object.__hash__, object.__eq__


class FrozenDict(UserDict):
    __hash__ = object.__hash__


def comparable(value):
    """Built-in values that are equal if the trees are: NaN equals NaN, and 1 is not 1.0."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return "sparse", value.shape, comparable([value._indices(), value._values()])
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        return isinstance(value, Counter), [comparable(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return isinstance(value, list), [comparable(item) for item in value]
    if isinstance(value, enum.Enum):
        return repr(value.value)
    return repr(value.item() if isinstance(value, np.number | np.bool_) else value)


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def nest(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 0)


def cycle():
    loop = []
    loop.append({"again": loop})
    return loop


def with_storage_of(size):
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(size)
    return tensor


VIEWS = [
    lambda tensor: tensor,
    lambda tensor: tensor.conj(),
    lambda tensor: tensor.conj().imag if tensor.is_complex() else tensor,
    lambda tensor: tensor.expand(2, *tensor.shape),
    lambda tensor: tensor.transpose(0, -1),
    lambda tensor: tensor.flatten()[1::2],
    lambda tensor: nn.Parameter(tensor, requires_grad=tensor.is_floating_point()),
    lambda tensor: sparse([[2, 0, 2]], tensor.expand(3, *tensor.shape), (4, *tensor.shape)),
]


@st.composite
def tensors(draw, views=VIEWS):
    dtype = draw(st.sampled_from(list(DTYPE_CODES)))
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 0]), max_size=3))
    size = math.prod(shape) * dtype.itemsize
    data = np.random.default_rng(draw(st.integers(0, 99))).integers(256, size=size + 8)
    data = torch.tensor(data % 2 if dtype == torch.bool else data, dtype=torch.uint8)
    return draw(st.sampled_from(views))(data[:size].view(dtype).view(shape))


# Few letters, so that the paths of tensors collide.
names = st.text("/'0a\0é\udc80", max_size=2) | st.sampled_from(["dict", "tensor", "__metadata__"])
scalars = st.one_of(
    names,
    st.integers(),
    st.floats(),
    st.text(),
    st.sampled_from([None, True, False, 10**4299, Level.LOW, Mode.FAST, Bound.NONE]),
    st.sampled_from([np.True_, np.uint64(2**64 - 1), np.float32(0.1), np.float16("-inf")]),
)
keys = names | st.integers(0, 1) | scalars | st.tuples(scalars, scalars) | tensors()


def containers(inner):
    dicts, lists = st.dictionaries(keys, inner, max_size=3), st.lists(inner, max_size=3)
    return st.one_of(dicts, lists, lists.map(tuple), dicts.map(Counter), dicts.map(OrderedDict))


trees = st.recursive(tensors() | scalars, containers, max_leaves=8)

REFUSED = {
    "bytes": lambda: np.bytes_(b"a"),
    "datetime": lambda: np.datetime64(5, "ns"),
    "no time": lambda: np.datetime64("NaT", "s"),
    "timedelta": lambda: np.timedelta64(5, "ns"),
    "time in a record": lambda: np.zeros(1, [("when", "M8[ns]")])[0],
    "longdouble": lambda: np.longdouble(1) / 3,
    "array": lambda: np.ones(2),
    "enum": lambda: enum.Enum("Colour", "RED").RED,
    "set": lambda: {1},
    "huge int": lambda: 10**5000,
    "huge key": lambda: {10**5000: 1},
    "surrogate pair": lambda: "\ud83d\ude00",
    "keys that JSON joins": lambda: {"\ud83d\ude00": 1, "\U0001f600": 2},
    "keys that become equal": lambda: {(Token("a"),): n for n in range(2)},
    "key that becomes a dict": lambda: {(FrozenDict(),): 1},
    "cycle": cycle,
    "deep": lambda: nest(lambda inner: {"a": inner}, 310),
    "complex128": lambda: torch.ones(1, dtype=torch.complex128),
    "meta": lambda: torch.ones(1, device="meta"),
    "lazy": nn.UninitializedParameter,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.qint8),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "subclass": lambda: torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {})),
    "index too large": lambda: sparse([[0], [3]], [1.0], (2, 3)),
    "index negative": lambda: sparse([[-1]], [1.0], (2,)),
    "freed": lambda: with_storage_of(0),
    "shrunk": lambda: with_storage_of(8),
    "no storage": lambda: torch._efficientzerotensor(3),
    "larger than memory": lambda: torch.ones(1).expand(2**58),
}


class Holder(nn.Module):
    """A model with any value as its extra state, and an optimizer with any value as its state."""

    def __init__(self, dense=None, setting=None):
        super().__init__()
        self.weight, self.box = nn.Parameter(torch.ones(1)), [dense]
        self.optimizer = torch.optim.SGD([{"params": [self.weight], "held": setting}])
        self.optimizer.state[self.weight]["held"] = setting

    def get_extra_state(self):
        return self.box[0]

    def set_extra_state(self, state):
        self.box = [state]


def save(folder, extra=None, dense=None, optimizer=None):
    model = Holder(dense, optimizer)
    kr.save(folder, model, optimizers=[model.optimizer], extra=extra)


def load(folder):
    model = Holder(torch.ones(7))
    extra = kr.load(folder, model, optimizers=[model.optimizer])
    state = model.optimizer.state[model.weight]["held"]
    assert comparable(state) == comparable(model.optimizer.param_groups[0]["held"])
    return [extra, model.box[0], state]


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@settings(max_examples=60)
@given(trees, trees, trees)
def test_any_tree_comes_back_from_extra_dense_state_and_an_optimizer(extra, dense, optimizer):
    with tempfile.TemporaryDirectory() as folder:
        save(folder, extra, dense, optimizer)
        assert comparable(load(folder)) == comparable([extra, dense, optimizer])
        assert load_file(next(Path(folder).glob("*/shared.safetensors")))


@given(tensors(VIEWS[:1]), st.sampled_from(VIEWS[:6]))
def test_a_buffer_of_any_dtype_and_shape_comes_back(tensor, view):
    model, twin = nn.Module(), nn.Module()
    model.buffer, twin.buffer = nn.Buffer(view(tensor)), nn.Buffer(view(torch.zeros_like(tensor)))
    with tempfile.TemporaryDirectory() as folder:
        kr.save(folder, model)
        kr.load(folder, twin)
    assert comparable(twin.buffer) == comparable(model.buffer)


@pytest.mark.parametrize("kind", REFUSED)
def test_the_rest_is_refused_by_its_path_and_no_file_changes(tmp_path, kind):
    save(tmp_path, "old")
    before = files_in(tmp_path)
    paths = {
        "extra": "extra/a/0",
        "dense": "dense/_extra_state/a/0",
        "optimizer": "optimizer0/state/0/held/a/0",
    }
    for place, path in paths.items():
        with pytest.raises(kr.KeyrowError, match=f"^{re.escape(path)}"):
            save(tmp_path, **{place: {"a": [REFUSED[kind]()]}})
    assert files_in(tmp_path) == before


def test_tensors_whose_paths_collide_stay_apart(tmp_path):
    a, b, c, d = torch.arange(4.0)
    for extra in (
        a,
        torch.eye(2).to_sparse(),
        {a: b, c: d},
        {"a": {"b": a}, "a/b": b, "a/b'": c, "\udc80": d, "\\udc80": a},
        {0: a, "0": b, float("nan"): c, float("nan"): d},
    ):
        save(tmp_path, extra)
        assert comparable(load(tmp_path)[0]) == comparable(extra)


def test_numpy_strings_and_records_come_back_as_built_ins(tmp_path):
    save(tmp_path, [np.str_("a\0"), np.array([(1, 0.5)], "i4,f4")[0]])
    assert load(tmp_path)[0] == ["a\0", (1, 0.5)]


def test_the_deepest_and_longest_values_load_from_deep_in_the_stack(tmp_path):
    def load_from(depth):
        return load_from(depth - 1) if depth else load(tmp_path)[0]

    save(tmp_path, extra := [1 - 10**4300, nest(lambda inner: {"a": inner}, 99)])
    assert load_from(400) == extra


def test_a_counter_is_a_plain_dict_to_a_reader_of_the_json_alone(tmp_path):
    save(tmp_path, [{}, Counter([3])])
    stored = load_file(next(tmp_path.glob("*/shared.safetensors")))
    assert json.loads(stored["extra"].numpy().tobytes()) == [{"dict": []}, {"dict": [[3, 1]]}]
    assert stored["counters:extra"].tolist() == [1]


def test_buffers_that_resize_as_they_load(tmp_path):
    observer, twin = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    observer(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    kr.save(tmp_path, observer)
    kr.load(tmp_path, twin)
    assert twin.max_val.tolist() == [2, 4]


def test_tied_lazy_and_transient_state(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(1))
        model[1].weight, model.scratch = model[0].weight, nn.Buffer(torch.rand(1), persistent=False)
        return model

    model, twin = make(), make()
    with pytest.raises(kr.KeyrowError, match=r"dense/2\.weight is a lazy"):
        kr.save(tmp_path, model)
    expected, scratch = model(torch.ones(2)), twin.scratch.clone()
    kr.save(tmp_path, model)
    kr.load(tmp_path, twin)
    assert twin(torch.ones(2)).equal(expected)
    assert twin[1].weight is twin[0].weight
    assert twin.scratch.equal(scratch)


@pytest.mark.parametrize("half", ["get_extra_state", "set_extra_state"])
def test_half_of_extra_state_is_refused(tmp_path, half):
    module = type("Half", (nn.Module,), {half: lambda *_: 1})()
    with pytest.raises(kr.KeyrowError, match="'part' has only one of"):
        kr.save(tmp_path, nn.ModuleDict({"part": module}))


def test_state_that_cannot_be_deep_copied_or_that_leaves_weights_out(tmp_path):
    model = Holder()
    model.box = [types.MappingProxyType({"norm": model.weight.norm()})]
    model.register_state_dict_post_hook(lambda _, state, *__: state.pop("weight") and None)
    kr.save(tmp_path, model)
    kr.load(tmp_path, model)
    assert model.box == [{"norm": 1}]
