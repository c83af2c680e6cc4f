"""Decompresses a file as it is read."""

from __future__ import annotations

import collections
import io
import itertools
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchmedic.model.errors import TorchmedicError
from torchmedic.sources.refusals import NotALog
from torchmedic.sources.text.blocks import CHUNK_BYTES, peeked

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

DEEPEST_NESTING = 2  # a download may compress a compressed log again
ALWAYS_UNPACKED_BYTES = 256 << 20
LARGEST_RATIO = 250  # training logs shrink 5 to 50 times; a bomb shrinks 1,000 times or more

_PACKINGS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz"}
_PACKINGS |= {b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)}


class _TooLarge(NotALog):
    pass


def unpacked(chunks: Iterator[bytes], source: str, gaps: list[str]) -> Iterator[bytes]:
    head, chunks = peeked(chunks)
    # Unpacking is far quicker than reading, so a bomb is refused before any of it is read.
    try:
        collections.deque(_unpacked(iter([head]), source, []), maxlen=0)
    except _TooLarge:
        raise
    except NotALog:
        pass  # the start alone may be too short
    return _unpacked(chunks, source, gaps)


def _unpacked(chunks: Iterator[bytes], source: str, gaps: list[str]) -> Iterator[bytes]:
    outermost: _Stream | None = None
    for depth in itertools.count():
        head, chunks = peeked(chunks)
        packing = next((name for mark, name in _PACKINGS.items() if head.startswith(mark)), None)
        if packing is None:
            break
        if depth == DEEPEST_NESTING:
            raise NotALog(f"{source}: compressed more than {DEEPEST_NESTING} times over")
        packed = _Stream(chunks)
        outermost = outermost or packed
        chunks = _decompressed(packed, packing, outermost, source, gaps)
    return chunks


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.consumed = 0
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(target), len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        self.consumed += size
        return size


def _decompressed(
    packed: _Stream, packing: str, outermost: _Stream, source: str, gaps: list[str]
) -> Iterator[bytes]:
    stream, errors = _opened(io.BufferedReader(packed), packing)
    size, pending = 0, bytearray()
    try:
        while part := stream.read1(CHUNK_BYTES):
            size += len(part)
            if size > max(ALWAYS_UNPACKED_BYTES, LARGEST_RATIO * outermost.consumed):
                raise _TooLarge(
                    f"{source}: unpacks to over {LARGEST_RATIO} times its size; "
                    "if you trust it, unpack it yourself"
                )
            pending += part
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    except errors as error:
        harm = "cut short" if isinstance(error, EOFError) else "damaged"
        if not size:
            raise NotALog(f"{source}: the {packing} data is {harm}") from None
        gaps.append(f"{source}: the {packing} data is {harm} after {size:,} bytes of text")
    yield bytes(pending)


def _opened(
    packed: io.BufferedReader[_Stream], packing: str
) -> tuple[io.BufferedIOBase, tuple[type[Exception], ...]]:
    """The stream, and what it raises on bad data. A Python build may lack bz2 or lzma."""
    errors = (EOFError, OSError, zlib.error)
    try:
        if packing == "gzip":
            import gzip

            return gzip.GzipFile(fileobj=packed), errors
        if packing == "bzip2":
            import bz2

            return bz2.BZ2File(packed), errors
        import lzma

        return lzma.LZMAFile(packed), (*errors, lzma.LZMAError)
    except ImportError:
        raise TorchmedicError(f"this Python cannot read {packing}; unpack the file first") from None
