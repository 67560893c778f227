"""A converted model gives and learns what the original does."""

import copy
import gc
import inspect
import warnings
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

import keyrow as kr
from keyrow import errors
from keyrow.integrations.torchrec import convert
from tests.torchrec.models import (
    KEYS,
    MODELS,
    ROWS,
    assert_same_weights,
    bag_collection,
    converted_copy,
    dlrm,
    inputs,
    jagged,
    optimizers_for,
    rows_of,
    sequence_collection,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@st.composite
def batches(draw, weighted=None):
    keys = draw(st.permutations([*KEYS, *draw(st.sets(st.sampled_from(["x", "y"])))]))
    strides = st.lists(st.integers(1, 4), min_size=len(keys), max_size=len(keys))
    return jagged(
        seed=draw(st.integers(0, 999)),
        size=draw(st.integers(1, 5)),
        keys=keys,
        weighted=weighted or draw(st.booleans()),
        dtype=draw(st.sampled_from([torch.int64, torch.int32])),
        strides=draw(st.none() | strides),
    )


@st.composite
def bag_collections(draw):
    is_weighted, configs = draw(st.booleans()), []
    pools = [PoolingType.SUM] + [PoolingType.MEAN] * (not is_weighted)
    for number in range(draw(st.integers(1, 3))):
        features = draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=3))
        settings = {"feature_names": features, "pooling": draw(st.sampled_from(pools))}
        configs.append(EmbeddingBagConfig(ROWS, draw(st.integers(1, 5)), f"t{number}", **settings))
    return EmbeddingBagCollection(configs, is_weighted)


def step_on(model, outputs):
    optimizers = optimizers_for(model, "SGD")
    sum((output * output.detach().cos()).sum() for output in outputs).backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "SGD") for name in MODELS), ("dlrm", "Adagrad")]
)
def test_torchrecs_models_have_the_same_outputs_and_weights_for_ten_steps(name, kind, weighted):
    original = MODELS[name](bag_collection(is_weighted=weighted))
    model, before = converted_copy(original), copy.deepcopy(original.state_dict())
    settings = {"initial_accumulator_value": 0.01} if kind == "Adagrad" else {}
    actual, expected = (
        train(m, optimizers_for(m, kind, **settings), [[n] for n in range(10)], weighted)
        for m in (model, original)
    )
    assert_close(actual, expected)
    assert_same_weights(model, original)
    after = original.state_dict()
    assert not any(torch.allclose(before[k], after[k]) for k in after if "embedding_bags" in k)


