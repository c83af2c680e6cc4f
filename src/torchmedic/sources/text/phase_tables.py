"""Reads the report of Lightning's simple profiler."""

from __future__ import annotations

import re

from torchmedic.sources.hotspots import HotspotRow, HotspotTable
from torchmedic.sources.text.reader import LogLine, Trigger
from torchmedic.sources.text.table_reader import TableReader

NUMBER = r"\d{1,12}(?:\.\d{1,12})?(?:e[-+]\d\d)?"
# Action, mean and total; the extended report adds the calls and a percentage.
ROW = (
    rf"\|? ?(?P<name>[^|]+?) ?\| ?(?:{NUMBER}|-) ?"
    rf"(?:\| ?(?P<calls>{NUMBER}|_) ?\| ?(?P<all>{NUMBER}) ?\| ?(?P<share>{NUMBER})"
    rf"|\| ?(?P<only>{NUMBER})[ |]*$)"
)


class PhaseTables(TableReader):
    triggers: tuple[Trigger, ...] = (
        Trigger(("Mean duration (s)",)),
        # A paste of a few rows has no heading.
        Trigger(
            ("run_training_", "get_train_batch", "_dataloader_next"), r"(?:epoch|batch|next)\s*\|"
        ),
    )

    def _take(self, text: str, line: LogLine) -> bool:
        if "Mean duration (s)" in text:
            self._learn_prefix(text, "Action")
            self._end()
        elif row := re.match(ROW, self._without_prefix(text)):
            self._add(row, line)
        else:
            return False
        return True

    def _add(self, row: re.Match[str], line: LogLine) -> None:
        table = self._table or self._begin(HotspotTable("phases"))
        seconds = float(row["all"] or row["only"])
        if table.seconds is None and (share := float(row["share"] or 0)):
            table.seconds = 100 * seconds / share
        calls = int(float((row["calls"] or "0").replace("_", "0")))
        table.add(HotspotRow(row["name"], "", calls, seconds, seconds, line.text, line.origin))
