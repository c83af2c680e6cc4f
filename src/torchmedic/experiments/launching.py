"""Runs a command in a sandbox, with its output going to its record alone."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from torchmedic.experiments import obstruction
from torchmedic.experiments.sandbox import Enclosed, Sandbox, fifos
from torchmedic.experiments.sandbox.guard.calls import Target
from torchmedic.model.run_folder import OBSTRUCTED_FILE, PROBE_FOLDER, End
from torchmedic.model.user import User
from torchmedic.probe.redirect import record_refusal
from torchmedic.probe.schema.profile import PROFILE
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder import read_record
from torchmedic.sources.run_folder.files import content
from torchmedic.supervisor import folder
from torchmedic.supervisor.job import Job
from torchmedic.supervisor.monitors import Monitor
from torchmedic.supervisor.termination import kill_job, process_tree

# Compiled code hides its operations, and compiling takes longer than a few steps.
EAGER = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
DENIED_FILE = f"{PROBE_FOLDER}/sandbox.gaps"
SEARCH_SECONDS = 3.0  # between two searches for a process that waits at a FIFO
# A job that tries again and hardly uses the CPU for this long is waiting for that server.
RETRY_SECONDS, MAX_IDLE_SHARE = 20.0, 0.05


def run_sandboxed(
    command: Sequence[str],
    variables: Mapping[str, str],
    sandbox: Sandbox,
    place: folder.RunFolder,
    monitors: Sequence[Monitor],
    user: User,
    directory: str | None = None,
) -> End:
    """Runs the job to its end. Ctrl-C or SIGTERM ends the whole experiment, not only this job."""
    record = place.record
    refusal = record / OBSTRUCTED_FILE
    with sandbox.enclose(list(command), variables, [record], refusal) as job:
        monitors = [_SandboxMonitor(job, sandbox, refusal, user), *monitors]
        end = Job(job.command, job.variables, place, monitors, directory, True, command).run()
    if signal.SIGINT in end.signals or signal.SIGTERM in end.signals:
        raise KeyboardInterrupt
    if denied := list(job.denied()):
        folder.save(record / DENIED_FILE, os.fsencode(f"{obstruction.denial(denied)}\n"))
    elif any((record / PROBE_FOLDER).glob(f"*.{PROFILE}")):  # it trained, and is slow to read
        return end
    evidence = read_record(record, ReadOptions(anchors=obstruction.ANCHORS), end)
    if cause := obstruction.cause(evidence, sandbox, denied, directory or "."):
        record_refusal(str(refusal), cause)
    return end


def sandbox_failure_in(record: Path) -> str:
    """Returns how the sandbox made this launch fail, or "" if it did not."""
    return content(record / OBSTRUCTED_FILE).decode(errors="replace")


def denial_in(record: Path) -> str:
    """Returns what the sandbox kept the job from reaching, whether or not the job went on."""
    return content(record / DENIED_FILE).decode(errors="replace").strip()


class _SandboxMonitor:
    """Ends a job that was refused, or that only waits for something outside the sandbox."""

    def __init__(self, job: Enclosed, sandbox: Sandbox, refusal: Path, user: User) -> None:
        self._job, self._sandbox, self._refusal, self._user = job, sandbox, refusal, user
        self._next_search = time.monotonic() + SEARCH_SECONDS
        self._window: tuple[float, float] | None = None  # its start, and the CPU time by then
        self._reported = False

    def __call__(self, pid: int) -> str:
        if awaited := self._awaited_fifo(pid) or self._retried(pid):
            record_refusal(str(self._refusal), obstruction.could_not_go_on(awaited))
        if not self._refusal.exists():
            return ""
        kill_job(pid)
        return "the sandbox"

    def _awaited_fifo(self, pid: int) -> list[Target]:
        if self._sandbox.kind != "overlay" or time.monotonic() < self._next_search:
            return []
        self._next_search = time.monotonic() + SEARCH_SECONDS
        fifo = fifos.awaited(pid)
        return [Target(f"the FIFO {fifo}", is_server=False)] if fifo else []

    def _retried(self, pid: int) -> list[Target]:
        denied, now = self._job.denied(), time.monotonic()
        if not denied or (self._window and now < self._window[0] + RETRY_SECONDS):
            return []
        previous, self._window = self._window, (now, _cpu_seconds(pid))
        if not previous:
            return []
        retried = [target for target, when in denied.items() if when > previous[0]]
        if retried and 0 <= self._window[1] - previous[1] < MAX_IDLE_SHARE * RETRY_SECONDS:
            return retried
        if not self._reported:
            self._reported = True
            self._user.tell(obstruction.denial(list(denied)))
        return []


def _cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
