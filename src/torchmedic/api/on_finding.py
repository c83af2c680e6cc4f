"""Starts the user's command when something is found. Nothing that it does can reach the job."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import IO

from torchmedic.model.findings import Diagnosis, Finding, Outcome
from torchmedic.model.run_folder import PROBE_FOLDER
from torchmedic.model.user import User
from torchmedic.supervisor import folder
from torchmedic.supervisor.folder import RunFolder

LOG_FILE = "on-finding.0.log"
WAIT_SECONDS = 10.0  # at the end, since a scheduler kills what a job leaves behind
# A job that takes longer to heed such a signal may be killed together with torchmedic.
SIGNAL_SECONDS = 15.0


class FindingHook:
    """It fires once for each code, also where the supervisors of a Slurm step share `place`."""

    def __init__(self, command: str, place: RunFolder | None, user: User) -> None:
        self._command, self._place, self._user = command, place, user
        self._fired: set[str] = set()
        self._started: list[subprocess.Popen[bytes]] = []
        self._so_far: list[Finding] = []

    def found(self, finding: Finding, outcome: Outcome) -> None:
        """The newest finding comes first in the report."""
        from torchmedic.diagnosis.actions import action_of

        if self._is_new(finding.code):
            self._so_far.insert(0, finding)
            report = Diagnosis(outcome=outcome, findings=(*self._so_far,))
            self._fire("finding", replace(report, action=action_of(report)))

    def ended(self, diagnosis: Diagnosis, event: str = "end") -> None:
        """A job that ran to its end is news only for a finding that has not been told."""
        codes = [each.code for each in diagnosis.findings if each.severity != "note"]
        news = [code for code in codes if self._is_new(code)]
        is_bad = diagnosis.outcome in ("failed", "hung")
        if (is_bad and self._is_new("end")) or news:
            self._fire(event, diagnosis)

    def after_signal(
        self, received: set[int], diagnose: Callable[[int], Diagnosis]
    ) -> Callable[[int], str]:
        """A monitor that fires if SIGTERM has come and the job is still there."""
        due: list[float] = []

        def monitor(_pid: int) -> str:
            if not due and signal.SIGTERM in received:
                due.append(time.monotonic() + SIGNAL_SECONDS)
            if due and time.monotonic() > due[0]:
                due[0] = float("inf")
                self.ended(diagnose(signal.SIGTERM), "signal")
            return ""

        return monitor

    def wait(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        log = f"; its output is in {self._place.record / LOG_FILE}" if self._place else ""
        try:
            statuses = [each.wait(max(deadline - time.monotonic(), 0)) for each in self._started]
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            self._user.tell(f"the on-finding command is still running, and was left to it{log}")
        else:
            if failed := next(filter(None, statuses), 0):
                self._user.tell(f"the on-finding command ended with status {failed}{log}")

    def _is_new(self, name: str) -> bool:
        if name in self._fired:
            return False
        self._fired.add(name)
        with contextlib.suppress(OSError):
            if self._place:
                return folder.claim(self._place.record / PROBE_FOLDER / f"{name}.fired")
        return True

    def _fire(self, event: str, diagnosis: Diagnosis) -> None:
        from torchmedic.diagnosis.actions import first_fault
        from torchmedic.reports import terminal
        from torchmedic.reports.json_report import as_json
        from torchmedic.reports.safe_text import printable

        first = first_fault(diagnosis)
        headline = terminal.headline(first) if first else f"the job {diagnosis.outcome}"
        run = str(self._place.path) if self._place else ""
        text = terminal.render(diagnosis, width=80, path=run)[:16_000].replace("\0", "")
        variables = {
            "TORCHMEDIC_EVENT": event,
            "TORCHMEDIC_RUN": run,
            "TORCHMEDIC_HEADLINE": printable(headline),
            "TORCHMEDIC_TEXT": text + f"run     {printable(run)}\n" * bool(run),  # of which job
        }
        try:
            # Files and not pipes, so that the command blocks nobody and may outlive torchmedic.
            with _unnamed_file() as report, self._log() as log:
                report.write(as_json(diagnosis).encode())
                report.seek(0)
                self._started.append(
                    subprocess.Popen(
                        self._command,
                        shell=True,
                        stdin=report,
                        stdout=log,
                        stderr=log,
                        env=os.environ | variables,
                        start_new_session=True,
                    )
                )
        except (OSError, ValueError) as error:
            self._user.tell(f"the on-finding command could not be started: {error}")

    def _log(self) -> IO[bytes]:
        with contextlib.suppress(OSError):
            if self._place:
                (path := self._place.record / LOG_FILE).touch(folder.PRIVATE_FILE)
                return path.open("ab")
        return open(os.devnull, "wb")


def _unnamed_file() -> IO[bytes]:
    """In memory where that can be, since the finding may be a full disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("report"), "w+b")
    return tempfile.TemporaryFile()
