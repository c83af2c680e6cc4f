"""`profile` launches a command and measures where its steps spend time and memory."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchmedic import probe
from torchmedic.api.check_profile_setup import TrialOptions, prepare
from torchmedic.api.hangs import Hangs
from torchmedic.api.reporting import save_reports
from torchmedic.diagnosis.judge import judge, read_options
from torchmedic.experiments.launching import sandbox_failure_in
from torchmedic.experiments.proving import prove
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.run_folder import PROBE_FOLDER, TRACE_FILE
from torchmedic.model.settings import HANG_AFTER
from torchmedic.model.user import User
from torchmedic.probe.schema.profile import LAST_STAGE, STAGE
from torchmedic.sources.run_folder import read_record
from torchmedic.sources.run_folder.files import decoded
from torchmedic.sources.run_folder.profiled import profiles
from torchmedic.supervisor.folder import RunFolder
from torchmedic.supervisor.monitors import Monitor
from torchmedic.supervisor.output_files import RANK_TRACE_FILE, publish_traces


class ProfileOptions(TrialOptions):
    prove: bool = False


class Profiled(NamedTuple):
    diagnosis: Diagnosis
    report: str | None = None
    traces: tuple[str, ...] = ()  # trace.json.gz, then each rank's if there are several
    conclusive: bool = True  # the sandbox let the job run, and the report was saved


def profile(command: Sequence[str], options: ProfileOptions, user: User) -> Profiled:
    trial, place = prepare("profile", command, options, user)
    settings = trial.settings
    user.tell("starting the job and warming up")
    stages = _StageMonitor(place.record, user)
    hangs = Hangs(place.record, HANG_AFTER, True, settings, user)
    monitors: list[Monitor] = [stages, lambda pid: "" if stages.is_over else hangs(pid)]
    plan = {"kind": "profile", "steps": options.steps}
    end = trial.run(place, plan, monitors, {probe.WATCH_STALLS: "1"})
    hangs.finish(end)
    evidence = read_record(place.record, read_options(settings), end)
    diagnosis, traces = judge(evidence, settings), _hand_out_traces(place)
    report = save_reports(place.path, diagnosis, evidence, place.record, user)
    if sandbox_failure_in(place.record):
        return Profiled(diagnosis, report, conclusive=False)
    if options.prove:
        proofs = prove(trial, place, diagnosis, options.steps, user)
        diagnosis = judge(Evidence.joined([evidence, proofs]), settings)
        report = save_reports(place.path, diagnosis, evidence, place.record, user)
    return Profiled(diagnosis, report, traces, conclusive=bool(report))


class _StageMonitor:
    """Announces each stage of the profile when the first process reaches it."""

    def __init__(self, record: Path, user: User) -> None:
        self._folder, self._user = record / PROBE_FOLDER, user
        self._announced: set[str] = set()
        self.is_over = False  # from here on, a job that takes no step is not hung

    def __call__(self, _pid: int) -> str:
        for path in self._folder.glob(f"*.{STAGE}"):
            stage = decoded(path, str)
            if stage and stage not in self._announced:
                self._announced.add(stage)
                self._user.tell(stage)
                self.is_over |= stage == LAST_STAGE
        return ""


def _hand_out_traces(place: RunFolder) -> tuple[str, ...]:
    found = [(each.rank, trace) for each, trace in profiles(place.record) if trace]
    names = {TRACE_FILE: found[0][1]} if found else {}
    names |= {RANK_TRACE_FILE.format(rank): trace for rank, trace in found if len(found) > 1}
    return publish_traces(place.path, names)
