"""The base class of the readers of profilers' tables. A table ends when its rows stop coming."""

from __future__ import annotations

import abc
import re
from collections.abc import Iterator

from torchmedic.probe.schema.base import Fact
from torchmedic.sources.hotspots import MAX_TABLES, HotspotTable
from torchmedic.sources.text.logger_prefixes import COMMON_PREFIX, MAX_PREFIX_LENGTH, prefix_pattern
from torchmedic.sources.text.reader import LogLine, LookBack

MAX_ROW_LENGTH = 1000


class TableReader(abc.ABC):
    max_other_lines = 4  # ruled lines, and the blank lines of a paste

    def __init__(self) -> None:
        self._tables: list[HotspotTable] = []
        self._table: HotspotTable | None = None  # the one being read
        self._prefix: re.Pattern[str] | None = None  # what a logger put before the heading
        self._other_lines_left = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        taken = self._take(" ".join(line.text[:MAX_ROW_LENGTH].split()), line)
        self._other_lines_left = self.max_other_lines if taken else self._other_lines_left - 1
        if self._other_lines_left <= 0:
            self._end()
        return self._other_lines_left > 0

    def facts(self) -> Iterator[Fact]:
        for number, table in enumerate((table for table in self._tables if table.rows), 1):
            yield from table.hotspots(number)

    @abc.abstractmethod
    def _take(self, text: str, line: LogLine) -> bool:
        """Reads the line, and returns whether it is part of a table. `text` has single spaces."""

    def _begin(self, table: HotspotTable) -> HotspotTable:
        """Adds a table. At the limit it replaces the last: a run's final profile is its fullest."""
        filled = [kept for kept in self._tables if kept.rows]
        self._tables, self._table = [*filled[: MAX_TABLES - 1], table], table
        return table

    def _learn_prefix(self, heading: str, first_column: str) -> None:
        prefix, named, _ = heading.rpartition(first_column)
        is_usable = named and prefix.strip() and len(prefix) < MAX_PREFIX_LENGTH
        self._prefix = prefix_pattern(prefix) if is_usable else None

    def _without_prefix(self, row: str) -> str:
        """Strips the heading's prefix, or else a common one."""
        prefix = (self._prefix and self._prefix.match(row)) or COMMON_PREFIX.match(row)
        return row[prefix.end() :] if prefix else row

    def _end(self) -> None:
        self._table = None