@given(bag_collections(), st.data())
def test_any_bag_collection_pools_and_learns_alike(original, data):
    model, batch = converted_copy(original), data.draw(batches(original.is_weighted()))
    actual, expected = model(batch), original(batch)
    assert type(actual) is KeyedTensor
    assert (actual.keys(), actual.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(actual.values(), expected.values())
    step_on(model, [actual.values()])
    step_on(original, [expected.values()])
    assert_same_weights(model, original)


@given(batches(), st.booleans())
def test_a_sequence_collection_gives_and_learns_alike(batch, need_indices):
    original = sequence_collection(need_indices=need_indices)
    model = converted_copy(original)
    actual, expected = model(batch), original(batch)
    assert list(actual) == list(expected) == ["item", "history@goods", "history@long"]
    for part in "values", "lengths", "offsets", "weights_or_none":
        assert_close(*({k: getattr(v, part)() for k, v in o.items()} for o in (actual, expected)))
    step_on(model, [rows.values() for rows in actual.values()])
    step_on(original, [rows.values() for rows in expected.values()])
    assert_same_weights(model, original)


def test_the_methods_that_models_call_answer_alike():
    sequences = sequence_collection(need_indices=True, use_gather_select=True)
    for original in bag_collection(is_weighted=True), sequences:
        model = convert(original)
        names = {name for name in vars(type(original)) if not name.startswith("_")}
        for name in names - {"forward", "reset_parameters", "device"}:
            assert getattr(model, name)() == getattr(original, name)()
        assert model.device == original.device


@pytest.mark.parametrize("strides", [None, [2, 3, 1, 4]])
def test_a_batchs_weights_get_their_gradients(strides):
    original, batch = bag_collection(is_weighted=True), jagged(weighted=True, strides=strides)
    weights = batch.weights().requires_grad_()
    models = converted_copy(original).requires_grad_(False), original
    assert_close(*(torch.autograd.grad(m(batch).values().square().sum(), weights) for m in models))


def test_batches_by_offsets_without_ids_and_in_a_tensordict():
    original, batch = bag_collection(), jagged()
    model = converted_copy(original)
    nested = {
        key: torch.nested.nested_tensor_from_jagged(bags.values(), bags.offsets())
        for key, bags in batch.to_dict().items()
    }
    for other in (
        KeyedJaggedTensor(KEYS, batch.values(), offsets=batch.offsets()),
        KeyedJaggedTensor(KEYS, batch.values()[:0], lengths=batch.lengths() * 0),
        TensorDict(nested),
    ):
        assert_close(model(other).values(), original(other).values())


def test_all_features_take_one_lookup_and_tables_go_by_their_configs_names():
    model, calls = convert(dlrm()), []
    [lookup] = [part for part in model.modules() if isinstance(part, kr.Embeddings)]
    lookup.register_forward_hook(lambda *_: calls.append(1))
    model(*inputs())
    assert calls == [1]
    assert [name for name, part in model.named_modules() if isinstance(part, kr.Table)] == [
        f"sparse_arch.embedding_bag_collection.lookup.source_{name}"
        for name in ("users", "goods", "tags")
    ]


def test_what_was_shared_stays_shared_and_the_old_weights_are_let_go():
    bags, sequences = bag_collection(), sequence_collection()
    sequences.embeddings["goods"].weight = bags.embedding_bags["goods"].weight
    bags.embedding_bags["tags"].weight = bags.embedding_bags["users"].weight
    model = nn.ModuleDict({"a": bags, "b": nn.Sequential(bags), "c": sequences})
    state, old = copy.deepcopy(model.state_dict()), weakref.ref(bags.embedding_bags["goods"].weight)
    del bags, sequences
    assert convert(model) is model
    assert model.a is model.b[0]
    assert model.a.embedding_bags["goods"] is model.c.embeddings["goods"]
    assert model.a.embedding_bags["tags"] is model.a.embedding_bags["users"]
    model.load_state_dict({key: value + 1 for key, value in state.items()})
    assert_close(rows_of(model.a.embedding_bags["tags"]), state["a.embedding_bags.tags.weight"] + 1)
    gc.collect()
    assert old() is None


def test_frozen_tables_and_eval_mode_carry_over():
    original = dlrm()
    original.sparse_arch.embedding_bag_collection.embedding_bags["goods"].requires_grad_(False)
    model = converted_copy(original.eval())
    assert not any(part.training for part in model.modules())
    assert_close(model(*inputs()), original(*inputs()))
    for each in model, original:
        train(each.train(), optimizers_for(each, "SGD"), [[0], [1]])
    assert_same_weights(model, original)


def test_half_weights_become_float32_rows():
    original = bag_collection(data_type=DataType.FP16)
    model = converted_copy(original)
    assert_close(model(jagged()).values(), original(jagged()).values(), atol=1e-3, rtol=0)
    assert_same_weights(model, original.float(), atol=0, rtol=0)


def test_a_weighted_mean_divides_by_the_count():
    config = EmbeddingBagConfig(2, 1, "a", pooling=PoolingType.MEAN, init_fn=nn.init.ones_)
    model = convert(EmbeddingBagCollection([config], is_weighted=True))
    batch = KeyedJaggedTensor(["a"], torch.arange(2), torch.tensor([1.0, 5.0]), torch.tensor([2]))
    assert model(batch).values().tolist() == [[3.0]]


def test_an_id_past_num_embeddings_gets_a_row_of_its_own():
    model = convert(bag_collection(weight_init_min=-3, weight_init_max=3))
    model(KeyedJaggedTensor(KEYS, torch.full((4,), 10**15), lengths=torch.ones(4, dtype=int)))
    rows, found = model.embedding_bags["users"].read(torch.tensor([10**15]))
    assert found.all()
    assert 0.3 < rows.abs().max() <= 3


def test_towers_and_subclasses_that_only_set_values_convert():
    class Named(EmbeddingBagCollection):
        def __init__(self):
            super().__init__([EmbeddingBagConfig(ROWS, 2, "user")], is_weighted=True)
            self.label, self._note = "mine", "private"

    class Values(nn.Module):
        def forward(self, pooled):
            return pooled.values()

    towers = [EmbeddingTower(bags, Values()) for bags in (bag_collection(), Named())]
    original = EmbeddingTowerCollection(towers)
    model, batch = converted_copy(original), (jagged(), jagged(1, weighted=True))
    assert_close(model(*batch), original(*batch))
    named = model.towers[1].embedding
    assert (named.label, named._note, named._embedding_names) == ("mine", "private", ["user"])
    assert len(named.embedding_bags["user"]) == ROWS


def test_converting_again_changes_nothing_and_converting_nothing_warns():
    parts = list((model := convert(dlrm())).modules())
    assert list(convert(model).modules()) == parts
    with pytest.warns(UserWarning, match="nothing to convert"):
        convert(nn.Sequential(nn.Linear(1, 1), EmbeddingBagCollection([])))


def test_a_converted_model_compiles():
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo's own, at any graph break
    original = dlrm()
    model = converted_copy(original)
    compiled = torch.compile(model, backend="eager")
    actual = train(compiled, optimizers_for(model, "SGD"), [[0], [1]])
    assert_close(actual, train(original, optimizers_for(original, "SGD"), [[0], [1]]))
    assert_same_weights(model, original)


def test_tables_stay_on_their_device(device):
    original = bag_collection(device, is_weighted=True)
    model, batch = converted_copy(original), jagged(weighted=True).to(device)
    assert model.device == device
    assert_close(model(batch).values(), original(batch).values())


def test_bad_batches_are_named():
    model = convert(bag_collection(is_weighted=True))
    with pytest.raises(errors.InvalidValueError, match=r"is_weighted=True, but .* no weights"):
        model(jagged())
    with pytest.raises(errors.MissingKeyError, match=r"lacks \['tags'\]"):
        model(jagged(keys=KEYS[:3], weighted=True))
    with pytest.raises(errors.InvalidTypeError, match="takes a KeyedJaggedTensor, not dict"):
        model({})


def test_each_key_gets_its_own_columns_after_tables_of_other_widths_are_put_in():
    model = converted_copy(original := bag_collection())
    model.lookup.source_users, model.lookup.source_tags = kr.Table(2), kr.Table(6)
    pooled = model(jagged())
    assert pooled.length_per_key() == [2, 4, 4, 6]
    assert_close(pooled["item"], original(jagged())["item"])


def test_the_signature_is_the_released_one():
    assert list(inspect.signature(convert).parameters) == ["model"]
