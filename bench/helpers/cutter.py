"""A TCP proxy on loopback that can cut a connection in the middle of a commit."""

import socket
import threading
from contextlib import suppress

# Under load, nothing but a commit sends the database this much at once.
COMMIT_BYTES_MIN = 3000


class Cutter:
    def __init__(self, target_port: int) -> None:
        self.target, self.listener = ("127.0.0.1", target_port), socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        self.orders: list[bool] = []
        self.cuts = 0

    def cut_next_commit(self, lets_it_arrive: bool) -> None:
        """The database gets all of what is being sent, or half, and the sender gets no answer."""
        self.orders.append(lets_it_arrive)

    def __enter__(self) -> "Cutter":
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(self.target)
                for ends in [(client, server, True), (server, client, False)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, may_cut: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if may_cut and self.orders and len(data) >= COMMIT_BYTES_MIN:
                    whole = self.orders.pop()
                    self.cuts += 1
                    source.shutdown(socket.SHUT_RDWR)
                    sink.sendall(data if whole else data[: len(data) // 2])
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
