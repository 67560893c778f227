"""The alignment that a launch assumes is true, and is the best that is true.

A GPU faults on a false hint. The interpreter ignores hints, so here each is held against its value.
"""

from collections import defaultdict

import numpy as np
import pytest
import torch

import keyrow as kr
from keyrow.buffers import address_of
from keyrow.kernels.cpu.records import SETTINGS, STORED_AS, UPDATE
from keyrow.pooling import engine_named, matrices
from keyrow.pooling.bags import MODES, Bags
from keyrow.pooling.engine import NewRows
from tests.reference import assert_near

triton = pytest.importorskip("triton", "3.4")
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SLOTS = np.array([2, 0, 1, 2], np.int32)


@pytest.fixture
def vectors(monkeypatch):
    """The vectors of the launches, by their name. A false hint fails the launch."""
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    seen = defaultdict(set)
    subscripts = {kind: kind.__getitem__ for kind in (JITFunction, InterpretedFunction)}

    def check(handle, name, values):
        if name == "tt.divisibility":
            assert not (handle.data % values[0]).any(), f"{handle.data} % {values}"

    def record(kernel, grid):
        def launch(*arguments, **constants):
            for name in constants.keys() & {"ROW_VECTOR", "MATRIX_VECTOR", "VECTOR"}:
                seen[name].add(constants[name])
            return subscripts[type(kernel)](kernel, grid)(*arguments, **constants)

        return launch

    monkeypatch.setattr(TensorHandle, "set_attr", check)
    for kind in subscripts:
        monkeypatch.setattr(kind, "__getitem__", record)
    return seen


def shifted(values, by):
    """A copy that starts so many numbers after an aligned address."""
    memory = torch.empty(values.numel() + by, dtype=values.dtype, device=DEVICE)
    return memory[by:].view(values.shape).copy_(values)


def records_for(rows, matrix, column=0, mode="sum"):
    pooling = matrices.Pooling(rows, SLOTS, Bags(2, 2), MODES[mode])
    records = matrices.records_of([pooling])
    records["column"], records["stored"] = column, STORED_AS.get(rows.dtype, 0)
    matrices.point_at(records, [matrix])
    return records


@pytest.mark.parametrize(
    ("dtype", "width", "shift", "column", "stride", "expected"),
    [
        (torch.float32, 8, 0, 4, 12, (4, 4)),
        (torch.float32, 7, 0, 0, 8, (1, 1)),
        (torch.float32, 6, 0, 0, 8, (2, 2)),
        (torch.float32, 8, 1, 0, 8, (1, 4)),
        (torch.float32, 8, 2, 0, 8, (2, 4)),
        (torch.float32, 8, 0, 3, 12, (4, 1)),
        (torch.float32, 8, 0, 0, 9, (4, 1)),
        (torch.float64, 8, 0, 2, 10, (2, 2)),
        (torch.float64, 8, 1, 0, 9, (1, 1)),
        (torch.float16, 8, 0, 0, 8, (8, 4)),
        (torch.float16, 12, 0, 0, 12, (4, 4)),
        (torch.bfloat16, 8, 4, 0, 8, (4, 4)),
        (torch.bfloat16, 8, 1, 2, 12, (1, 2)),
    ],
    ids=str,
)
def test_pooling_and_its_gradients(vectors, dtype, width, shift, column, stride, expected):
    engine, values = engine_named("gpu"), torch.randn(3, width).to(dtype)
    rows, output = shifted(values, shift), torch.promote_types(dtype, torch.float32)
    matrix = torch.zeros(2, stride, dtype=output, device=DEVICE)
    records, entries = records_for(rows, matrix, column), values[SLOTS].to(output).view(2, 2, -1)
    engine.pool(records, matrix)
    own = matrix[:, column : column + width].cpu()
    assert_near(own, entries.sum(1))
    [of_weights] = matrices.weight_gradients(engine, records, matrix)
    assert_near(of_weights, (entries * own[:, None]).sum(2).flatten())
    routed = matrices.unpool_maxima(engine, records, [0], matrix)
    assert_near(routed.view(2, 2, -1), (entries == entries.amax(1, True)) * own[:, None])
    assert vectors == {"ROW_VECTOR": {expected[0]}, "MATRIX_VECTOR": {expected[1]}}


