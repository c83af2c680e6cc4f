"""The facts that the probe's watchers keep up to date, one file for each kind and process."""

from __future__ import annotations

import functools
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from torchmedic.model import curves, leaks, loading, preflight, replicas, training, waste
from torchmedic.model.facts import Fact, Rank, as_ranks
from torchmedic.model.record import PROBE_FOLDER
from torchmedic.sources.run_folder.files import decoded, process_of

SHEETS: dict[str, type[Fact]] = {
    **curves.SHEETS,
    **leaks.SHEETS,
    **loading.SHEETS,
    **preflight.SHEETS,
    **replicas.SHEETS,
    **training.SHEETS,
    **waste.SHEETS,
}


def read_sheets(record: Path, unread: list[Path] | None = None) -> list[Fact]:
    paths: dict[str, list[Path]] = {}
    for path in sorted((record / PROBE_FOLDER).glob("*.*.json")):
        paths.setdefault(path.name.split(".")[-2], []).append(path)
    return [fact for kind in SHEETS for fact in _facts(kind, paths.get(kind, []), unread)]


def _facts(kind: str, paths: list[Path], unread: list[Path] | None) -> list[Fact]:
    sheets = {
        process_of(path): sheet
        for path in paths
        if (sheet := decoded(path, _sheet_type(kind), unread))
    }
    seats = Counter((sheet.launch, sheet.rank) for sheet in sheets.values())
    # Launches that look alike are told apart by the process that started their ranks.
    repeated = {launch for (launch, _), count in seats.items() if count > 1}
    facts = []
    for process, sheet in sheets.items():
        launch = sheet.launch + sheet.parent * (sheet.launch in repeated)
        for fact in getattr(sheet, kind):
            origin = replace(fact.origin, ranks=as_ranks(sheet.rank), process=process, live=True)
            fact = replace(fact, origin=origin)
            facts.append(replace(fact, launch=launch) if hasattr(fact, "launch") else fact)
    return facts


@functools.cache
def _sheet_type(kind: str) -> Any:
    head: list[Any] = [("rank", Rank | None), ("launch", str), ("parent", str)]
    return msgspec.defstruct("Sheet", [*head, (kind, list.__class_getitem__(SHEETS[kind]))])
