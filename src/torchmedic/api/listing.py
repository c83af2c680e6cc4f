"""`runs`: lists recorded runs from their stored reports."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from torchmedic.diagnosis.configuration import load_settings
from torchmedic.diagnosis.provenance import redacted_command
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.findings import Diagnosis
from torchmedic.model.run_folder import HOME, PROBE_FOLDER
from torchmedic.model.stored_runs import RunSummary, StoredRun
from torchmedic.sources.run_folder import listing
from torchmedic.sources.run_folder.probe_files import ProbeFiles
from torchmedic.supervisor import liveness, pruning


def prune(places: Sequence[str] = (), keep_mib: int | None = None) -> pruning.Pruned:
    """A folder that the user chose with `--out` is touched only where they name it."""
    runs = listing.find_runs(map(Path, places or [HOME]))
    limit = load_settings(()).runs_limit_mib << 20
    return pruning.prune(runs, limit // 2, None if keep_mib is None else keep_mib << 20)


def list_runs(places: Sequence[str] = ()) -> list[RunSummary]:
    """The oldest first."""
    runs = listing.find_runs(map(Path, places or ["."]))
    commands = {each: redacted_command(each) for each in {run.launch.command for run in runs}}
    return [_summary(run, commands[run.launch.command]) for run in runs]


def _summary(run: StoredRun, command: tuple[str, ...]) -> RunSummary:
    report = listing.stored_report(run)
    state = "ended" if report else liveness.state_of(run.record)
    if report is None:
        report = Diagnosis(outcome="unknown", steps=ProbeFiles(run.record / PROBE_FOLDER).steps)
    first = next((each for each in report.findings if each.severity != "note"), None)
    return RunSummary(
        path=os.fsencode(run.path.absolute()).decode(errors="replace"),
        started=run.launch.started,
        command=shlex.join(command),
        kind=listing.kind_of(run),
        state=state,
        outcome=report.outcome,
        action="none" if report.outcome == "healthy" else report.action,  # old reports have none
        steps=report.steps,
        loss=next((each.last for each in report.losses if not each.evaluation), None),
        code=first.code if first else None,
        title=first.title if first else None,
        bytes=pruning.size_of(run),
    )


def latest(instead: str = "a file, a folder, or - for stdin") -> str:
    if run := listing.latest_run():
        return str(run.path)
    raise TorchmedicError(f"there is no recorded run here; name {instead}")
