"""Finds the readers' triggers in a block, with hyperscan or with plain `bytes.find`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from torchmedic.sources.text.reader import Trigger

# Importing hyperscan and compiling the triggers takes as long as a plain search of this much.
PLAIN_UP_TO_BYTES = 6 << 20
PATTERN_REACH = 1000  # bytes on either side of a literal in which its pattern is tried
RARE_LITERAL = 6  # characters
DIGITS = b"0123456789"

Triggers = tuple[tuple[Trigger, ...], ...]  # for each reader
Hit = tuple[int, int]  # an offset within the line, and the reader's index
Find = Callable[[bytes], list[Hit]]


class Search:
    """Starts with the plain search, and switches to hyperscan once the input is large enough."""

    def __init__(self, triggers: Triggers) -> None:
        self._triggers = triggers
        self._find: Find = functools.partial(plain_hits, triggers)
        self._searched = 0

    def hits(self, block: bytes) -> list[Hit]:
        """Returns the hits in order of their offsets."""
        if self._searched <= PLAIN_UP_TO_BYTES < self._searched + len(block):
            self._find = fast_finder(self._triggers) or self._find
        self._searched += len(block)
        return self._find(block)


@functools.lru_cache(maxsize=4)
def search_for(triggers: Triggers) -> Search:
    """Returns a shared search, so that a folder of many small logs counts as one large log."""
    return Search(triggers)


def plain_hits(triggers: Triggers, block: bytes) -> list[Hit]:
    # A log repeats a few lines with changing numbers, so most literals can be ruled out in a
    # digest that is far shorter than the block.
    digest = b"\n".join(set(block.translate(None, DIGITS).splitlines()))
    hits: list[Hit] = []
    for shape, literal, pattern, reader in _literals(triggers):
        if shape in digest:
            hits += ((at, reader) for at in _places(block, literal, pattern))
    return sorted(hits)


@functools.lru_cache(maxsize=4)
def _literals(triggers: Triggers) -> list[tuple[bytes, bytes, str, int]]:
    return [
        (literal.translate(None, DIGITS), literal, trigger.pattern, reader)
        for reader, own_triggers in enumerate(triggers)
        for trigger in own_triggers
        for literal in map(str.encode, trigger.literals)
    ]


def _places(block: bytes, literal: bytes, pattern: str) -> Iterator[int]:
    at = block.find(literal)
    while at >= 0:
        resume = at + len(literal)
        if not pattern:
            yield resume - 1
        else:
            place, tried_until = _match_near(block, at, pattern)
            resume = max(resume, tried_until)
            if place is not None:
                yield place
        at = block.find(literal, resume)


def _match_near(block: bytes, at: int, pattern: str) -> tuple[int | None, int]:
    """Returns where the pattern matches in the line at `at`, and how far that line was tried."""
    low, high = max(0, at - PATTERN_REACH), at + 2 * PATTERN_REACH
    for ending in (b"\n", b"\r"):
        low = max(low, block.rfind(ending, low, at) + 1)
        high = block.find(ending, at, high) + 1 or high
    match = _compiled(pattern).search(block, low, high)
    return (match.end() - 1 if match else None), min(high, at + PATTERN_REACH)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


def fast_finder(triggers: Triggers) -> Find | None:
    """Returns a hyperscan search, or None if hyperscan is missing or cannot run here."""
    try:
        import hyperscan
    except ImportError:
        return None
    prefilters = [
        (expression, reader, unchecked)
        for reader, own_triggers in enumerate(triggers)
        for trigger in own_triggers
        for expression, unchecked in _prefilters(trigger)
    ]
    try:
        database = hyperscan.Database()
        database.compile(
            expressions=[expression for expression, _, _ in prefilters],
            ids=list(range(len(prefilters))),
            flags=hyperscan.HS_FLAG_MULTILINE,
        )
    except hyperscan.error:
        return None

    def find(block: bytes) -> list[Hit]:
        hits: list[Hit] = []
        tried_until: dict[str, int] = {}

        def on_match(index: int, _start: int, end: int, _flags: int, _context: object) -> None:
            _, reader, unchecked = prefilters[index]
            place: int | None = end - 1
            if unchecked:
                if end <= tried_until.get(unchecked, 0):
                    return
                place, tried_until[unchecked] = _match_near(block, end - 1, unchecked)
            if place is not None:
                hits.append((place, reader))

        # A scratch space of its own lets two threads read logs at once.
        database.scan(block, on_match, scratch=hyperscan.Scratch(database))
        return sorted(hits)

    return find


def _prefilters(trigger: Trigger) -> list[tuple[bytes, str]]:
    """Returns the expressions for hyperscan, each with the pattern that a match must still pass.

    One pattern that starts with digits halves the speed on a log, which is mostly digits. So rare
    literals stand in for their pattern, and a pattern is searched from its literal on.
    """
    if not trigger.pattern or min(map(len, trigger.literals)) >= RARE_LITERAL:
        return [(_escaped(literal), trigger.pattern) for literal in trigger.literals]
    head, literal, tail = trigger.pattern.partition(re.escape(trigger.literals[0]))
    if head and literal and not set("([|") & set(head) and "|" not in tail:
        return [((literal + tail).encode(), trigger.pattern)]
    return [(trigger.pattern.encode(), "")]


def _escaped(literal: str) -> bytes:
    return b"".join(b"\\x%02x" % byte for byte in literal.encode())
