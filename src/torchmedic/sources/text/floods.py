"""Skips the middle of a flood: megabytes of matching lines that differ only in their numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Protocol

from torchmedic.probe.schema.positions import MAX_RANKS
from torchmedic.sources.text.search import DIGITS

DENSE_LINES = 1500  # read in one block; parsing them takes far longer than comparing shapes
MAX_SHAPES = 50_000

# One pattern for each, since `re` is fast only where a pattern starts with a literal.
_RANKS = [
    re.compile(pattern)
    for pattern in (rb"ank[ :=]{0,2}(\d+)", rb"\[1,(\d+)\]<", rb"\n *(\d+): ", rb"\[default(\d+)")
]


class BlockScanner(Protocol):
    def skip(self, block: bytes) -> None: ...

    def feed(self, block: bytes) -> int:
        """Scans a block, and returns how many of its lines were read."""


def scan(blocks: Iterable[bytes], scanner: BlockScanner) -> int:
    """Feeds the scanner everything but the middles of floods, and returns the bytes skipped."""
    flood = _Flood()
    skipped = 0
    held = b""  # the latest block of a flood: if the flood ends here, its end is read
    resume_at = b""  # the shape of the first line that was skipped
    dense = False
    for block in blocks:
        if dense and flood.continues_in(block):
            resume_at = resume_at if held else _shape(block[: block.find(b"\n") + 1])
            skipped += len(held)
            scanner.skip(held)
            held = block
            continue
        if held:
            skipped += _resume(scanner, held, resume_at)
            held = b""
        dense = scanner.feed(block) >= DENSE_LINES
        if not dense:
            flood = _Flood()
    return skipped + (_resume(scanner, held, resume_at) if held else 0)


def _resume(scanner: BlockScanner, block: bytes, shape: bytes) -> int:
    """Resumes at a line like the one where reading stopped, so that no traceback is cut."""
    start = 0
    for line in block.splitlines(keepends=True):
        if _shape(line) == shape:
            break
        start += len(line)
    else:
        start = 0
    scanner.skip(block[:start])
    scanner.feed(block[start:])
    return start


def _shape(text: bytes) -> bytes:
    """Returns the text without digits and spaces: columns are padded to their numbers' widths."""
    return text.translate(None, DIGITS + b" ")


class _Flood:
    def __init__(self) -> None:
        self._shapes: set[int] = set()
        self._ranks: set[bytes] = set()

    def continues_in(self, block: bytes) -> bool:
        """Whether the block has no new kind of line, and no rank that has not yet shown them."""
        shapes = set(map(hash, set(_shape(block).splitlines())))
        ranks = {rank for pattern in _RANKS for rank in pattern.findall(block)}
        if not shapes <= self._shapes:
            self._shapes = shapes | self._shapes if len(self._shapes) < MAX_SHAPES else shapes
            self._ranks = ranks
            return False
        if ranks <= self._ranks:
            return True
        self._ranks = ranks | self._ranks if len(self._ranks) < MAX_RANKS else ranks
        return False
