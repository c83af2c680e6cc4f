"""Decompresses a file as it is read."""

from __future__ import annotations

import collections
import importlib
import io
import itertools
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchmedic.model.errors import TorchmedicError
from torchmedic.sources.text.blocks import CHUNK_BYTES, peeked
from torchmedic.sources.unreadable import NotALog

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_NESTING = 2  # a download may compress a compressed log again
ALWAYS_UNPACKED_BYTES = 256 << 20
MAX_RATIO = 250  # training logs shrink 5 to 50 times; a bomb shrinks 1,000 times or more

_FORMATS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz"}
_FORMATS |= {b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)}
_MODULES = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}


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
    outermost: _ChunkStream | None = None
    for depth in itertools.count():
        head, chunks = peeked(chunks)
        codec = next((name for magic, name in _FORMATS.items() if head.startswith(magic)), None)
        if codec is None:
            break
        if depth == MAX_NESTING:
            raise NotALog(f"{source}: compressed more than {MAX_NESTING} times over")
        packed = _ChunkStream(chunks)
        outermost = outermost or packed
        chunks = _decompressed(packed, codec, outermost, source, gaps)
    return chunks


class _ChunkStream(io.RawIOBase):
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
    packed: _ChunkStream, codec: str, outermost: _ChunkStream, source: str, gaps: list[str]
) -> Iterator[bytes]:
    stream, format_error = _opened(packed, codec)
    size, pending = 0, bytearray()
    try:
        while part := stream.read1(CHUNK_BYTES):
            size += len(part)
            if size > max(ALWAYS_UNPACKED_BYTES, MAX_RATIO * outermost.consumed):
                raise _TooLarge(
                    f"{source}: unpacks to over {MAX_RATIO} times its size; "
                    "if you trust it, unpack it yourself"
                )
            pending += part
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    except (EOFError, OSError, zlib.error, format_error) as error:
        problem = "cut short" if isinstance(error, EOFError) else "damaged"
        if not size:
            raise NotALog(f"{source}: the {codec} data is {problem}") from None
        gaps.append(f"{source}: the {codec} data is {problem} after {size:,} bytes of text")
    yield bytes(pending)


def _opened(packed: _ChunkStream, codec: str) -> tuple[io.BufferedIOBase, type[Exception]]:
    """Returns the decompressing stream, and its own type of error."""
    try:
        module = importlib.import_module(_MODULES[codec])
    except ImportError:  # Python can be built without bz2 or lzma
        raise TorchmedicError(f"this Python cannot read {codec}; unpack the file first") from None
    return module.open(io.BufferedReader(packed)), getattr(module, "LZMAError", zlib.error)
