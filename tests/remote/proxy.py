"""A mock of a Redis proxy on loopback, which can be slow and can refuse commands."""

import socketserver
import threading
import time
from contextlib import suppress

from redis.crc import key_slot


class Proxy(socketserver.ThreadingTCPServer):
    """Every key but `none` holds its own name.

    `refusals` maps a command to the bytes that answer it; `HANG_UP` after them closes the
    connection. Each reply waits `delay_s`, and each of its bytes `drip_s`.
    """

    HANG_UP = b"<hang up>"
    daemon_threads = True

    def __init__(self, refusals=(), delay_s=0, drip_s=0):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.refusals, self.delay_s, self.drip_s, self.heard = dict(refusals), delay_s, drip_s, []
        self.port = self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply(self, name, words):
        self.heard.append(name)
        if name in self.refusals:
            return self.refusals[name]
        if name == "CLUSTER":
            return b"*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n$9\r\n127.0.0.1\r\n:%d\r\n" % self.port
        if name == "MGET":
            return b"*%d\r\n" % len(words) + b"".join(map(_value, words))
        if name in ("GET", "HGET"):
            return _value(words[0])
        return b":0\r\n" if name in ("EXISTS", "STRLEN") else b"+OK\r\n"

    def redirect(self, key):
        return b"-ASK %d %b\r\n" % (key_slot(key), self.address.encode())


def _value(key):
    return b"$-1\r\n" if key == b"none" else b"$%d\r\n%b\r\n" % (len(key), key)


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, ValueError):
            while line := self.rfile.readline():
                name, *words = (self._word() for _ in range(int(line[1:])))
                reply, hang_up, _ = self.server.reply(name.decode(), words).partition(Proxy.HANG_UP)
                time.sleep(self.server.delay_s)
                for piece in [bytes([byte]) for byte in reply] if self.server.drip_s else [reply]:
                    self.wfile.write(piece)
                    time.sleep(self.server.drip_s)
                if hang_up:
                    return

    def _word(self):
        return self.rfile.read(int(self.rfile.readline()[1:]) + 2)[:-2]
