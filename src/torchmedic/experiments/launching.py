"""Runs a command in a sandbox, with its output going to its record alone."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchmedic.experiments import obstruction
from torchmedic.experiments.sandbox import Enclosed, Sandbox, fifos
from torchmedic.experiments.sandbox.guard.calls import Target
from torchmedic.model.profiled import PROFILE
from torchmedic.model.record import OBSTRUCTED_FILE, PROBE_FOLDER, End
from torchmedic.model.user import User
from torchmedic.probe.redirect import record_refusal
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder import read_record
from torchmedic.sources.run_folder.files import content
from torchmedic.supervisor import folder
from torchmedic.supervisor.ending import kill_job
from torchmedic.supervisor.job import Job
from torchmedic.supervisor.monitors import Monitor

# Compiled code hides its operations, and compiling takes longer than a few steps.
EAGER = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
DENIED_FILE = f"{PROBE_FOLDER}/sandbox.gaps"
CHECK_SECONDS = 3.0  # between two searches for a process that waits at a FIFO
TELL_AFTER_SECONDS = 10.0  # a job that fails at once is explained by its report


def run_enclosed(
    command: Sequence[str],
    variables: Mapping[str, str],
    sandbox: Sandbox,
    place: folder.RunFolder,
    monitors: Sequence[Monitor],
    user: User,
    directory: str | None = None,
) -> End:
    """Ctrl-C or SIGTERM ends the whole experiment, not only this launch."""
    record = place.record
    refusal = record / OBSTRUCTED_FILE
    with sandbox.enclose(list(command), variables, [record], refusal) as job:
        monitors = [_SandboxMonitor(job, sandbox, refusal, user), *monitors]
        end = Job(job.command, job.variables, place, monitors, directory, True, command).run()
    if signal.SIGINT in end.signals or signal.SIGTERM in end.signals:
        raise KeyboardInterrupt
    if denied := job.denied():
        folder.save(record / DENIED_FILE, os.fsencode(f"{obstruction.denial(denied)}\n"))
    elif any((record / PROBE_FOLDER).glob(f"*.{PROFILE}")):  # it trained, and is slow to read
        return end
    evidence = read_record(record, ReadOptions(), end)
    if cause := obstruction.cause(evidence, sandbox, denied, directory or "."):
        record_refusal(str(refusal), cause)
    return end


def obstruction_in(record: Path) -> str:
    """How the sandbox kept this launch from getting anywhere, if it did."""
    return content(record / OBSTRUCTED_FILE).decode(errors="replace")


def denial_in(record: Path) -> str:
    """What the sandbox kept the job from reaching, whether or not it went on."""
    return content(record / DENIED_FILE).decode(errors="replace").strip()


class _SandboxMonitor:
    """Ends a job that was refused, and tells why one that keeps trying gets nowhere."""

    def __init__(self, job: Enclosed, sandbox: Sandbox, refusal: Path, user: User) -> None:
        self._job, self._sandbox, self._refusal, self._user = job, sandbox, refusal, user
        self._next_check = time.monotonic() + CHECK_SECONDS
        self._tell_at: float | None = None

    def __call__(self, pid: int) -> str:
        now = time.monotonic()
        if self._sandbox.kind == "overlay" and now > self._next_check:
            self._next_check = now + CHECK_SECONDS
            if fifo := fifos.awaited(pid):
                denial = obstruction.denial([Target(f"the FIFO {fifo}", is_server=False)])
                record_refusal(str(self._refusal), f"the job could not go on, as {denial}")
        if self._refusal.exists():
            kill_job(pid)
            return "the sandbox"
        if denied := self._job.denied():
            self._tell_at = self._tell_at or now + TELL_AFTER_SECONDS
            if now > self._tell_at:
                self._tell_at = float("inf")
                self._user.tell(obstruction.denial(denied))
        return ""
