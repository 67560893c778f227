"""`load` and `warm_start` find what is shared by any of its names."""

import ast
import itertools
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import keyrow as kr
from tests.checkpoint.changing import FIXTURE_FEATURES, Model, optimizers_of, saved, train, wrapped
from tests.reference import assert_near, contents, table_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
# What the model that made them gave, three steps after it was saved.
AFTER_SIX_STEPS = [1.4734886, 1.4890822, 1.5435845, 1.5935692]
both = pytest.mark.parametrize("start", [kr.load, kr.warm_start])
ignore_order = pytest.mark.filterwarnings("ignore:the pooled features")


def assert_same_features(model, expected):
    """Another order of the features may change the order of a sum."""
    for name, feature in model.emb.features.items():
        other = expected.emb.features[name]
        assert contents(feature.source).keys() == contents(other.source).keys()
        assert_near(*(f.source.read(other.source.ids())[0] for f in (feature, other)), 1e-5)
        assert_near(feature.transform.weight, other.transform.weight, 1e-5)


@both
@ignore_order
def test_every_order_of_the_features_trains_on_like_the_saved_one(tmp_path, start):
    features = {"a.1%": "shared", "b": "shared", "c": "own"}
    expected = train(*saved(tmp_path, features), range(3, 6))
    for order in itertools.permutations(features.items()):
        optimizers = optimizers_of(model := Model(dict(order)))
        start(tmp_path, model, optimizers=optimizers)
        assert_same_features(train(model, optimizers, range(3, 6)), expected)


@ignore_order
def test_load_finds_groups_that_were_reordered_with_the_features(tmp_path):
    def job(features, rates):
        model = Model(features)
        sparse = [{"params": t, "lr": rates[k]} for k, t in model.tables.items()]
        dense = [
            {"params": t.named_parameters(k), "lr": rates[k]} for k, t in model.transforms.items()
        ]
        return model, [kr.optim.Adagrad(sparse), torch.optim.Adam(dense)]

    expected, optimizers = job({"a": "x", "b": "y"}, {"x": 0.1, "y": 0.3})
    kr.save(tmp_path, train(expected, optimizers), optimizers=optimizers)
    model, others = job({"b": "y", "a": "x"}, {"x": 9, "y": 9})
    kr.load(tmp_path, nn.ModuleDict({"emb": model.emb, "head": model.head}), optimizers=others)
    assert [group["param_names"] for group in others[1].param_groups] == [
        ["y.weight"],
        ["x.weight"],
    ]
    assert_same_features(train(model, others), train(expected, optimizers))


def test_load_refuses_to_reorder_the_flat_state_of_lbfgs(tmp_path):
    model = nn.Linear(1, 1)
    kr.save(tmp_path, model, optimizers=[torch.optim.LBFGS([model.weight, model.bias])])
    with pytest.raises(ValueError, match="no optimizer like LBFGS"):
        kr.load(tmp_path, model, optimizers=[torch.optim.LBFGS([model.bias, model.weight])])


@both
def test_modules_at_several_paths_and_tied_weights_may_swap_places(tmp_path, start):
    def job(names):
        table, layers = kr.Table(1), [nn.Linear(1, 1, bias=False) for _ in names]
        layers[1].weight = layers[0].weight
        pairs = zip(names, layers, strict=True)
        model = nn.ModuleDict({name: nn.Sequential(table, layer) for name, layer in pairs})
        return model, optimizers_of(model)

    def step(model, optimizers):
        model["x"](torch.tensor([7])).exp().sum().backward()
        kr.optim.Combined(*optimizers).step()
        model.zero_grad()
        return contents(model["y"][0]), model["y"][1].weight.item()

    step(*(first := job("xy")))
    kr.save(tmp_path, first[0], optimizers=first[1])
    model, optimizers = job("yx")
    start(tmp_path, model, optimizers=optimizers)
    assert step(model, optimizers) == step(*first)


@both
def test_a_table_is_found_after_the_feature_that_named_it_has_gone(tmp_path, start):
    expected, _ = saved(tmp_path, {"a": "x", "b": "x"})
    start(tmp_path, model := Model({"b": "x"}), optimizers=optimizers_of(model))
    assert model.by_feature()["b"] == expected.by_feature()["b"]


@both
def test_two_saved_tables_cannot_become_one(tmp_path, start):
    saved(tmp_path, {"a": "x", "b": "y"})
    with pytest.raises(ValueError, match=r"match one table.*rename=\{'emb.source_b': None\}"):
        start(tmp_path, Model({"a": "x", "b": "x"}))


@pytest.mark.parametrize(
    ("features", "rename", "kept"),
    [("abc", {}, "a"), ("a", {"emb.source_b": "emb.source_a"}, "b")],
    ids=["three", "renamed"],
)
def test_the_way_out_of_a_clash_works(tmp_path, features, rename, kept):
    def model(tables):
        emb = kr.Embeddings({name: kr.Feature(table) for name, table in tables.items()})
        return nn.ModuleDict({"emb": emb})

    kr.save(tmp_path, model({name: table_of({ord(name): 1}) for name in "abc"}))
    merged = model(dict.fromkeys(features, table := kr.Table(1)))
    with pytest.raises(ValueError, match="match one table") as caught:
        kr.warm_start(tmp_path, merged, rename=rename)
    advice = ast.literal_eval(str(caught.value).partition("rename=")[2].rstrip(")."))
    kr.warm_start(tmp_path, merged, rename=rename | advice)
    assert table.ids().tolist() == [ord(kept)]


