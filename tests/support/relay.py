"""A TCP relay on loopback that a test can cut."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Forwards `port` to a port on 127.0.0.1. While cut it keeps connections open and passes nothing on."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._forth = self._back = True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, *, replies_only=False):
        self._forth, self._back = replies_only, False

    def heal(self):
        """Connections that may have lost bytes are closed."""
        self._close_connections()
        self._forth = self._back = True

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._close_connections()

    def _close_connections(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near, lambda: self._back), daemon=True)
            back.start()
            self._pump(near, far, lambda: self._forth)
            back.join()
            self._sockets -= {near, far}

    def _pump(self, source, sink, passing):
        with suppress(OSError):
            while data := source.recv(65536):
                if passing():
                    sink.sendall(data)
        if passing():
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
