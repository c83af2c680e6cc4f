"""`explain --format brief`: gathers the source and the versions that go with a diagnosis."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torchmedic.analysis.versions.packages import FAST_MOVING
from torchmedic.api.explaining import Progress, examine
from torchmedic.diagnosis.attempts import leading
from torchmedic.diagnosis.source_lines import read_lines
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis, Place
from torchmedic.model.provenance import Provenance
from torchmedic.model.run_folder import Secrets
from torchmedic.probe.schema.base import Frame
from torchmedic.reports.brief import Background, as_brief, first_error
from torchmedic.reports.redaction import redacted_source
from torchmedic.sources.run_folder import latest_record
from torchmedic.sources.run_folder.attempts import Start
from torchmedic.sources.run_folder.output import STREAMS, pieces_of
from torchmedic.sources.run_folder.provenance import read_unredacted
from torchmedic.sources.text.blocks import blocks_of
from torchmedic.sources.text.excerpt import END_BYTES

MAX_PLACES, LINES_BEFORE, LINES_AFTER = 3, 8, 3


def explain_briefly(
    *paths: str, ignore: Iterable[str] = (), progress: Progress | None = None
) -> tuple[Diagnosis, str]:
    diagnosis, whole = examine(paths, ignore, progress)
    evidence = Evidence([*leading(whole, diagnosis)[1].facts, *whole.of(Secrets)])
    record = latest_record(Path(paths[0])) if len(paths) == 1 else None
    ran = read_unredacted(record) if record else Provenance()
    raised = first_error(diagnosis, evidence)
    frames = [frame for link in raised.chain() for frame in link.frames[::-1]] if raised else []
    first = [(each.location, *each.related) for each in diagnosis.findings[:1]]
    places: list[Place | Frame] = [place for own in first for place in own if place]
    places[1:1] = [frame for frame in frames if frame.own][:2]
    versions = tuple(
        (name, version)
        for name, version in ran.manifest.packages.items()
        if (module := name.replace("-", "_")) in (*FAST_MOVING, "python")
        or any(frame.within(f"-packages/{module}/") for frame in frames)
    )
    background = Background(command=ran.command, versions=versions, sources=_sources(places, ran))
    if record:
        background = replace(background, path=paths[0], streams=_streams(record))
    return diagnosis, as_brief(diagnosis, evidence, background)


def _streams(record: Path) -> tuple[str, ...]:
    """Read as a log is, since a colour code beside a secret would hide it from the redaction."""
    pieces = (pieces_of(record, stream, [Start()])[0] for stream in STREAMS)
    wholes = (b"".join(blocks_of(each)) for each in pieces)
    return tuple(whole[-END_BYTES:].decode(errors="replace") for whole in wholes if whole)


def _sources(
    places: Iterable[Place | Frame], ran: Provenance
) -> tuple[tuple[str, int, dict[int, str]], ...]:
    """As it ran where that was stored. A file on disk counts only if its line is still the same."""
    stored = {os.path.join(ran.directory, path): text for path, text in ran.texts.items()}
    found: list[tuple[str, int, dict[int, str]]] = []
    for place in places:
        shown = {n for file, _, lines in found if file == place.file for n in lines}
        if place.line in shown or len(found) == MAX_PLACES:
            continue
        first, last = max(place.line - LINES_BEFORE, 1), place.line + LINES_AFTER
        text = stored.get(os.path.join(ran.directory, place.file))
        if text is None:
            now = read_lines(place.file, 1, last)
            is_same = place.code and now.get(place.line, "").strip().startswith(place.code)
            text = redacted_source("\n".join(now.values()), is_config=False) if is_same else ""
        lines = enumerate(text.split("\n")[first - 1 : last], first)
        if around := {n: line for n, line in lines if line.strip() and n not in shown}:
            found.append((place.file, place.line, around))
    return tuple(found)
