"""Collects the rows of profiles in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct, field

from torchmedic.model.profiles import Hotspot, ProfileTable
from torchmedic.probe.schema.base import Frame, Origin

MAX_ROWS = 500  # of one table; a row faster than all of these explains no slowness
MAX_TABLES = 100  # Lightning's advanced profiler prints about 60
ROW_CHARACTERS = 300


class HotspotRow(NamedTuple):
    name: str
    file: str
    calls: int
    self_seconds: float
    seconds: float
    text: str
    origin: Origin
    caller: Frame | None = None


class HotspotTable(Struct):
    of: Literal["functions", "operators", "phases"]
    seconds: float | None = None
    section: str = ""
    rows: list[HotspotRow] = field(default_factory=list)

    def add(self, row: HotspotRow) -> None:
        self.rows.append(row._replace(text=" ".join(row.text.split())[:ROW_CHARACTERS]))
        if len(self.rows) >= 2 * MAX_ROWS:
            self.rows = self._slowest()

    def hotspots(self, number: int) -> Iterator[Hotspot]:
        profile = ProfileTable(
            number=number, of=self.of, seconds=self.seconds or None, section=self.section
        )
        for row in self._slowest():
            yield Hotspot(profile=profile, **row._asdict())

    def _slowest(self) -> list[HotspotRow]:
        return sorted(self.rows, key=lambda row: -row.seconds)[:MAX_ROWS]
