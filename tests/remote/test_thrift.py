"""The two dialects of Thrift, held against Apache's own library."""

import struct
import uuid

import numpy as np
import pytest
import torch
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

import keyrow as kr
from keyrow.payloads.codec import decode
from tests.remote.stores import DictStore


def by_apache(numbers, with_uuid=False):
    integers = isinstance(numbers[0], int)
    protocol = TCompactProtocol(buffer := TMemoryBuffer())
    protocol.writeStructBegin("Row")
    if with_uuid:
        protocol.writeFieldBegin("name", TType.UUID, 2)
        protocol.writeUuid(uuid.UUID(int=2**128 - 1))
        protocol.writeFieldEnd()
    protocol.writeFieldBegin("values", TType.LIST, 1)
    protocol.writeListBegin(TType.I64 if integers else TType.DOUBLE, len(numbers))
    for number in numbers:
        (protocol.writeI64 if integers else protocol.writeDouble)(number)
    protocol.writeListEnd()
    protocol.writeFieldEnd()
    protocol.writeFieldStop()
    protocol.writeStructEnd()
    return buffer.getvalue()


def by_fbthrift(numbers):
    return bytes([0x19, len(numbers) << 4 | 7]) + struct.pack(f">{len(numbers)}d", *numbers) + b"\0"


def read(value, payload):
    with kr.Cache(DictStore({"7": value}), payload) as cache:
        rows, found = cache.read([7])
        assert cache.stats()["malformed"] == (not found[0])
    return rows[0].tolist() if found[0] else None


@pytest.mark.parametrize("dim", [1, 14, 15, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_apache_thrift_is_written_and_read_as_its_library_does(dim, dtype, tmp_path):
    rows = torch.randn(1, dim, generator=torch.Generator().manual_seed(dim))
    rows = (rows * 2**60 if dtype == torch.int64 else rows).to(dtype)
    payload, row = kr.Payload(dim, dtype=dtype, format="apache_thrift"), rows[0].tolist()
    kr.publish(kr.MappedTable.create(tmp_path / "t", [7], rows), store := DictStore(), payload)
    assert store.values == {"7": by_apache(row)}
    assert read(by_apache(row, with_uuid=True), payload) == row


@pytest.mark.parametrize(
    "row",
    [
        [1.0, -2.5],
        [0.0, 3.0],
        [-0.0, 1.0],
        torch.tensor([0.1, -0.7]).tolist(),
        [0.1, 0.2],
        [0.1, 1.0],
    ],
)
@pytest.mark.parametrize(
    ("write", "right", "wrong"),
    [(by_apache, "apache_thrift", "thrift"), (by_fbthrift, "thrift", "apache_thrift")],
)
def test_the_other_dialects_doubles_are_malformed_and_named(row, write, right, wrong, caplog):
    assert read(write(row), kr.Payload(2, format=right)) == torch.tensor(row).tolist()
    assert read(write(row), kr.Payload(2, format=wrong)) is None
    assert f'they fit format="{right}"' in caplog.text
    assert read(write(row), kr.Payload(1, format=wrong, index=1, dtype=torch.float16)) is None


def test_no_widened_float_passes_in_the_wrong_byte_order():
    numbers = np.random.default_rng(0).integers(1, 0x7F800000, 2000, np.uint32).view(np.float32)
    values = [by_apache([number]) for number in numbers.tolist()]
    for flush in False, True:
        torch.set_flush_denormal(flush)
        try:
            assert not decode(values, kr.Payload(1, format="thrift"))[1].any()
        finally:
            torch.set_flush_denormal(False)


@pytest.mark.parametrize("row", [[0.0, 0.0], [-0.0, 0.0], [5e-324, 1.0], [1e-300, 0.0]])
@pytest.mark.parametrize(
    ("write", "format"), [(by_apache, "apache_thrift"), (by_fbthrift, "thrift")]
)
def test_zeros_and_tiny_numbers_are_still_rows(row, write, format):
    assert read(write(row), kr.Payload(2, format=format)) == torch.tensor(row).tolist()


def test_apache_thrift_has_no_float(caplog):
    floats = bytes.fromhex("19 2D 3F800000 40000000 00")
    assert read(floats, kr.Payload(3, format="apache_thrift")) is None
    assert "they fit" not in caplog.text
    assert read(floats, kr.Payload(2, format="apache_thrift")) is None
    assert 'they fit format="thrift"' in caplog.text
