"""Saves a diagnosis in its run folder."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.record import LAUNCH_FILE, PAGE_FILE, REPORT_FILE, Launch


def save_reports(
    place: Path, diagnosis: Diagnosis, evidence: Evidence, record: Path | None = None
) -> str | None:
    """Returns the path to show the user, or None if nothing could be written.

    `record` is the run that was diagnosed; by default the latest in `place`.
    """
    from torchmedic.reports.json_report import as_json
    from torchmedic.sources.run_folder import latest_record
    from torchmedic.supervisor import folder

    saved = folder.save(place / REPORT_FILE, as_json(diagnosis).encode())
    # Charts take 5 MB, which a healthy run is not worth. Nor does a loss explain wasted time.
    faults = (each.severity != "note" and each.share is None for each in diagnosis.findings)
    charts = bool(diagnosis.time or diagnosis.memory) or any(faults)
    try:
        run = record if record and record != latest_record(place) else place
        if folder.save(place / PAGE_FILE, page(diagnosis, evidence, run, charts)):
            return str(place / PAGE_FILE)
    except Exception:  # the diagnosis stands without its page
        if os.environ.get("TORCHMEDIC_STRICT"):
            raise
    with contextlib.suppress(OSError):
        (place / PAGE_FILE).unlink()  # an earlier run's would pass for this one's
    return str(place / REPORT_FILE) if saved else None


def page(
    diagnosis: Diagnosis,
    evidence: Evidence,
    run: Path | None = None,
    charts: bool = True,
    subject: str = "",
) -> bytes:
    """report.html. `subject` names what was diagnosed, unless `run` is a run folder."""
    from torchmedic.diagnosis.source_lines import excerpts
    from torchmedic.reports.html import Context, as_html
    from torchmedic.sources.run_folder import latest_record
    from torchmedic.sources.run_folder.files import decoded

    context = Context(subject=subject, excerpts=excerpts(diagnosis.findings))
    record = latest_record(run) if run and run.is_dir() else None
    if record and (launch := decoded(record / LAUNCH_FILE, Launch)):
        command = shlex.join(launch.command) or subject
        context = context._replace(subject=command, started=launch.started, folder=str(run))
    return as_html(diagnosis, evidence, charts, context).encode()
