"""The facts that the probe's watchers keep up to date, one file for each kind and process."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from torchmedic.model import (
    findings,  # noqa: F401
)
from torchmedic.model.facts import Rank
from torchmedic.model.record import PROBE_FOLDER
from torchmedic.probe import schema
from torchmedic.probe.schema.base import FILE_KINDS, Fact, as_ranks
from torchmedic.sources.run_folder.files import decoded, process_of

for _module in pkgutil.iter_modules(schema.__path__):  # each fact declares its own file
    importlib.import_module(f"{schema.__name__}.{_module.name}")


def read_fact_files(record: Path, unread: list[Path] | None = None) -> list[Fact]:
    paths: dict[str, list[Path]] = {}
    for path in sorted((record / PROBE_FOLDER).glob("*.*.json")):
        paths.setdefault(path.name.split(".")[-2], []).append(path)
    return [
        fact
        for fact_type, kind in sorted(FILE_KINDS.items(), key=lambda pair: pair[0].__module__)
        for fact in _facts(kind, fact_type, paths.get(kind, []), unread)
    ]


def _facts(kind: str, fact_type: Any, paths: list[Path], unread: list[Path] | None) -> list[Fact]:
    sheets = {
        process_of(path): sheet
        for path in paths
        if (sheet := decoded(path, _sheet_type(kind, fact_type), unread))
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
def _sheet_type(kind: str, fact_type: Any) -> Any:
    head: list[Any] = [("rank", Rank | None), ("launch", str), ("parent", str)]
    return msgspec.defstruct("Sheet", [*head, (kind, list.__class_getitem__(fact_type))])
