"""Cuts a trace of any size into slices of whole events, and decodes each in one call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from torchmedic.sources.trace.events import (
    UNREADABLE,
    TraceEvent,
    TraceHeader,
    decode_many,
    decode_one,
    repaired,
)

SLICE_BYTES = 1 << 20
MAX_VALUE_BYTES = 64 << 20  # the process groups of a job on many thousands of GPUs take a few MiB
MAX_NESTED = 200  # objects in the lists of one event; Kineto writes none
MAX_DEPTH = 1000
TAIL_BYTES = 1 << 14  # where a slice's last boundary is looked for first

_BETWEEN = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_EVENT_END = re.compile(rb'\}(?=\s*(?:,\s*\{\s*"|,?\s*\]))')
_FILLER = re.compile(rb"[\s,]*")
_KEY = re.compile(rb'"([^"]*)"\s*:\s*(?=\S)')
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*(?=\[)')
_SCALAR = re.compile(rb"[^,}]*(?=[,}])")
# A string that the buffer's end cuts short matches too, so that brackets in it do not count.
_TOKEN = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)|[\[\]{}]', re.DOTALL)


class EventStream:
    """Yields a trace's events in lists. Its other fields are valid once it has been iterated."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.header = TraceHeader()
        self.cut_short = True  # until the list of events is seen to end
        self.damaged = 0  # events that could not be decoded
        self._chunks = iter(chunks)
        self._buffer = b""
        self._at = 0

    def __iter__(self) -> Iterator[list[TraceEvent]]:
        if self._next_byte() == b"[":
            yield from self._events()
        else:
            self._at += 1
            yield from self._members()
        for _ in self._chunks:  # a checksum comes last
            pass

    def _more(self) -> bool:
        """Reads on, at least doubling the buffer, so that a long value is not scanned too often."""
        parts = [self._buffer[self._at :]]
        if len(parts[0]) > MAX_VALUE_BYTES:
            return False
        added = 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added >= max(SLICE_BYTES, len(parts[0])):
                break
        self._buffer, self._at = b"".join(parts), 0
        return added > 0

    def _next_byte(self) -> bytes:
        while True:
            if filler := _FILLER.match(self._buffer, self._at):
                self._at = filler.end()
            if self._at < len(self._buffer) or not self._more():
                return self._buffer[self._at : self._at + 1]

    def _members(self) -> Iterator[list[TraceEvent]]:
        while self._next_byte() == b'"':
            key = _KEY.match(self._buffer, self._at)
            if key and key[1] == b"traceEvents" and self._buffer.startswith(b"[", key.end()):
                self._at = key.end()
                yield from self._events()
            elif key and (end := _end_of_value(self._buffer, key.end())) is not None:
                self.header.take(key[1], self._buffer[key.end() : end])
                self._at = end
            elif not self._more():
                break
        if self.cut_short and (found := _EVENTS.search(self._buffer, self._at)):
            self._at = found.end()  # past metadata that is not JSON
            yield from self._events()

    def _events(self) -> Iterator[list[TraceEvent]]:
        self._at += 1
        while self._next_byte() not in (b"]", b""):
            before = self._at
            yield self._in_one_call() or list(self._one_by_one())
            if self._at == before and not self._more():
                yield self._last()
                return
        if self._next_byte() == b"]":
            self._at += 1
            self.cut_short = False

    def _in_one_call(self) -> list[TraceEvent]:
        """Decodes up to the last event boundary. A false boundary fails to decode, and gives []."""
        limit = min(len(self._buffer), self._at + 4 * SLICE_BYTES)
        for start in (max(self._at, limit - TAIL_BYTES), self._at):
            if cuts := list(_BETWEEN.finditer(self._buffer, start, limit)):
                whole = memoryview(self._buffer)[self._at : cuts[-1].start() + 1]
                try:
                    events = decode_many(b"".join((b"[", whole, b"]")))
                except UNREADABLE:
                    break
                self._at = cuts[-1].end()
                return events
        return []

    def _one_by_one(self) -> Iterator[TraceEvent]:
        buffer, limit = self._buffer, self._at + 4 * SLICE_BYTES
        while self._at < limit and (boundary := _EVENT_END.search(buffer, self._at)):
            event, end = self._event_up_to(boundary.end())
            if end is None:
                return
            if event:
                yield event
            else:
                self.damaged += 1
            filler = _FILLER.match(buffer, end)
            self._at = filler.end() if filler else len(buffer)
            if buffer.startswith(b"]", self._at):
                return

    def _event_up_to(self, first: int) -> tuple[TraceEvent | None, int | None]:
        """Returns the next event and its end, which is None if the buffer ends first."""
        end = first
        for _ in range(MAX_NESTED):
            try:
                return decode_one(self._buffer[self._at : end]), end
            except UNREADABLE as error:
                if "truncated" not in str(error):
                    break
            boundary = _EVENT_END.search(self._buffer, end)  # that one lay within the event
            if boundary is None:
                return None, None
            end = boundary.end()
        return repaired(self._buffer[self._at : first]), first

    def _last(self) -> list[TraceEvent]:
        """Decodes the last event of a file that ends without closing its list."""
        is_short = len(self._buffer) - self._at <= SLICE_BYTES
        end = _end_of_value(self._buffer, self._at) if is_short else None
        event = _leniently(self._buffer[self._at : end]) if end else None
        self._buffer, self._at = b"", 0
        return [event] if event else []


def _leniently(text: bytes) -> TraceEvent | None:
    try:
        return decode_one(text)
    except UNREADABLE:
        return repaired(text)


def _end_of_value(buffer: bytes, start: int) -> int | None:
    """Returns where the JSON value ends, or None if the buffer ends first."""
    if buffer[start : start + 1] not in b'"[{':
        scalar = _SCALAR.match(buffer, start)
        return scalar.end() if scalar else None
    depth = 0
    for token in _TOKEN.finditer(buffer, start):
        mark = buffer[token.start()]
        depth += (mark in b"[{") - (mark in b"]}")
        if depth > MAX_DEPTH:
            return None
        if depth <= 0:
            return None if mark == ord('"') and token.end() == len(buffer) else token.end()
    return None