def test_only_warm_start_splits_a_shared_table(tmp_path):
    expected, _ = saved(tmp_path, {"a": "x", "b": "x"})
    optimizers = optimizers_of(model := Model({"a": "x", "b": "y"}))
    with pytest.raises(ValueError, match=r"were saved as one.*warm_start"):
        kr.load(tmp_path, model)
    kr.warm_start(tmp_path, model, optimizers=optimizers)
    assert model.by_feature() == expected.by_feature()
    first, second = (optimizers[1].state[t.weight]["exp_avg"] for t in model.transforms.values())
    assert first.equal(second)
    assert first.data_ptr() != second.data_ptr()


@ignore_order
def test_a_server_may_reorder_the_features_that_share_a_mapped_table(tmp_path):
    def model(source, names):
        emb = kr.Embeddings({name: kr.Feature(source) for name in names})
        return nn.Sequential(emb, nn.Linear(2, 1))

    kr.save(tmp_path / "saved", trained := model(table := table_of({1: 1}), "ab"))
    kr.load(tmp_path / "saved", server := model(table.export(tmp_path / "rows"), "ba"))
    assert server[1].weight.equal(trained[1].weight)


@pytest.mark.parametrize(
    ("names", "rename", "warns"),
    [
        ("abc", {}, False),
        ("bac", {}, True),
        ("xabyc", {}, False),
        ("ac", {}, False),
        ("ca", {}, True),
        ("axc", {}, False),
        ("acx", {}, True),
        ("Tabc", {}, False),
        ("xbc", {"source_a": "source_x"}, False),
        ("bx", {"source_a": "source_x"}, True),
    ],
)
def test_a_warning_tells_of_pooled_features_that_changed_places(tmp_path, names, rename, warns):
    def model(names):
        pools = {name: None if name == "T" else "sum" for name in names}
        return kr.Embeddings({n: kr.Feature(kr.Table(1), pool=pool) for n, pool in pools.items()})

    kr.save(tmp_path, model("abcT"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kr.warm_start(tmp_path, model(names), rename=rename)
    assert [warning.filename for warning in caught] == [__file__] * warns


@both
def test_the_warning_comes_before_any_change(tmp_path, start):
    saved(tmp_path, {"a": "x", "b": "y"})
    before = (model := Model({"b": "y", "a": "x"})).by_feature()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="order 'a', 'b', and now are 'b', 'a'"):
            start(tmp_path, model)
    assert model.by_feature() == before


@both
@ignore_order
@pytest.mark.parametrize("fixture", ["checkpoint-v1-aliases", "checkpoint-v1-wrappers"])
def test_the_fixtures_train_on_in_another_order(start, fixture):
    """The second is of 0.1, which noted no aliases, and the classes of the optimizers' wrappers."""
    optimizers = optimizers_of(model := Model(dict(reversed(FIXTURE_FEATURES.items()))))
    start(FIXTURES / fixture, model, optimizers=optimizers)
    assert_near(train(model, optimizers, range(3, 6)).eval()(3).view(-1), AFTER_SIX_STEPS, 1e-5)


def test_the_fixture_holds_the_aliases_and_the_order():
    with pytest.warns(UserWarning, match="saved in the order 'a', 'b', 'c'"):
        kr.load(FIXTURES / "checkpoint-v1-aliases", Model({"c": "own", "b": "shared"}))


def test_another_class_is_not_taken_for_the_one_that_accelerate_wrapped():
    model = Model(FIXTURE_FEATURES)
    other = torch.optim.RMSprop(model.parameters())
    with pytest.raises(ValueError, match="no optimizer like RMSprop"):
        kr.load(FIXTURES / "checkpoint-v1-wrappers", model, optimizers=[other])


@both
@pytest.mark.parametrize("kinds", [("lightning", "accelerate"), ("accelerate", "lightning")])
def test_the_wrappers_of_trainers_leave_no_trace(tmp_path, start, kinds):
    pytest.importorskip("lightning")
    state = pytest.importorskip("accelerate.state")
    try:
        optimizers = optimizers_of(model := Model(FIXTURE_FEATURES))
        start(FIXTURES / "checkpoint-v1-wrappers", model, optimizers=wrapped(optimizers, kinds))
        kr.save(tmp_path, train(model, optimizers, [3]), optimizers=wrapped(optimizers, kinds))
        optimizers = optimizers_of(model := Model(FIXTURE_FEATURES))
        start(tmp_path, model, optimizers=wrapped([kr.optim.Combined(*optimizers)], kinds[:1]))
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_near(train(model, optimizers, [4, 5]).eval()(3).view(-1), AFTER_SIX_STEPS, 1e-5)


@both
def test_a_layer_may_list_its_parameters_and_buffers_its_own_way(tmp_path, start):
    class Layer(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            return super().named_parameters(prefix, recurse)

        def named_buffers(self):
            return iter(())

    kr.save(tmp_path, source := nn.Sequential(Layer(1, 1)))
    start(tmp_path, model := nn.Sequential(Layer(1, 1)))
    assert model[0].weight.equal(source[0].weight)
