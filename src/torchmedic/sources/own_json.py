"""Decodes JSON that torchmedic wrote, and that anyone may have changed since."""

from __future__ import annotations

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")
# Past 128 bits. Python decodes any integer, but cannot divide or lay out every one.
_VAST = b"0" * 40
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)  # a pattern would be slower than the decoder
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')


def decode(data: bytes, kind: type[T]) -> T | None:
    """None if it is damaged."""
    try:
        value = msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None
    zeroed = data.translate(_ZEROED)
    return None if _VAST in zeroed and _VAST in _STRING.sub(b"", zeroed) else value
