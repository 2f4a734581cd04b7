"""A TCP relay on loopback that can pass bytes slowly, or stop as a pulled cable does."""

import contextlib
import socket
import threading
import time


class Relay:
    def __init__(self, port, bytes_per_s=None):
        self._port, self._sockets, self._stranded = port, [], set()
        self.bytes_per_s, self.passed_bytes = bytes_per_s, 0
        self.connected = threading.Event()
        self.connected.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connected.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def reset(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def strand(self):
        """Ends each connection at its near end only: the far end never hears of it."""
        self._stranded.update(self._sockets[1::2])
        for near in self._sockets[::2]:
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def forward(self, target, data):
        self.connected.wait()
        target.sendall(data)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        due = 0.0
        with contextlib.suppress(OSError):
            while data := source.recv(4096 if self.bytes_per_s else 1 << 16):
                if self.bytes_per_s:
                    # A late wake-up is made good, up to a point, so that the rate holds.
                    due = max(due, time.monotonic() - 0.05) + len(data) / self.bytes_per_s
                    time.sleep(max(0.0, due - time.monotonic()))
                self.forward(target, data)
                self.passed_bytes += len(data)
            self.connected.wait()
            if target not in self._stranded:
                target.shutdown(socket.SHUT_WR)
