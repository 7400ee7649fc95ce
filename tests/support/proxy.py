"""A TCP proxy on loopback that can lose its connections without a word, as a NAT does."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, target_port, host="127.0.0.1"):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._dropped = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_silently(self):
        """Open connections stay open, but carry nothing more. New ones work."""
        self._dropped = set(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):  # closed
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(self._target)
                except ConnectionRefusedError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):  # either end closed
            while data := source.recv(1 << 16):
                if source not in self._dropped:
                    sink.sendall(data)
        if source not in self._dropped:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        for item in [self._listener, *self._sockets]:
            item.close()
