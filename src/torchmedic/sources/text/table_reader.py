"""The base class of the readers of profilers' tables. A table ends when its rows stop coming."""

from __future__ import annotations

import abc
from collections.abc import Iterator

from torchmedic.probe.schema.base import Fact
from torchmedic.sources.hotspots import HotspotTable, HotspotTables
from torchmedic.sources.text.logger_prefixes import TablePrefix
from torchmedic.sources.text.reader import LogLine, LookBack

MAX_ROW_LENGTH = 1000


class TableReader(abc.ABC):
    max_other_lines = 4  # ruled lines, and the blank lines of a paste

    def __init__(self) -> None:
        self._tables = HotspotTables()
        self._table: HotspotTable | None = None  # the one being read
        self._prefix = TablePrefix()
        self._other_lines_left = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        taken = self._take(" ".join(line.text[:MAX_ROW_LENGTH].split()), line)
        self._other_lines_left = self.max_other_lines if taken else self._other_lines_left - 1
        if self._other_lines_left <= 0:
            self._end()
        return self._other_lines_left > 0

    def facts(self) -> Iterator[Fact]:
        return self._tables.hotspots()

    @abc.abstractmethod
    def _take(self, text: str, line: LogLine) -> bool:
        """Reads the line, and returns whether it is part of a table. `text` has single spaces."""

    def _end(self) -> None:
        self._table = None
