"""A changed model takes from a checkpoint what still fits."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import keyrow as kr
from keyrow.disk.tensorfile import TensorReader
from tests import ranks
from tests.checkpoint.changing import Model, optimizers_of, saved, train
from tests.reference import contents, table_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the pooled features")
AB = {"a": "x", "b": "y"}
layouts = st.dictionaries(st.sampled_from("abcd"), st.sampled_from("xyz"), min_size=1)


def tables(**rows):
    return nn.ModuleDict({name: table_of({1: value}) for name, value in rows.items()})


def values(model):
    return {name: contents(table)[1][0] for name, table in model.items()}


def step(optimizer, *modules, gradient=1.0):
    for module in modules:
        given = torch.tensor([1]) if isinstance(module, kr.Table) else torch.ones(1)
        (module(given).sum() * gradient).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@settings(max_examples=60)
@given(layouts, layouts, st.sampled_from([None, "x"]), st.booleans())
def test_each_table_gets_the_rows_that_its_features_had(old, new, wider, incremental):
    with tempfile.TemporaryDirectory() as folder:
        source, optimizers = saved(folder, old)
        kr.save(folder, train(source, optimizers, [5]), incremental=incremental)
        model = Model(new, {wider: 3} if wider else None)
        had = {k: {old[n] for n in new if new[n] == k and n in old} for k in new.values()}
        if any(len(labels) > 1 for labels in had.values()):
            with pytest.raises(ValueError, match="match one table"):
                kr.warm_start(folder, model)
            return
        report = kr.warm_start(folder, model, optimizers=optimizers_of(model))
        taken = {k: min(labels) for k, labels in had.items() if labels and k != wider}
        for label in had:
            rows = contents(source.tables[taken[label]]) if label in taken else {}
            assert contents(model.tables[label]) == rows

        def names(layout, labels):
            firsts = [next(name for name in layout if layout[name] == label) for label in labels]
            return [n for f in firsts for n in (f"emb.source_{f}", f"emb.transform_{f}.weight")]

        assert report.loaded == sorted([*names(new, taken), "head.bias", "head.weight"])
        assert report.missing == sorted(names(new, had.keys() - taken.keys()))
        assert report.unused == sorted(names(old, set(old.values()) - set(taken.values())))

        kr.save(folder, train(model, optimizers_of(model), [9]), incremental=True)
        kr.load(folder, twin := Model(new, {wider: 3} if wider else None))
        assert twin.by_feature() == model.by_feature()


def test_the_report_prints_as_a_table(tmp_path):
    old = {"old": kr.Table(1), "gone": kr.Table(1), "wide": kr.Table(1), "head": nn.Linear(1, 1)}
    new = {"new": kr.Table(1), "added": kr.Table(1), "wide": kr.Table(2), "head": nn.Linear(2, 1)}
    kr.save(tmp_path, nn.ModuleDict(old))
    report = kr.warm_start(tmp_path, nn.ModuleDict(new), rename={"old": "new"}, skip=["head.bias"])
    assert str(report).splitlines() == [
        "outcome  name         note",
        "loaded   new          from old",
        "missing  added",
        "missing  head.bias    skipped",
        "missing  head.weight  its shape is (1, 2), and was (1, 1)",
        "missing  wide         its dim is 2, and was 1",
        *(f"unused   {name}" for name in ("gone", "head.bias", "head.weight", "wide")),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip": ["a"]}, [0, 2, 3]),
        ({"skip": "ab"}, [1, 0, 3]),
        ({"rename": {"a": "b", "b": "a"}}, [3, 2, 1]),
        ({"rename": {"a": "b", "b": None}}, [0, 2, 1]),
        ({"rename": {"": None, "ab": "a"}}, [2, 0, 0]),
    ],
)
def test_rename_and_skip_take_whole_names(tmp_path, options, expected):
    kr.save(tmp_path, tables(a=1, ab=2, b=3))
    kr.warm_start(tmp_path, model := tables(a=0, ab=0, b=0), **options)
    assert list(values(model).values()) == expected


def test_an_empty_prefix_moves_a_model_into_another_and_out_again(tmp_path):
    kr.save(tmp_path, table_of({1: 5}))
    outer = nn.ModuleDict({"net": (inner := tables(a=0))})
    kr.warm_start(tmp_path, torch.compile(outer, backend="eager"), rename={"": "net.a"})
    kr.save(tmp_path, outer)
    kr.warm_start(tmp_path, twin := tables(a=0), rename={"net": ""})
    assert values(twin) == values(inner) == {"a": 5}


def test_skip_and_rename_take_any_alias(tmp_path):
    source, _ = saved(tmp_path, {"a": "x", "b": "x"})
    report = kr.warm_start(tmp_path, model := Model({"a": "x", "b": "x"}), skip=["emb.source_b"])
    assert (report.missing, len(model.tables["x"])) == (["emb.source_a"], 0)
    model = Model({"c": "x", "d": "x"})
    kr.warm_start(tmp_path, model, rename={"emb.source_b": "emb.source_d"})
    assert contents(model.tables["x"]) == contents(source.tables["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["hea"]}, "'hea' in skip matches no .* of the model.*names are 'head'"),
        ({"rename": {"emb.source": "head"}}, "'emb.source' in rename .* of the checkpoint"),
        ({"rename": {"head": "tail"}}, "'tail' in rename .* of the model"),
        ({"rename": {"emb.transform_a": "emb.transform_b"}}, "match one weight"),
        ({"skip": ["emb", "head"]}, "nothing in .* fits"),
        ({"skip": [1]}, "each name in skip must be a string"),
        ({"skip": None}, "skip must be a list"),
        ({"rename": ["head"]}, "rename must map"),
        ({"rename": {"head": 1}}, "each value of rename"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, options, message):
    saved(tmp_path, AB)
    before = (model := Model(AB)).by_feature()
    with pytest.raises(kr.KeyrowError, match=message):
        kr.warm_start(tmp_path, model, **options)
    assert model.by_feature() == before


def test_a_hook_that_raises_leaves_everything_as_it_was(tmp_path):
    def job():
        torch.manual_seed(1)
        optimizers = optimizers_of(model := Model(AB | {"c": "z"}))
        return train(model, optimizers, [8]), optimizers

    saved(tmp_path, AB)
    model, optimizers = job()
    optimizers[1].register_load_state_dict_post_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kr.warm_start(tmp_path, model, optimizers=optimizers)
    assert train(model, optimizers).by_feature() == train(*job()).by_feature()


def test_the_models_own_limits_apply_and_the_rows_must_fit(tmp_path):
    kr.save(tmp_path, table_of({1: 1, 2: 2, 3: 3}))
    with pytest.raises(ValueError, match=r"raise capacity, or pass skip=\[''\]"):
        kr.warm_start(tmp_path, kr.Table(1, capacity=2))
    kr.warm_start(tmp_path, table := kr.Table(1, capacity=3, ttl_steps=2))
    optimizer = step(kr.optim.SGD(table, lr=1), table)
    assert contents(table) == {1: [0], 2: [2], 3: [3]}
    step(step(optimizer, table), table)
    assert contents(table) == {1: [-2]}


def test_resized_norms_lazy_layers_and_extra_state(tmp_path):
    class Noted(nn.Module):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    source = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1), Noted())
    source[2].note = {"seen": (torch.ones(3), torch.eye(2).to_sparse())}
    kr.save(tmp_path, source)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.LazyLinear(1), Noted())
    report = kr.warm_start(tmp_path, model)
    assert report.missing == ["0.bias", "0.running_mean", "0.running_var", "0.weight"]
    assert model[1].weight.equal(source[1].weight)
    torch.testing.assert_close(model[2].note, source[2].note)


def test_weights_on_meta_are_refused(tmp_path):
    kr.save(tmp_path, nn.Linear(1, 1))
    with pytest.raises(kr.KeyrowError, match="weight is on the meta device"):
        kr.warm_start(tmp_path, nn.Linear(1, 1, device="meta"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_has_the_names_of_a_plain_one(tmp_path):
    kr.save(tmp_path, torch.jit.script(source := nn.Sequential(nn.Linear(1, 1))))
    kr.warm_start(tmp_path, model := nn.Sequential(nn.Linear(1, 1)))
    assert model[0].weight.equal(source[0].weight)


def test_weights_that_were_equal_may_become_tied(tmp_path):
    source = nn.Sequential(layer := nn.Linear(1, 1), copy.deepcopy(layer))
    kr.save(tmp_path, source)
    report = kr.warm_start(tmp_path, model := nn.Sequential(*[nn.Linear(1, 1)] * 2))
    assert (report.unused, model[1].weight.item()) == ([], layer.weight.item())


def test_what_is_not_taken_is_not_read_and_the_random_state_stays(tmp_path, monkeypatch):
    saved(tmp_path, AB, dims={"y": 50_000})
    model, counts, fill = Model({"a": "x"}), [], TensorReader._fill
    monkeypatch.setattr(TensorReader, "_fill", lambda *a: (counts.append(len(a[1])), fill(*a)))
    before = torch.get_rng_state()
    kr.warm_start(tmp_path, model, optimizers=optimizers_of(model))
    assert 0 < sum(counts) < 4 * 50_000
    assert torch.get_rng_state().equal(before)


def test_damage_in_what_is_taken_is_refused(tmp_path):
    kr.save(tmp_path, tables(a=1234.5))
    file, row = next(tmp_path.glob("*/rank-*")), torch.tensor(1234.5).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes(4)))
    with pytest.raises(kr.errors.FormatError, match="damaged"):
        kr.warm_start(tmp_path, tables(a=0))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "Adafactor"])
def test_a_parameter_keeps_its_state_in_other_groups_at_the_new_rate(tmp_path, name):
    kind = getattr(torch.optim, name)
    source = nn.ModuleDict({"gone": nn.Linear(1, 2), "old": checkpoint_wrapper(nn.Linear(1, 2))})
    reference = step(kind(source.parameters(), lr=0.5), *source.values(), gradient=3)
    kr.save(tmp_path, source, optimizers=[reference])
    model = nn.ModuleDict({"added": nn.Linear(1, 2), "new": nn.Linear(1, 2)})
    added = copy.deepcopy(model.added)
    groups = [[model.new.bias], [*model.added.parameters(), model.new.weight]]
    optimizer = step(kind([{"params": group} for group in groups], lr=0.1), model.added)
    kr.warm_start(tmp_path, model, optimizers=optimizer, rename={"old": "new"})
    step(optimizer, *model.values())
    reference.param_groups[0]["lr"] = 0.1
    step(reference, source.old)
    step(step(kind(added.parameters(), lr=0.1), added), added)
    for now, expected in (model.new, source.old), (model.added, added):
        torch.testing.assert_close(now.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_of_two_optimizers_of_one_parameter_each_gets_its_own_state(tmp_path):
    def job():
        model = nn.Linear(1, 1)
        return model, [torch.optim.Adam(model.parameters()), torch.optim.Adam([model.bias])]

    source, (first, second) = job()
    kr.save(tmp_path, source, optimizers=[step(first, source), step(step(second, source), source)])
    model, optimizers = job()
    kr.warm_start(tmp_path, model, optimizers=optimizers[::-1])
    assert [int(each.state[model.bias]["step"]) for each in optimizers] == [1, 2]


@pytest.mark.parametrize(
    ("old", "new", "options", "is_carried"),
    [
        ("Adam", "AdamW", {}, True),
        ("Adam", "Adagrad", {}, False),
        ("Adam", "Adam", {"amsgrad": True}, False),
        ("RMSprop", "RMSprop", {"centered": True}, False),
        ("LBFGS", "LBFGS", {}, False),
    ],
)
def test_dense_state_that_cannot_be_used_is_left_aloud(tmp_path, old, new, options, is_carried):
    source, model = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer = getattr(torch.optim, old)(source.parameters())
    optimizer.step(lambda: source(torch.ones(1)).backward() or 0.0)
    kr.save(tmp_path, source, optimizers=[optimizer])
    optimizer = getattr(torch.optim, new)([model.bias, model.weight], **options)
    if is_carried:
        kr.warm_start(tmp_path, model, optimizers=[optimizer])
    else:
        with pytest.warns(UserWarning, match=f"{new} starts afresh for .*'weight'"):
            kr.warm_start(tmp_path, model, optimizers=[optimizer])
    assert ("exp_avg" in optimizer.state[model.weight]) == is_carried


def test_a_table_keeps_its_state_only_for_an_optimizer_that_is_passed_and_uses_it(tmp_path):
    source = tables(a=1, b=1, c=1)
    step(kr.optim.Adagrad(source, lr=1), *source.values())
    kr.save(tmp_path, source)
    model = tables(a=9, b=9, c=9)
    passed = kr.optim.Combined(kr.optim.Adagrad(model.a, lr=2), kr.optim.SGD(model.b, momentum=0.5))
    with pytest.warns(UserWarning, match="SGD starts afresh for 'b',"):
        kr.warm_start(tmp_path, model, optimizers=[passed])
    step(kr.optim.Adagrad(model, lr=2), *model.values())
    assert values(model) == pytest.approx({"a": -(2**0.5), "b": -2, "c": -2})
    assert passed.param_groups[0]["lr"] == 2


@pytest.mark.parametrize(
    ("rename", "saves"), [({"b": None}, 2), ({"a": None, "b": "a"}, 1)], ids=["dropped", "renamed"]
)
def test_an_increment_follows_only_under_the_saved_names(tmp_path, rename, saves):
    kr.save(tmp_path, tables(a=1, b=2))
    kr.warm_start(tmp_path, model := tables(a=0), rename=rename)
    model.a.write([2], [[7.0]])
    kr.save(tmp_path, model, incremental=True)
    kr.load(tmp_path, twin := tables(a=0))
    assert (contents(twin.a), len(list(tmp_path.glob("save-*")))) == (contents(model.a), saves)


def test_a_chain_of_release_0_1_starts_a_changed_model():
    """Adagrad gave id -1 one gradient of 1, at a rate of 1."""
    model = nn.ModuleDict({"new": kr.Table(2), "head": nn.Linear(4, 1)})
    optimizer, fixture = kr.optim.Adagrad(model, lr=2), "fixtures/checkpoint-v1"
    path = Path(__file__).parents[1] / fixture
    report = kr.warm_start(path, model, optimizers=[optimizer], rename={"t": "new"})
    assert (report.loaded, report.missing) == (["head.bias", "new"], ["head.weight"])
    model.new(torch.tensor([-1])).sum().backward()
    optimizer.step()
    assert contents(model.new) == {-1: pytest.approx([-(2**0.5), 1 - 2**0.5]), 2**63 - 1: [5, 6]}


def change_and_step(folder, names):
    """The tables `a` and `b` are one. All ranks bring the same batch."""
    shared = kr.Table(2, seed=1)
    sources = {name: shared if name in "ab" else kr.Table(2, seed=2) for name in names}
    model = kr.shard(kr.Embeddings({name: kr.Feature(s) for name, s in sources.items()}))
    optimizer = kr.optim.Adagrad(model, lr=0.1)
    if Path(folder).exists():
        kr.warm_start(folder, model, optimizers=[optimizer])
    model(dict.fromkeys(names, torch.arange(20))).concat().exp().sum().backward()
    optimizer.step()
    kr.save(folder, model, optimizers=[optimizer], incremental=True)
    return {name: contents(source) for name, source in sources.items()}


def test_the_model_and_the_number_of_ranks_may_change_together(tmp_path):
    for size, names in (2, "abc"), (2, "ab"), (2, "dba"), (1, "dbe"), (2, "ead"):
        expected = change_and_step(tmp_path / "alone", names)
        arguments = change_and_step, tmp_path / "ranks", names
        shards = ranks.run(size, *arguments)
        for name, rows in expected.items():
            found = sorted(item for shard in shards for item in shard[name].items())
            assert found == [(id_, pytest.approx(rows[id_], abs=1e-6)) for id_ in sorted(rows)]


def start_with_zero(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    kr.save(folder, model := nn.Linear(1, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    with pytest.raises(TypeError, match="ZeroRedundancyOptimizer has no state_dict in"):
        kr.warm_start(folder, model, optimizers=[optimizer])


def test_an_optimizer_that_is_spread_over_the_ranks_is_refused(tmp_path):
    ranks.run(2, start_with_zero, tmp_path)


def start_with_skips(folder, skips):
    model = kr.shard(nn.ModuleDict({"a": kr.Table(1), "b": kr.Table(1)}))
    with pytest.raises(kr.KeyrowError) as caught:
        kr.warm_start(folder, model, skip=skips[dist.get_rank()])
    return str(caught.value), len(model.a) + len(model.b)


@pytest.mark.parametrize(("skip", "message"), [("c", "'c' in skip"), ("b", "different parts")])
def test_a_mistake_on_one_rank_raises_on_all(tmp_path, skip, message):
    kr.save(tmp_path, tables(a=1, b=2))
    for text, rows in ranks.run(2, start_with_skips, tmp_path, [[], [skip]]):
        assert message in text
        assert rows == 0


class Keyed(torch.optim.Adam):
    """Like TorchRec's, whose groups are left out or list names, sorted."""

    has_groups = False

    def state_dict(self):
        state = {"state": {"weight": super().state_dict()["state"].get(0, {})}}
        return state | (
            {"param_groups": [{"params": ["bias", "weight"]}]} if self.has_groups else {}
        )


@pytest.mark.parametrize("has_groups", [False, True])
def test_optimizer_state_in_a_form_of_its_own_is_never_taken_apart(tmp_path, has_groups):
    def keyed(*parameters):
        optimizer = Keyed(parameters)
        optimizer.has_groups = has_groups
        return optimizer

    model = nn.Linear(1, 1)
    kr.save(tmp_path, model, optimizers=[step(keyed(model.weight, model.bias), model)])
    with pytest.warns(UserWarning, match="Adam starts afresh for 'bias', 'weight'"):
        kr.warm_start(tmp_path, model, optimizers=[torch.optim.Adam(model.parameters())])
    with pytest.raises(TypeError, match="Keyed has no state_dict in torch's form"):
        kr.warm_start(tmp_path, model, optimizers=[keyed(model.weight, model.bias)])
    with pytest.raises(ValueError, match="no optimizer like Keyed"):
        kr.load(tmp_path, model, optimizers=[keyed(model.bias, model.weight)])
