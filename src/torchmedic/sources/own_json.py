"""Decodes JSON that torchmedic wrote, and that anyone may have changed since."""

from __future__ import annotations

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode(data: bytes, kind: type[T]) -> T | None:
    """Returns the decoded value, or None if the data is damaged."""
    try:
        value = msgspec.json.decode(data, type=kind)
        msgspec.msgpack.encode(value)  # rejects integers past 64 bits, which would overflow a float
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError, OverflowError):
        return None
    return value
