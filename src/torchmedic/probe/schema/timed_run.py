"""What `--prove` measures in one run of a job."""

from __future__ import annotations

from .record import Record

TIMED_RUN_FILE = "timed_run"


class TimedRun(Record):
    steps: int  # that were timed
    seconds: float
    last_step: int
    restarts: int = 0  # of a loader with workers, among those steps
    weights: str | None = None  # a digest, if they could be read
