"""Replays a run folder's failure, for a deeper diagnosis or to show that it is gone."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchmedic.api.reporting import save_reports
from torchmedic.diagnosis.configuration import load_settings
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis, Outcome, ReplayResult
from torchmedic.model.settings import Settings
from torchmedic.model.user import Permissions, User

if TYPE_CHECKING:
    from torchmedic.experiments.relaunch import Relaunched


def replay(
    run: str | None,
    user: User,
    allowed: Permissions,
    out: str | None = None,
    ignore: Iterable[str] = (),
    time_limit: float | None = None,
) -> tuple[Diagnosis, str | None]:
    """Return the diagnosis, and where its report was saved."""
    from torchmedic.supervisor import output_files

    settings = load_settings(ignore)
    path, record, target = locate(run, out, *output_files.REPROS)
    diagnosis, evidence = replay_record(record, target, settings, user, allowed, time_limit)
    # The run's own report stays, unless the replay has more to say about the same failure.
    if target == path and not (diagnosis.replay and diagnosis.replay.verdict == "reproduced"):
        return diagnosis, None
    return diagnosis, save_reports(target, diagnosis, evidence, record, user)


def locate(run: str | None, out: str | None, *also_written: str) -> tuple[Path, Path, Path]:
    """Return the run folder to relaunch, its latest record, and the folder for the reports."""
    from torchmedic.api.listing import latest
    from torchmedic.sources.run_folder import latest_record
    from torchmedic.supervisor import folder, output_files

    path = Path(run or latest("a run folder")).absolute()
    record = latest_record(path)
    if record is None:
        raise TorchmedicError(f"{run or path}: not a run folder")
    output_files.refuse_overwriting(out, *output_files.REPORTS, *also_written)
    target = Path(out).absolute() if out else path
    try:
        target.mkdir(folder.PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        raise TorchmedicError(f"{out}: cannot be written: {error.strerror}") from None
    return path, record, target


def replay_record(
    record: Path,
    target: Path,
    settings: Settings,
    user: User,
    allowed: Permissions,
    time_limit: float | None = None,
    just_recorded: bool = False,
) -> tuple[Diagnosis, Evidence]:
    from torchmedic.diagnosis.judge import ON_RAY, judge, read_options
    from torchmedic.diagnosis.lone_rank import lone_rank
    from torchmedic.experiments import consent
    from torchmedic.experiments.launching import denial_in
    from torchmedic.experiments.obstruction import BlockedBySandbox
    from torchmedic.experiments.relaunch import Relauncher, as_only_task
    from torchmedic.experiments.replay import Failure, Replay, Replayed
    from torchmedic.probe.schema.processes import JoinedRay
    from torchmedic.reports.redaction import redacted
    from torchmedic.sources.run_folder import read_record

    options = read_options(settings)
    recorded = read_record(record, options, with_replay=False)
    if (lone := lone_rank(recorded)) and lone.refusal:
        raise TorchmedicError(
            f"this job ran under srun, and one node cannot replay it: {lone.refusal}"
        )
    if recorded.of(JoinedRay):
        raise TorchmedicError(f"this job cannot be replayed: {ON_RAY}")
    failure = Failure.of(recorded)
    launch = consent.trusted_launch(record, user, just_recorded)
    variables: dict[str, str] = {}
    # Again, from the command that the user agreed to, and with its secrets.
    if (lone := lone and lone_rank(recorded, launch.command)) and lone.capsule:
        failure = replace(failure, capsule=lone.capsule, as_rank=lone.capsule.origin.rank or 0)
        launch, variables = replace(launch, command=lone.command), as_only_task(launch)
        shown = shlex.join(redacted(lone.command, recorded))
        user.tell(f"rank {failure.as_rank} runs alone on this node, as `{shown}`")
    sandbox = consent.agreed_sandbox(user, allowed, launch.directory)
    relauncher = Relauncher(launch, record, sandbox, options, user, variables)
    try:
        replayed = Replay(failure, relauncher, user, time_limit).run()
    except BlockedBySandbox as obstructed:
        replayed = Replayed("unknown", str(obstructed))
    if replayed.verdict == "gone" and replayed.last and (denial := denial_in(replayed.last.record)):
        replayed = Replayed("unknown", f"{replayed.summary}, but {denial}")
    result = ReplayResult(verdict=replayed.verdict, summary=redacted(replayed.summary, recorded))
    if replayed.verdict == "reproduced" and replayed.last:
        result = replace(result, repro=_copy_repro(replayed.last, target))
        evidence = read_record(record, options)
        return replace(judge(evidence, settings), replay=result), evidence
    if replayed.verdict == "unknown" and replayed.last and not replayed.last.end.stopped:
        other = judge(replayed.last.evidence, settings)
        findings = other.findings if replayed.own_error else ()
        outcome: Outcome = "failed" if findings else "unknown"
        diagnosis = Diagnosis(outcome=outcome, findings=findings, gaps=other.gaps, replay=result)
        return diagnosis, Evidence()
    if replayed.verdict == "gone":
        return Diagnosis(outcome="healthy", action="none", replay=result), Evidence()
    return Diagnosis(outcome="unknown", replay=result), Evidence()


def _copy_repro(attempt: Relaunched, target: Path) -> str | None:
    from torchmedic.probe.schema.numerics import ReplayTrace
    from torchmedic.supervisor.output_files import publish_repro

    for trace in attempt.evidence.of(ReplayTrace):
        if trace.repro:
            return str(publish_repro(attempt.record / Path(trace.repro.folder).name, target))
    return None
