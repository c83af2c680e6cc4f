"""Reads cProfile's text, alone or within bottleneck's and Lightning's advanced reports."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.probe.schema.base import Fact
from torchmedic.sources.hotspots import ROW_CHARACTERS, HotspotRow, HotspotTable
from torchmedic.sources.text.reader import LogLine, Trigger
from torchmedic.sources.text.table_reader import TableReader

SECONDS = r"\d{1,9}\.\d{1,9}"
SECTION = r"Profile stats for:? (\S+)"
TOTAL = rf"\d function calls (?:\(\d+ primitive calls\) )?in ({SECONDS}) (?:CPU )?seconds"
ROW = (
    rf"(?<![\d.])(?P<calls>\d{{1,15}})(?:/\d+)? (?P<own>{SECONDS}) {SECONDS} (?P<all>{SECONDS}) "
    rf"{SECONDS} (?:(?P<file>.+):\d+\((?P<function>.+)\)|(?P<builtin>\{{.+\}}))"
)


class FunctionTables(TableReader):
    triggers: tuple[Trigger, ...] = (
        Trigger(("Profile stats for", " function calls ", "filename:lineno(function)")),
        # A paste of a few rows has no heading.
        Trigger(("{built-in method ", "{method '"), r"\d\.\d+\s+\{(?:built-in )?method "),
        Trigger((".py:",), r"\d\.\d\d\d +\d+\.\d\d\d +\S*\.py:\d+\("),
    )
    max_other_lines = 8  # a heading has five lines, and pastes double blank ones

    def __init__(self) -> None:
        super().__init__()
        self._phases = HotspotTable("phases")
        self._section = ""

    def _take(self, text: str, line: LogLine) -> bool:
        text = text.replace("**", "__")
        if row := re.search(ROW, text):
            self._add(row, line)
        elif section := re.search(SECTION, text):
            self._section = section[1][:ROW_CHARACTERS]
        elif total := re.search(TOTAL, text):
            self._begin_section(float(total[1]), line)
        elif "filename:lineno(function)" in text:
            if self._table and self._table.rows:
                self._table = None
        else:
            return False
        return True

    def facts(self) -> Iterator[Fact]:
        yield from super().facts()
        yield from self._phases.hotspots(1)

    def _end(self) -> None:
        self._table, self._section = None, ""

    def _begin_section(self, seconds: float, line: LogLine) -> None:
        section, self._section = self._section, ""
        self._begin(HotspotTable("functions", seconds, section))
        if section:
            text = f"{section}: {line.text}"
            self._phases.add(HotspotRow(section, "", 0, seconds, seconds, text, line.origin))

    def _add(self, row: re.Match[str], line: LogLine) -> None:
        table = self._table or self._begin(HotspotTable("functions"))
        name = row["function"] or row["builtin"]
        file = (row["file"] or "").replace("\\", "/")
        times = float(row["own"]), float(row["all"])
        table.add(HotspotRow(name, file, int(row["calls"]), *times, row[0], line.origin))
