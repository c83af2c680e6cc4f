"""A client for the job's own TCPStore, in the protocol that torch has spoken since 2.2.

torch's client cannot serve here: the supervisor has no torch, and that client ignores its timeout
when the server is frozen and prints a backtrace into the job's log when it is gone.
"""

from __future__ import annotations

import socket
import struct

TIMEOUT_SECONDS = 2.0
MAX_VALUE_BYTES = 8 << 20  # the server's own limit
_VALIDATE, _SET, _GET, _ADD, _CHECK = 0, 1, 3, 4, 5
_MAGIC = 0x3C85F7CE
_READY = b"\0"


class Store:
    """Any call may raise OSError, after which the client is of no more use."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address, TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(struct.pack("=BI", _VALIDATE, _MAGIC))

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def set(self, key: str, value: bytes) -> None:
        if len(value) <= MAX_VALUE_BYTES:
            self._send(bytes([_SET]), key, _length_prefixed(value))

    def add(self, key: str, amount: int) -> int:
        self._send(bytes([_ADD]), key, struct.pack("=q", amount))
        return int(struct.unpack("=q", self._receive(8))[0])

    def get(self, key: str) -> bytes | None:
        self._send(struct.pack("=BQ", _CHECK, 1), key)
        if self._receive(1) != _READY:
            return None
        self._send(bytes([_GET]), key)
        [size] = struct.unpack("=Q", self._receive(8))
        if size > MAX_VALUE_BYTES:
            raise OSError("the store's reply is not understood")
        return self._receive(size)

    def _send(self, request: bytes, key: str, argument: bytes = b"") -> None:
        self._socket.sendall(request + _length_prefixed(key.encode()) + argument)

    def _receive(self, size: int) -> bytes:
        data = self._replies.read(size)
        if len(data) < size:
            raise OSError("the store closed the connection")
        return data


def _length_prefixed(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data
