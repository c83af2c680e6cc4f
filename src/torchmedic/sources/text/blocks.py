"""Turns a stream of bytes into blocks of UTF-8 that end where a line ends."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import webencodings  # type: ignore[import-untyped]

CHUNK_BYTES = 1 << 20  # stays in the processor's cache while it is searched and counted
OVERLAP_BYTES = 256  # longer than any anchor, so that cutting an endless line hides none
SNIFF_BYTES = 4096

_TERMINAL_CODE = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\r\n]{0,2000}(?:\x07|\x1b\\)|\([0-~]|[=>78M])"
)
# Latin-1 leaves bytes as they are, and is far faster than decoding a UTF-8 log and encoding it.
_UNCHANGED = webencodings.Encoding("latin-1", codecs.lookup("latin-1"))


def chunks_of(stream: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK_BYTES), b"")


def peeked(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first bytes, and an iterator that still gives all the chunks."""
    rest = iter(chunks)
    head = b""
    while len(head) < SNIFF_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    return head, itertools.chain([head], rest)


def as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Converts text that starts with a byte order mark, and takes all other text for UTF-8."""
    texts, encoding = webencodings.iter_decode(chunks, _UNCHANGED)
    return (text.encode("latin-1" if encoding is _UNCHANGED else "utf-8") for text in texts)


def blocks_of(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields whole lines without terminal codes, which could split a word that is searched for."""
    for block in whole_lines(chunks):
        if b"\0" in block:  # holes on a network disk, or UTF-16 without a byte order mark
            block = block.replace(b"\0", b"")
        yield _TERMINAL_CODE.sub(b"", block) if b"\x1b" in block else block


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    whole = True
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        if not end and len(rest) + len(chunk) > CHUNK_BYTES:
            end = chunk.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join((rest, memoryview(chunk)[:end]))
            rest, whole = chunk[end:], False
        elif len(rest := rest + chunk) > CHUNK_BYTES:
            yield rest
            rest, whole = rest[-OVERLAP_BYTES:], False
    if rest:
        # In a text without any line feed, a carriage return ends a line rather than redraws it.
        yield (rest.replace(b"\r", b"\n") if whole else rest) + b"\n"
