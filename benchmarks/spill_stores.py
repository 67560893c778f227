"""Stores for spilled rows. Each does only the reads and writes of one table's misses, in batches.

`prepare` does all that is Python's share, so `run` times the store alone.
"""

from pathlib import Path

import lmdb
import numpy as np
import rocksdict
import torch

from keyrow.disk.scratch import ScratchFolder
from keyrow.storage.file_columns import FileColumn


def keys_of(slots: np.ndarray) -> list[bytes]:
    return slots.astype(">i8").view("V8").tolist()


def values_of(rows: torch.Tensor) -> list[bytes]:
    return rows.numpy().view(f"V{4 * rows.shape[1]}").ravel().tolist()


def rows_from(values) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.frombuffer(value, np.float32) for value in values]))


class Slots:
    """keyrow's own: a mapped file with a fixed place for each slot."""

    def __init__(self, folder: Path, count: int, width: int):
        self.column = FileColumn(ScratchFolder(folder), width, torch.float32)
        self.column.reserve(count)

    def prepare(self, written: np.ndarray, rows: torch.Tensor, read: np.ndarray):
        return written, rows, read

    def run(self, written, rows, read):
        self.column.scatter(written, rows, distinct=True)
        return self.column.gather(read)

    def settle(self) -> None:
        pass

    rows_from = staticmethod(lambda rows: rows)


class RocksDb:
    """Without a log, compression or checksums on reads, and with all its blocks in its cache."""

    def __init__(self, folder: Path, count: int, width: int):
        options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
        blocks.set_bloom_filter(10, False)
        blocks.set_block_cache(rocksdict.Cache(2 * count * 4 * width))
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_write_buffer_size(128 << 20)
        self.database = rocksdict.Rdict(str(folder), options)
        self.writing, self.reading = rocksdict.WriteOptions(), rocksdict.ReadOptions()
        self.writing.disable_wal = True
        self.reading.set_verify_checksums(False)

    def prepare(self, written: np.ndarray, rows: torch.Tensor, read: np.ndarray):
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in sorted(zip(keys_of(written), values_of(rows), strict=True)):
            batch.put(key, value)
        return batch, keys_of(read)

    def run(self, batch, keys):
        self.database.write(batch, self.writing)
        return self.database.get(keys, read_opt=self.reading)

    def settle(self) -> None:
        self.database.flush()
        self.database.compact_range(None, None)

    rows_from = staticmethod(rows_from)


class Lmdb:
    """Written through its mapping, and never synced."""

    def __init__(self, folder: Path, count: int, width: int):
        size, options = 32 * count * width, {"sync": False, "metasync": False, "writemap": True}
        self.environment = lmdb.open(str(folder), size, readahead=False, meminit=False, **options)

    def prepare(self, written: np.ndarray, rows: torch.Tensor, read: np.ndarray):
        return sorted(zip(keys_of(written), values_of(rows), strict=True)), keys_of(read)

    def run(self, pairs, keys):
        with self.environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(pairs)
            return transaction.cursor().getmulti(keys)

    def settle(self) -> None:
        pass

    rows_from = staticmethod(lambda pairs: rows_from(value for _, value in pairs))
