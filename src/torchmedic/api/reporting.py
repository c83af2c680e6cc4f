"""Saves a diagnosis in its run folder."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.run_folder import LAUNCH_FILE, PAGE_FILE, REPORT_FILE, Launch, Secrets
from torchmedic.model.user import User


def save_reports(
    place: Path,
    diagnosis: Diagnosis,
    evidence: Evidence,
    record: Path | None = None,
    user: User | None = None,
) -> str | None:
    """Returns the path to show the user, or None if nothing could be written.

    `record` is the run that was diagnosed; by default the latest in `place`.
    """
    from torchmedic.reports.json_report import as_json
    from torchmedic.sources.run_folder import latest_record
    from torchmedic.supervisor import output_files

    latest, user = latest_record(place), user or User()
    files = {REPORT_FILE: as_json(diagnosis).encode()}
    # Charts take 5 MB, which a healthy run is not worth. Nor does a loss explain wasted time.
    faults = (each.severity != "note" and each.share is None for each in diagnosis.findings)
    charts = bool(diagnosis.time or diagnosis.memory) or any(faults)
    try:
        run = record if record and record != latest else place
        files[PAGE_FILE] = page(diagnosis, evidence, run, charts)
    except Exception:  # the diagnosis stands without its page
        if os.environ.get("TORCHMEDIC_STRICT"):
            raise
        output_files.remove(place / PAGE_FILE)
    saved = [_save(place / name, files[name], record or latest, user) for name in files]
    return next((str(path) for path in reversed(saved) if path), None)


def _save(path: Path, content: bytes, record: Path | None, user: User) -> Path | None:
    """At `path` or, where the job has written a file of that name, in the record."""
    import tempfile

    from torchmedic.reports.phrases import relative
    from torchmedic.supervisor import folder, output_files

    shown = relative(str(path))
    try:
        if output_files.is_free(path):
            folder.write(path, content)
            return path
        other = record or Path(tempfile.mkdtemp(prefix=folder.TEMPORARY_PREFIX, dir=path.parent))
        folder.write(other / path.name, content)
    except OSError as error:
        output_files.remove(path)
        user.tell(f"{shown} could not be written: {error.strerror}")
        return None
    ours = other / path.name
    user.tell(f"{shown} is not torchmedic's, so it was kept; the report is {relative(str(ours))}")
    return ours


def page(
    diagnosis: Diagnosis,
    evidence: Evidence,
    run: Path | None = None,
    charts: bool = True,
    subject: str = "",
) -> bytes:
    """report.html. `subject` names what was diagnosed, unless `run` is a run folder."""
    from torchmedic.diagnosis.attempts import leading
    from torchmedic.diagnosis.source_lines import excerpts
    from torchmedic.reports.html import as_html
    from torchmedic.reports.html.heading import PageContext
    from torchmedic.reports.redaction import redacted
    from torchmedic.sources.run_folder import latest_record
    from torchmedic.sources.run_folder.files import decoded

    pictured, attempt = leading(evidence, diagnosis)
    context = PageContext(subject=subject, excerpts=excerpts(diagnosis.findings), pictured=pictured)
    record = latest_record(run) if run and run.is_dir() else None
    if record and (launch := decoded(record / LAUNCH_FILE, Launch)):
        command = shlex.join(redacted(launch.command, evidence)) or subject
        context = context._replace(subject=command, started=launch.started, folder=str(run))
    drawn = Evidence([*attempt.facts, *evidence.of(Secrets)])
    return as_html(diagnosis, drawn, charts, context).encode()
