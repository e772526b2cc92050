"""Hands out loopback ports, each only once, for servers that must come back on the same port.

A server that picks a port for itself gets an ephemeral one, as an outgoing connection does, and those begin
at 32768. One that would derive a port from another, as SeaweedFS does for gRPC, must be given both.
"""

import socket
import threading
from collections.abc import Iterator

HOST = "127.0.0.1"
FIRST_PORT, END_PORT, BLOCK_SIZE = 15_000, 32_000, 100


def free_port() -> int:
    with _lock:
        return next(_ports)


def free_address() -> str:
    return f"{HOST}:{free_port()}"


def _unused_ports() -> Iterator[int]:
    for first in range(FIRST_PORT, END_PORT, BLOCK_SIZE):
        if _claim_block(first):
            yield from filter(_can_listen_on, range(first, first + BLOCK_SIZE))
    raise RuntimeError(f"every port from {FIRST_PORT} to {END_PORT} is taken")


def _claim_block(first: int) -> bool:
    """Keeps other processes, such as pytest's other workers, out of a block until this process ends.

    The claim is the UDP port with the block's first number, which leaves the TCP port free.
    """
    claim = socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind((HOST, first))
    except OSError:
        claim.close()
        return False
    claim.detach()
    return True


def _can_listen_on(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


_ports, _lock = _unused_ports(), threading.Lock()
