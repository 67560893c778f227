"""Frozen models under torch.export, AOTInductor and ONNX Runtime."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import keyrow as kr
from keyrow import ops
from tests.frozen.models import (
    BATCHES,
    EACH_POOL_ONCE,
    KNOWN,
    Calling,
    EveryPool,
    assert_same,
    batch_of,
    exported,
    tensors_of,
    with_raggeds,
)
from tests.reference import table_of
from tests.versions import NEEDS_STRICT_EXPORT, needs

WITHOUT_KEYROW = """
import sys, torch
sys.modules["keyrow"] = sys.modules["numba"] = None
batches = torch.load("batches.pt")
saved = torch.export.load("program.pt2").module()
compiled = torch._inductor.aoti_load_package("compiled.pt2")
torch.save([[run(batch) for batch in batches] for run in (saved, compiled)], "results.pt")
"""


@pytest.fixture(scope="module")
def every_pool():
    torch.manual_seed(0)
    model = EveryPool(EACH_POOL_ONCE)
    return model, exported(kr.freeze(model.module), batch_of(BATCHES[0]))


def namespaces_in(program):
    return {getattr(node.target, "namespace", None) for node in program.graph.nodes}


def in_onnx_runtime(program, folder):
    """A function from a batch to the flat results."""
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(batch):
        inputs = zip(session.get_inputs(), tensors_of(batch), strict=True)
        results = session.run(None, {place.name: tensor.numpy() for place, tensor in inputs})
        return [torch.from_numpy(result) for result in results]

    return run


def test_saved_and_compiled_programs_run_without_keyrow(every_pool, tmp_path):
    (model, program), batches = every_pool, list(map(batch_of, BATCHES))
    torch.export.save(program, tmp_path / "program.pt2")
    quickly = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
    }
    package = str(tmp_path / "compiled.pt2")
    torch._inductor.aoti_compile_and_package(
        program, package_path=package, inductor_configs=quickly
    )
    torch.save(batches, tmp_path / "batches.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_KEYROW], cwd=tmp_path, check=True)
    saved, compiled = torch.load(tmp_path / "results.pt")
    assert list(saved[0]) == list(compiled[0]) == list(model.features)
    for results in saved, compiled:
        assert_same(results, list(map(model.expected, batches)))


def test_onnx_runtime_gives_every_pool(every_pool, tmp_path):
    model, program = every_pool
    run = in_onnx_runtime(program, tmp_path)
    for batch in map(batch_of, BATCHES):
        assert_same(run(batch), model.expected(batch))


def _lookups(model, batch):
    ids, bags = batch["one"], kr.Ragged.from_lengths(*batch["weighted"])
    codes, found = model.codes.read(ids)
    out = model.embeddings({"codes": kr.Ragged.from_codes(codes), "item": ids, "bags": bags})
    return {
        "tables": [table(batch["padded"].int()[:, :, None]) for table in model.tables],
        "bags": model.tables[0](batch["bags"]).to_padded(2, keep="last"),
        "codes": (out["item"], found),
        "scores": model.head(out.concat()) + out["bags"],
    }


def test_stored_types_and_a_models_own_calls_are_exported(tmp_path):
    rows, codes = torch.randn(len(KNOWN), 2), 2**62 + torch.arange(len(KNOWN) * 2).view(-1, 2)
    table = table_of(dict(zip(KNOWN, rows.tolist(), strict=True)))
    codes = kr.MappedTable.create(tmp_path / "codes", KNOWN, codes)
    by_code = table_of({2**62 + n + (n % 2 << 52): [n, 1] for n in range(20)})
    features = {
        "codes": kr.Feature(by_code),
        "item": kr.Feature(codes, pool="tile", length=2),
        "bags": kr.Feature(table, pool="sqrtn"),
    }
    tables = [kr.freeze(table, dtype=dtype) for dtype in ("float16", "bfloat16", "int8")]
    model = Calling(
        _lookups,
        codes=codes,
        embeddings=kr.Embeddings(features),
        tables=nn.ModuleList([table, kr.Table(2), *tables]),
        head=nn.Linear(4, 2),
    ).eval()
    program = exported(kr.freeze(model), batch_of(BATCHES[0]))
    for run in program.module(), in_onnx_runtime(program, tmp_path):
        for batch in map(batch_of, BATCHES):
            assert_same(run(batch), model(batch))


def _ops(model, batch):
    ids, lengths, weights = batch["weighted"]
    rows, offsets = model.table(ids), kr.Ragged.from_lengths(ids, lengths).offsets
    index, count = ops.jagged_segment_ids(lengths, ids.shape[0]), lengths.shape[0]
    picks, tiles = torch.arange(ids.shape[0]), {"bs": [count], "tile_len": [2]}
    return [
        ops.scatter_sum(rows, index, count),
        ops.scatter_mean(rows, index, count),
        ops.scatter_max(rows, index, count),
        ops.scatter_logsumexp(rows, index, count),
        ops.scatter_softmax(weights, index, count),
        ops.ragged_embedding_segment_reduce(rows, weights, picks, offsets, "sqrtn"),
        ops.ragged_embedding_segment_reduce(rows, weights, picks, offsets, "tile", tiles),
        ops.sparse_embedding_segment_reduce(rows, weights, picks, index, count, "max"),
        ops.weight_norm_sparse(rows, weights, index, count),
        ops.merge_offsets([offsets, offsets]),
        ops.ids_encode([index, index], [0, 100]),
    ]


def test_keyrows_ops_become_standard_ones(tmp_path):
    model = Calling(_ops, table=table_of(EveryPool().rows)).eval()
    program = exported(kr.freeze(model), batch_of(BATCHES[0]))
    assert "keyrow" not in namespaces_in(program)
    for run in program.module(), in_onnx_runtime(program, tmp_path):
        for batch in map(batch_of, BATCHES):
            assert_same(run(batch), model(batch))


def _sizes_from_values(model, batch):
    codes, is_even = batch["padded"] % 8, batch["one"] % 2 == 0
    bags = kr.Ragged.from_padded(codes, padding=5), kr.Ragged.from_codes(codes, is_even)
    pooled = [model.embeddings({"ids": each}).concat() for each in bags]
    return *pooled, ops.jagged_segment_ids(batch["bags"][1])


@needs("torch", "2.10", "exporting such sizes")
def test_bags_whose_sizes_depend_on_values_are_exported(tmp_path):
    feature = kr.Feature(table_of(EveryPool().rows), pool="mean")
    model = Calling(_sizes_from_values, embeddings=kr.Embeddings({"ids": feature})).eval()
    program = exported(kr.freeze(model), batch_of(BATCHES[0]))
    for run in program.module(), in_onnx_runtime(program, tmp_path):
        for batch in map(batch_of, BATCHES):
            assert_same(run(batch), model(batch))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids: ops.unique(ids)[0], "'unique' has no such form"),
        (lambda ids: ops.ids_partition(ids, 8, 2)[0], "'partition' has no such form"),
        (lambda ids: torch.ops.keyrow.merge_offsets([ids]), "torch.ops.keyrow.merge_offsets"),
        (lambda ids: kr.Ragged(ids, torch.tensor([0, 3])).to_padded(), "give to_padded a length"),
    ],
)
def test_what_has_no_standard_form_is_refused(function, message):
    model = Calling(lambda model, ids: function(ids), table=kr.Table(1))
    with pytest.raises(kr.errors.UsageError, match=message):
        exported(kr.freeze(model), torch.tensor([0, 2, 2]))
    # A model that is not frozen keeps keyrow's ops, also after such a failure.
    program = exported(Calling(lambda _, ids: ops.unique(ids)[0]), torch.tensor([0, 2]))
    assert program.module()(torch.tensor([4, 4, 1])).tolist() == [4, 1]


@NEEDS_STRICT_EXPORT
@pytest.mark.filterwarnings("error:.*side effects")
def test_strict_export_gives_the_same():
    def forward(model, batch):
        return model.inner(batch), ops.merge_offsets([torch.tensor([0, 2])] * 2)

    inner = EveryPool({"weighted": ["sqrtn", "last"], "projected": ["rows"]})
    frozen = kr.freeze(Calling(forward, inner=inner.module))
    program = exported(frozen, batch_of(BATCHES[0]), strict=True)
    assert "keyrow" not in namespaces_in(program)
    for batch in map(batch_of, BATCHES):
        assert_same(program.module()(batch), [inner.expected(batch), torch.tensor([0, 2, 4])])


@NEEDS_STRICT_EXPORT
def test_a_part_of_a_frozen_model_and_a_module_around_one_are_exported():
    features = {"bags": kr.Feature(table_of(EveryPool().rows))}
    model = Calling(lambda model, batch: model.tower(batch), tower=kr.Embeddings(features)).eval()
    frozen, example, batch = kr.freeze(model), batch_of(BATCHES[0]), batch_of(BATCHES[-1])
    assert_same(exported(frozen.tower, example).module()(batch), dict(model(batch)))
    around = Calling(lambda own, batch: own.inner(with_raggeds(batch)).concat(), inner=frozen)
    assert_same(exported(around, example).module()(batch), model(batch).concat())
    again = kr.freeze(Calling(lambda own, batch: own.inner(batch).concat(), inner=frozen))
    assert_same(exported(again, example, strict=True).module()(batch), model(batch).concat())


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=NEEDS_STRICT_EXPORT)])
def test_a_ragged_input_and_a_model_that_is_not_frozen_are_refused(strict):
    model, batch = EveryPool().module, batch_of(BATCHES[0])
    # The strict tracer wraps what a model raises.
    with pytest.raises(Exception, match=r"no Ragged; pass keyrow\.as_tuples"):
        torch.export.export(kr.freeze(model), (with_raggeds(batch),), strict=strict)
    for module, example in (model, batch), (kr.Table(2), batch["one"]):
        with pytest.raises(Exception, match=r"export keyrow\.freeze\(model\)"):
            exported(module, example, strict=strict)


def test_examples_that_would_give_a_wrong_program_are_refused():
    ids = torch.tensor([1, 2])
    with pytest.raises(kr.KeyrowError, match=r"\['tags'\]\[0\] has length 1"):
        kr.dynamic_shapes({"tags": (ids[:1], ids - 1)})
    with pytest.raises(kr.KeyrowError, match=r"\['b'\] is the same tensor as .*\['a'\]"):
        kr.dynamic_shapes({"a": ids, "b": ids})
    with pytest.raises(kr.KeyrowError, match="as_tuples"):
        kr.dynamic_shapes({"tags": kr.Ragged.from_lists([[1], [2]])})


def test_as_tuples_makes_tensors_contiguous_and_copies_no_others():
    pairs, sparse = torch.tensor([[3, 9], [4, 9]]), torch.eye(2).to_sparse()
    bags = kr.Ragged.from_lengths(pairs[:, 0], [2])
    out = kr.as_tuples({"id": pairs[:, 0], "bags": bags, "pairs": pairs, "sparse": sparse})
    for ids in out["id"], out["bags"][0]:
        assert (ids.stride(), ids.tolist()) == ((1,), [3, 4])
    assert out["pairs"] is pairs
    assert out["sparse"] is sparse
