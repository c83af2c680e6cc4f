"""Shows each reader the lines that it asks for, and skips the rest without decoding them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from torchmedic.sources.text.line_splitting import Splitter
from torchmedic.sources.text.reader import LineReader, LogLine
from torchmedic.sources.text.search import Hit

MAX_LINE = 16_384  # bytes; of a longer line, the start and the parts around triggers are read
CONTEXT_BYTES = 300  # bytes kept before a trigger that stands far into a long line

_LINE_END = re.compile(rb"\r*\n|\r+")


class Scanner:
    def __init__(self, readers: Sequence[LineReader], splitter: Splitter, number: int) -> None:
        self.triggers = tuple(reader.triggers for reader in readers)
        self._readers = readers
        self._splitter = splitter
        self._following: set[int] = set()  # the readers that asked for the next line
        self.number = number  # of the line in which the next block starts
        self._previous = b""

    def skip(self, block: bytes) -> None:
        if block:
            self.number += _line_feeds(block, 0, len(block))
            self._previous = block

    def feed(self, block: bytes, hits: list[Hit]) -> int:
        """Shows the readers the lines at `hits`, and returns how many lines were read."""
        hits = [hit for hit in hits if self._readers[hit[1]].triggers]
        hits.append((len(block), -1))
        position = counted = next_hit = shown = 0
        while position < len(block):
            start = position
            if not self._following:
                if hits[next_hit][1] < 0:
                    break
                start = _start_of_line(block, position, hits[next_hit][0])
            end, position = _end_of_line(block, start)
            if end is None:
                end = start + MAX_LINE
                position = _resume_at(block, end, position, hits, next_hit)
            triggered = set()
            while hits[next_hit][0] < position:
                triggered.add(hits[next_hit][1])
                next_hit += 1
            self.number += _line_feeds(block, counted, start)
            counted = start
            if end > start or block[position - 1] != ord("\r"):
                self._show(block, start, end, triggered)
                shown += 1
        self.number += _line_feeds(block, counted, len(block))
        self._previous = block
        return shown

    def last_lines(self) -> Iterator[LogLine]:
        """Yields the lines that were fed, from the last one backwards."""
        return self._before([], 0, (self._previous, len(self._previous)), b"", self.number)

    def _show(self, block: bytes, start: int, end: int, triggered: set[int]) -> None:
        lines = self._splitter.split(block[start:end], self.number)
        for at, line in enumerate(lines):
            here = block, start
            before = functools.partial(self._before, lines, at, here, self._previous, self.number)
            for index in sorted(triggered | self._following):
                reader = self._readers[index]
                if len(lines) > 1 and index not in self._following and not _wants(reader, line):
                    continue
                if reader.read(line, before):
                    self._following.add(index)
                else:
                    self._following.discard(index)

    def _before(
        self, lines: list[LogLine], at: int, here: tuple[bytes, int], previous: bytes, number: int
    ) -> Iterator[LogLine]:
        yield from reversed(lines[:at])
        for block, end in (here, (previous, len(previous))):
            while end > 0:
                ends_line = block[end - 1] == ord("\n")
                number -= ends_line
                end -= block[end - 1] in b"\r\n"
                end -= ends_line and block[end - 1 : end] == b"\r"
                start = _start_of_line(block, max(0, end - MAX_LINE), end)
                if end > start or ends_line:
                    yield from reversed(self._splitter.split(block[start:end], number))
                end = start


def _line_feeds(block: bytes, start: int, end: int) -> int:
    if end - start < MAX_LINE:
        return block.count(b"\n", start, end)
    # `replace` finds bytes with memchr, which on a log's long lines beats `count` fourfold.
    return end - start - len(block[start:end].replace(b"\n", b""))


def _wants(reader: LineReader, line: LogLine) -> bool:
    return any(literal in line.text for trigger in reader.triggers for literal in trigger.literals)


def _start_of_line(block: bytes, low: int, at: int) -> int:
    start = max(low, block.rfind(b"\n", low, at) + 1)
    start = max(start, block.rfind(b"\r", start, at) + 1)
    return start if at - start <= MAX_LINE else at - CONTEXT_BYTES


def _end_of_line(block: bytes, start: int) -> tuple[int | None, int]:
    """Returns where the text ends (None if the line is too long) and the next line starts."""
    end = block.find(b"\n", start, start + MAX_LINE)
    redraw = block.find(b"\r", start, start + MAX_LINE if end < 0 else end)
    if redraw < 0 <= end:
        return end, end + 1
    if redraw < 0:  # a long line; `find` crosses it far faster than a pattern
        end = block.find(b"\n", start) % (len(block) + 1)
        redraw = block.find(b"\r", start, end)
    ending = _LINE_END.match(block, end if redraw < 0 else redraw)
    end, following = ending.span() if ending else (len(block), len(block))
    return (end if end - start <= MAX_LINE else None), following


def _resume_at(block: bytes, cut: int, line_end: int, hits: list[tuple[int, int]], at: int) -> int:
    """Returns where to go on after the part of a long line that ends at `cut`."""
    while hits[at][0] < cut:
        at += 1
    return hits[at][0] - CONTEXT_BYTES if hits[at][0] < line_end else line_end
