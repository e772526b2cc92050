"""A disk that misbehaves on demand, and a client that speaks HTTP/2 badly."""

import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from helpers import servers

SERVICE = "/temporal.api.workflowservice.v1.WorkflowService"


def on_faulty_disk(folder: Path, settings: Mapping[str, object] | None = None) -> servers.Server:
    library, source = folder / "faulty_disk.so", Path(__file__).with_name("faulty_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    server = servers.outlast(folder, settings)
    server.env = server.env | {"LD_PRELOAD": str(library), "DISK_FAULTS": str(folder)}
    return server


@contextmanager
def disk_is(server: servers.Server, fault: str) -> Iterator[None]:
    switch = server.store.with_name(fault)
    switch.touch()
    try:
        yield
    finally:
        switch.unlink()


def peak_mib(server: servers.Server) -> int:
    return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def nested(number: int, content: bytes) -> bytes:
    """A protobuf field that holds bytes."""
    length, prefix = len(content), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes([*prefix, length]) + content


def connect(server: servers.Server) -> socket.socket:
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def wait_until_closed(connection: socket.socket) -> None:
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


class Deaf:
    """Makes calls, and never gives the server leave to send more than the first 64 KiB of answers."""

    def __init__(self, server: servers.Server) -> None:
        self.socket, self.stream = connect(server), -1
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(kind=4, flags=0, stream=0, content=b"")

    def _frame(self, kind: int, flags: int, stream: int, content: bytes) -> None:
        self.socket.sendall(len(content).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + content)

    def call(self, method: str, request: bytes, is_gzip: bool = False, ends: bool = True) -> None:
        headers = {":method": "POST", ":scheme": "http", ":path": f"{SERVICE}/{method}"}
        headers |= {"content-type": "application/grpc", "grpc-encoding": "gzip"}
        block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
        self.stream += 2
        self._frame(kind=1, flags=4, stream=self.stream, content=block.encode())
        message = struct.pack(">?I", is_gzip, len(request)) + request
        self._frame(kind=0, flags=ends, stream=self.stream, content=message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
