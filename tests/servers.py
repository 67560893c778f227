"""Real Redis or Valkey servers of our own, on free loopback ports."""

import contextlib
import shutil
import subprocess
import tempfile

import redis

from tests.waiting import free_port, until

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class Server:
    """Its data survive `kill` and `start` once the client has called `save`."""

    def __init__(self, *options, password=None):
        self.port, self._folder = free_port(), tempfile.TemporaryDirectory()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._options = [*options, *(["--requirepass", password] if password else [])]
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2, retry=None)

    def start(self):
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self._folder.name]
        command = [PROGRAM, *place, "--save", "", *self._options]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        until(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "the server did not start"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._folder.cleanup()


@contextlib.contextmanager
def cluster():
    """Three primaries, each of which serves its own slots when another is down."""
    with contextlib.ExitStack() as stack:
        options = "--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"
        buses = [free_port() for _ in range(3)]
        nodes = [stack.enter_context(Server(*options, "--cluster-port", bus)) for bus in buses]
        for n, node in enumerate(nodes):
            slots = 16384 * n // 3, 16384 * (n + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other, bus in zip(nodes[:n], buses, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        until(lambda: all(map(_is_ready, nodes)))
        yield nodes


def _is_ready(node):
    info = node.client.execute_command("CLUSTER INFO")
    return (info["cluster_state"], info["cluster_slots_ok"]) == ("ok", "16384")
