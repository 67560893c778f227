"""A store in memory whose answers a test lets through one by one."""

import queue
import struct
import threading


def raw(*values):
    return struct.pack(f"<{len(values)}f", *values)


class DictStore:
    def __init__(self, values=(), key="{id}"):
        self.values, self.key, self.asked = dict(values), key, []

    def fetch(self, keys, field, timeout_s):
        self.asked += keys
        return [self.values.get(key if field is None else (key, field)) for key in keys]

    def put(self, keys, values, field, timeout_s):
        self.values.update(
            zip([k if field is None else (k, field) for k in keys], values, strict=True)
        )

    def delete(self, keys, field, timeout_s):
        for key in keys:
            self.values.pop(key if field is None else (key, field), None)


class GatedStore(DictStore):
    """Row i holds i. A fetch reads its values, and then waits at a gate of its own."""

    def __init__(self, count=100):
        super().__init__({str(key): raw(key) for key in range(count)})
        self._gates, self._is_open = queue.Queue(), False

    def fetch(self, keys, field, timeout_s):
        values, gate = super().fetch(keys, field, timeout_s), threading.Event()
        if not self._is_open:
            self._gates.put(gate)
            assert gate.wait(30)
        return values

    def next_gate(self):
        """Waits for the next fetch. Setting the result lets it answer."""
        return self._gates.get(timeout=30)

    def let_all_through(self):
        self._is_open = True
        while not self._gates.empty():
            self._gates.get().set()
