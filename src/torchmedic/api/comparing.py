"""Faults that only show when the ranks are compared, told while the job still runs."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from torchmedic.model.findings import Finding
from torchmedic.model.settings import Settings

FIRST_SECONDS, GROWTH, LONGEST_SECONDS = 10.0, 2.0, 300.0


class Comparison:
    """A monitor. No rank can ring the bell for these: each knows only its own figures."""

    def __init__(self, record: Path, settings: Settings, tell: Callable[[Finding], None]) -> None:
        self._record, self._settings, self._tell = record, settings, tell
        self._interval = FIRST_SECONDS
        self._due = time.monotonic() + self._interval

    def __call__(self, _pid: int) -> str:
        if time.monotonic() >= self._due:
            from torchmedic.diagnosis.judge import judge
            from torchmedic.model.evidence import Evidence
            from torchmedic.sources.run_folder.fact_files import read_fact_files

            if facts := read_fact_files(self._record):
                for finding in judge(Evidence(facts), self._settings).findings:
                    if finding.confidence == "confirmed":
                        self._tell(finding)
                self._interval = min(self._interval * GROWTH, LONGEST_SECONDS)
            self._due = time.monotonic() + self._interval
        return ""
