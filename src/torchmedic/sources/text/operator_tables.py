"""Reads the tables of torch.profiler, of the autograd profiler and of bottleneck."""

from __future__ import annotations

import re

from torchmedic.sources.hotspots import HotspotRow, HotspotTable
from torchmedic.sources.text.reader import LogLine, Trigger
from torchmedic.sources.text.table_reader import TableReader

UNIT_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
TIME = r"\d{1,12}\.\d{1,6} ?[mun]?s"
SHARE = r"(?:\d{1,6}(?:\.\d{1,3})?%|0|nan%)"
# Every version starts with these five columns; the device and memory columns after them vary.
ROW = (
    rf" (?P<self_share>{SHARE}) (?P<own>{TIME}) {SHARE} (?P<all>{TIME}) (?P<mean>{TIME})"
    r"(?P<rest> .*)?"
)
CALLS = r"(?<!\S)(\d{1,12})(?!\S)(?! [KMG]?[bB]\b)"
TOTAL = rf"Self CPU time total: ({TIME})"


class OperatorTables(TableReader):
    triggers: tuple[Trigger, ...] = (
        Trigger(("Self CPU",)),
        # A paste of a few rows has no heading.
        Trigger(("enumerate(DataLoader)#", "aten::", "Synchronize"), r"\d% +\d+\.\d+[mu]?s +\d"),
    )
    _largest_share = 0.0

    def _take(self, text: str, line: LogLine) -> bool:
        text = " ".join(text.replace("|", " ").split())
        if row := re.search(ROW, text):
            self._add(self._without_prefix(text[: row.start()]), row, line)
        elif total := re.search(TOTAL, text):
            if self._table:
                self._table.seconds = _seconds(total[1])
            self._end()
        elif "Self CPU" in text:
            self._learn_prefix(text, "Name Self CPU")
            self._end()
        else:
            return False
        return True

    def _add(self, name: str, row: re.Match[str], line: LogLine) -> None:
        if self._table is None:
            self._largest_share = 0.0
        table = self._table or self._begin(HotspotTable("operators"))
        own, seconds, mean = (_seconds(row[column]) for column in ("own", "all", "mean"))
        # The total is the last line and often cut off; the largest share gives it most exactly.
        share = float(row["self_share"].rstrip("%"))
        if share > self._largest_share:
            self._largest_share, table.seconds = share, 100 * own / share
        counted = re.search(CALLS, row["rest"] or "")
        calls = int(counted[1]) if counted else round(seconds / mean) if mean else 0
        table.add(HotspotRow(name, "", calls, own, seconds, row.string, line.origin))


def _seconds(time: str) -> float:
    number = time.rstrip("muns ")
    return float(number) * UNIT_SECONDS[time[len(number) :].strip()]
