"""What the readers of profilers' tables share: a table ends when its rows stop coming."""

from __future__ import annotations

import abc
from collections.abc import Iterator

from torchmedic.probe.schema.base import Fact
from torchmedic.sources.hotspots import Table, Tables
from torchmedic.sources.text.leads import TableLead
from torchmedic.sources.text.reader import LogLine, LookBack

LONGEST_ROW = 1000


class TableReader(abc.ABC):
    patience = 4  # lines that are no row: rules, and the blank lines of a paste

    def __init__(self) -> None:
        self._tables = Tables()
        self._table: Table | None = None  # the one being read
        self._lead = TableLead()
        self._strays_left = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        taken = self._take(" ".join(line.text[:LONGEST_ROW].split()), line)
        self._strays_left = self.patience if taken else self._strays_left - 1
        if self._strays_left <= 0:
            self._end()
        return self._strays_left > 0

    def facts(self) -> Iterator[Fact]:
        return self._tables.hotspots()

    @abc.abstractmethod
    def _take(self, text: str, line: LogLine) -> bool:
        """Whether the line is part of a table. `text` has single spaces."""

    def _end(self) -> None:
        self._table = None
