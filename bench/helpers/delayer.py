"""A TCP proxy on loopback that holds all bytes back for a while, as a long link does."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Queue
from threading import Thread

# The link holds this many reads in each direction, and the sender then waits.
READS_MAX = 4096
READ_BYTES = 1 << 20


@contextmanager
def delayed(address: str, delay_s: float) -> Iterator[str]:
    """Yields an address that leads to `address`, with the delay in each direction."""
    host, port = address.split(":")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=_accept, args=(listener, (host, int(port)), delay_s), daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, target: tuple[str, int], delay_s: float) -> None:
    with suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.create_connection(target)
            for source, sink in ((client, server), (server, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                under_way: Queue[tuple[float, bytes]] = Queue(READS_MAX)
                Thread(target=_receive, args=(source, under_way, delay_s), daemon=True).start()
                Thread(target=_deliver, args=(under_way, sink), daemon=True).start()


def _receive(source: socket.socket, under_way: Queue[tuple[float, bytes]], delay_s: float) -> None:
    with suppress(OSError):
        while data := source.recv(READ_BYTES):
            under_way.put((time.monotonic() + delay_s, data))
    under_way.put((time.monotonic() + delay_s, b""))


def _deliver(under_way: Queue[tuple[float, bytes]], sink: socket.socket) -> None:
    with suppress(OSError):
        while True:
            due_at, data = under_way.get()
            time.sleep(max(0, due_at - time.monotonic()))
            if not data:
                return sink.shutdown(socket.SHUT_WR)
            sink.sendall(data)