@pytest.mark.parametrize(
    ("shifts", "stride", "expected"),
    [
        ((0, 0, 0, 0, 0), 8, (4, 4)),
        ((0, 0, 0, 0, 0), 0, (4, 4)),
        ((0, 0, 0, 0, 0), 11, (4, 1)),
        ((1, 0, 0, 0, 0), 8, (4, 1)),
        ((0, 1, 0, 0, 0), 8, (1, 4)),
        ((0, 0, 2, 0, 0), 8, (2, 4)),
        ((0, 0, 0, 1, 0), 8, (1, 4)),
        ((0, 0, 0, 0, 3), 8, (1, 4)),
    ],
    ids=str,
)
def test_an_update_heeds_its_gradient_its_rows_and_each_state(vectors, shifts, stride, expected):
    starts = [torch.randn(24), torch.randn(3, 8), *torch.zeros(3, 3, 8)]
    memory, rows, *states = (shifted(*pair) for pair in zip(starts, shifts, strict=True))
    gradient, steps = memory.as_strided((2, 8), (stride, 1)), torch.zeros(3, device=DEVICE)
    settings, updates = np.zeros(SETTINGS, np.float32), np.zeros(1, UPDATE)
    settings[:] = 0.1, 0, 1e-8, 1, 0.1, 0.001, np.log(0.9), np.log(0.999), 1
    names = "rows", "first_state", "second_state", "third_state", "scalars"
    for name, tensor in zip(names, [rows, *states, steps], strict=True):
        updates[name] = tensor.data_ptr()
    updates["width"], updates["extent"], updates["settings"] = 8, 3, address_of(settings)
    engine_named("gpu").apply("adam", records_for(rows, gradient), updates, gradient)

    reference = starts[1].requires_grad_()
    reference[SLOTS].view(2, 2, 8).sum(1).backward(gradient.cpu())
    torch.optim.Adam([reference], lr=0.1, amsgrad=True).step()
    assert_near(rows, reference.detach())
    assert vectors == {"ROW_VECTOR": {expected[0]}, "MATRIX_VECTOR": {expected[1]}}


@pytest.mark.parametrize(("width", "shift", "expected"), [(8, 0, 4), (8, 1, 1), (6, 0, 2)])
def test_new_rows(vectors, width, shift, expected):
    rows, reference = shifted(torch.zeros(3, width), shift), torch.zeros(3, width)
    for name, matrix in ("gpu", rows), ("cpu", reference):
        new = NewRows(matrix.data_ptr(), width, SLOTS[:3], np.arange(3), 7, 1.0, None)
        engine_named(name).initialise_rows([new], matrix.device)
    assert (rows.cpu().equal(reference), vectors) == (True, {"ROW_VECTOR": {expected}})


@pytest.mark.parametrize("stored_dtype", ["float32", "bfloat16"])
def test_a_shared_launch_assumes_only_what_holds_for_all_its_tables(
    vectors, monkeypatch, stored_dtype
):
    monkeypatch.setitem(kr.pooling.ENGINES, "cpu", "gpu")
    tables = {str(w): kr.Table(w, init=0, device=DEVICE, stored_dtype=stored_dtype) for w in (8, 6)}
    emb = kr.Embeddings({name: kr.Feature(table, column="x") for name, table in tables.items()})
    optimizer, batch = kr.optim.SGD(emb, lr=1, momentum=0.5), {"x": torch.full((64, 1), 5)}
    emb(batch).concat().backward(torch.arange(14.0, device=DEVICE).repeat(64, 1))
    optimizer.step()
    assert emb(batch).concat()[0].tolist() == [-64 * column for column in range(14)]
    assert vectors["MATRIX_VECTOR"] == {2}


@pytest.mark.parametrize(("width", "expected"), [(8, 4), (6, 2), (5, 1)])
def test_a_scatter_splits_its_rows_into_whole_vectors(vectors, width, expected):
    values, index = torch.randn(4, width), torch.tensor([1, 0, 1, 1])
    out = kr.ops.scatter_softmax(shifted(values, 1), index.to(DEVICE), 2, backend="triton")
    assert_near(out[[0, 2, 3]], values[[0, 2, 3]].softmax(0))
    assert vectors == {"VECTOR": {expected}}


def test_a_false_hint_would_be_noticed(vectors, monkeypatch):
    if not triton.knobs.runtime.interpret:
        pytest.skip("it would end the use of the GPU")
    monkeypatch.setattr("keyrow.pooling.gpu_bags.row_vector_of", lambda *_: 4)
    rows, matrix = shifted(torch.zeros(3, 8), 1), torch.zeros(2, 8, device=DEVICE)
    with pytest.raises(triton.TritonError, match=r"% \[16\]"):
        engine_named("gpu").pool(records_for(rows, matrix), matrix)
