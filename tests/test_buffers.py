import inspect
import runpy
import sys

import numpy as np
import pytest
import torch

from keyrow.buffers import Buffers, address_of


def test_address_of_agrees_with_numpy():
    array = np.arange(12).reshape(3, 4)
    for view in array, array[1:, 2:], array[::-1], array[:0], np.frombuffer(b"read only", np.uint8):
        assert address_of(view) == view.ctypes.data


@pytest.mark.parametrize(
    "part_of",
    [
        lambda t: t,
        lambda t: t[3, 1:2].detach(),
        lambda t: t.numpy()[5].T,
        torch.Tensor.untyped_storage,
    ],
)
def test_a_block_is_reused_only_when_nothing_refers_to_it(part_of):
    def take():
        return buffers.tensor((512, 512), torch.float32)

    buffers = Buffers()
    address, part = (tensor := take()).data_ptr(), part_of(tensor)
    del tensor
    assert (other := take()).data_ptr() != address
    del part
    assert take().data_ptr() == address != other.data_ptr()


@pytest.mark.parametrize("traced", ["import", "use"])
def test_a_debugger_that_reads_locals_changes_nothing(traced):
    def tracer(frame, *_):
        return tracer if frame.f_locals is not None else None

    before = sys.gettrace()
    try:
        sys.settrace(tracer if traced == "import" else None)
        buffers = runpy.run_path(inspect.getfile(Buffers))["Buffers"]()
        sys.settrace(tracer if traced == "use" else None)
        in_use = buffers.array(1 << 20, np.uint8)
        first, second = (address_of(buffers.array(1 << 20, np.uint8)) for _ in range(2))
    finally:
        sys.settrace(before)
    assert first == second != address_of(in_use)
