"""Defines how a reader of one kind of text plugs into the scanner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from msgspec import Struct

from torchmedic.probe.schema.base import Fact, Origin, as_ranks


class Trigger(NamedTuple):
    """Selects the lines that a reader sees: they hold a literal and, if given, match the pattern.

    Both are matched against the raw line, prefixes included. The pattern must be one that hyperscan
    takes (no lookaround, no back-reference, no `^`), must not match across a line break, and must
    only match text that holds one of the literals.
    """

    literals: tuple[str, ...]
    pattern: str = ""


class LogLine(Struct):
    text: str  # without prefixes, terminal codes and trailing space
    source: str = ""
    number: int = 0  # from 1; the redraws of a progress bar share one
    rank: int | None = None  # negative for a local one: see local_ranks.py
    host: str | None = None
    writer: str = ""  # equal for lines of one process, as far as their prefixes tell
    node: int = 0  # likewise for lines of one node

    @property
    def origin(self) -> Origin:
        ranks = as_ranks(self.rank)
        return Origin(source=self.source, line=self.number, host=self.host, ranks=ranks)


# The lines before the current one, the nearest first, as far as they are still in memory.
LookBack = Callable[[], Iterator[LogLine]]


class LineReader(Protocol):
    """Reads one kind of text from one log, in bounded memory however long the log is."""

    triggers: tuple[Trigger, ...]  # a reader that has seen enough empties this

    def read(self, line: LogLine, before: LookBack) -> bool:
        """Reads a line with a trigger, and returns True to be shown the next line too."""

    def facts(self) -> Iterable[Fact]:
        """Returns what it found, once the log has ended."""
