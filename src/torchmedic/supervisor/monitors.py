"""Calls the monitors that check on the job while it runs, and may end it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from torchmedic import probe
from torchmedic.model.run_folder import PROBE_FOLDER
from torchmedic.supervisor.termination import end_job

POLL_SECONDS = 0.25
STOP_GRACE_SECONDS = 20.0  # for a job that the probe has stopped to clean up after itself

# Called every POLL_SECONDS with the job's process id. It returns why the job must end, or "".
Monitor = Callable[[int], str]


class MonitorLoop:
    def __init__(self, monitors: Iterable[Monitor]) -> None:
        self._monitors = list(monitors)
        self._next = time.monotonic() + POLL_SECONDS
        self.stopped = ""

    def timeout(self) -> float | None:
        return max(0.0, self._next - time.monotonic()) if self._monitors else None

    def poll(self, job: subprocess.Popen[bytes]) -> None:
        if time.monotonic() < self._next:
            return
        for monitor in list(self._monitors):
            try:
                self.stopped = self.stopped or monitor(job.pid)
            except Exception:
                if os.environ.get("TORCHMEDIC_STRICT"):
                    raise
                self._monitors.remove(monitor)  # its bug must not cost the job its supervisor
        if self.stopped and job.poll() is None:
            end_job(job)
        self._next = time.monotonic() + POLL_SECONDS


class NotificationMonitor:
    """Calls `answer` when the probe appends to its notification file.

    `answer` returns whether the probe is stopping the job.
    """

    def __init__(self, record: Path, answer: Callable[[], bool]) -> None:
        self._path = record / PROBE_FOLDER / probe.NOTIFICATION_FILE
        self._answer = answer
        self._size = 0
        self._deadline = float("inf")

    def __call__(self, _pid: int) -> str:
        previous = self._size
        with contextlib.suppress(OSError):
            self._size = self._path.stat().st_size
        if self._size > previous and self._answer():
            self._deadline = min(self._deadline, time.monotonic() + STOP_GRACE_SECONDS)
        return "a non-finite value" if time.monotonic() > self._deadline else ""


def time_limit(seconds: float) -> Monitor:
    deadline = time.monotonic() + seconds
    return lambda _pid: "its time limit" if time.monotonic() > deadline else ""
