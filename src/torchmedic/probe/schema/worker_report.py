"""What a loader's first worker tells the training process about its own speed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .record import Record


class WorkerReport(Record):
    ready: float = 0.0  # on `time.time`
    start_queued: float = 0.0  # seconds of its start-up that it waited for a core
    work: dict[str, float]  # its `batches`, `seconds`, `ran` and `queued`, as in `LoaderTiming`
    lines: Sequence[tuple[Sequence[Any], float]] = ()  # a `DatasetLine`, and its seconds
