"""`check`: from a command to the samples that would make it fail."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torchmedic import probe
from torchmedic.api.check_profile_setup import TrialOptions, prepare
from torchmedic.api.hangs import Hangs
from torchmedic.api.reporting import save_reports
from torchmedic.diagnosis.judge import judge, read_options
from torchmedic.experiments.launching import EAGER, sandbox_failure_in
from torchmedic.model import units, wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.preflight import Scan, scan_of
from torchmedic.model.run_folder import PROBE_FOLDER
from torchmedic.model.user import User
from torchmedic.probe.schema.preflight import ScannedLoader
from torchmedic.sources.run_folder import read_record
from torchmedic.sources.run_folder.fact_files import read_fact_files
from torchmedic.supervisor import folder

BUDGET_SECONDS = 120.0
STREAM_SECONDS = 30.0  # for a stream of no stated length, which may have no end
OVERTIME_SECONDS = 120.0  # beyond the budget, for a reading that cannot be interrupted
NO_TRAINING = "nothing was checked: the job ended with no backward pass and no DataLoader"
NO_STEPS = (
    "no data was scanned: the job had not taken its steps after {} (`--time-limit` gives it longer)"
)
OVERTIME = "the job was ended: it was still at work long after the scan's budget"


class CheckOptions(TrialOptions):
    budget: float | None  # seconds for the scan; one that is given holds for streams too
    time_limit: float  # seconds for the start-up and the steps
    hang_after: float


class Checked(NamedTuple):
    diagnosis: Diagnosis
    report: str | None = None
    conclusive: bool = True  # the job got as far as its steps and its data, or failed by itself


def check(
    command: Sequence[str],
    options: CheckOptions,
    user: User,
    progress: Callable[[Scan], None] | None = None,
) -> Checked:
    trial, place = prepare("check", command, options, user)
    settings = trial.settings
    budget = options.budget or BUDGET_SECONDS
    plan = {"kind": "check", "steps": options.steps, "budget": budget}
    plan["stream_budget"] = options.budget or STREAM_SECONDS
    hangs = Hangs(place.record, options.hang_after, True, settings, user)
    monitor = _CheckMonitor(place.record, hangs, options.time_limit, budget, user, progress)
    user.tell(f"starting the job for {wording.count(options.steps, 'step')}")
    end = trial.run(place, plan, [monitor], {**EAGER, probe.WATCH_STALLS: "1"})
    hangs.finish(end)
    unfinished = sandbox_failure_in(place.record) or monitor.timed_out
    if not (unfinished or end.status or monitor.has_scanned()):
        unfinished = NO_TRAINING
    if unfinished:
        folder.save(place.record / PROBE_FOLDER / "check.gaps", f"{unfinished}\n".encode())
    evidence = read_record(place.record, read_options(settings), end)
    diagnosis = judge(evidence, settings)
    report = save_reports(place.path, diagnosis, evidence, place.record, user)
    return Checked(diagnosis, report, bool(report) and not unfinished)


class _CheckMonitor:
    """Watches the steps for a hang, then shows the scan, and limits both in time."""

    def __init__(
        self,
        record: Path,
        hangs: Hangs,
        time_limit: float,
        budget: float,
        user: User,
        progress: Callable[[Scan], None] | None,
    ) -> None:
        self._record, self._hangs, self._user, self._progress = record, hangs, user, progress
        self._time_limit, self._budget = time_limit, budget
        self._deadline = time.monotonic() + time_limit
        self._scanning = False
        self.timed_out = ""

    def has_scanned(self) -> bool:
        return any((self._record / PROBE_FOLDER).glob("*.scans.json"))

    def __call__(self, pid: int) -> str:
        if not self._scanning and self.has_scanned():
            self._scanning = True
            self._deadline = time.monotonic() + self._budget + OVERTIME_SECONDS
            self._user.tell("reading the data")
        if time.monotonic() > self._deadline:
            waited = units.rough_duration(self._time_limit)
            self.timed_out = OVERTIME if self._scanning else NO_STEPS.format(waited)
            return "its time limit"
        if not self._scanning:  # then ranks rightly stand still, and wait for the slowest
            return self._hangs(pid)
        if self._progress:
            evidence = Evidence(read_fact_files(self._record))
            if scan := scan_of(evidence.of(ScannedLoader)):
                self._progress(scan)
        return ""
