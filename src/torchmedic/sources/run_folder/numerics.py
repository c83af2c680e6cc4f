"""The probe's alerts and capsules, and a replay's traces."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from torchmedic.model.facts import Fact, Origin, Rank, as_ranks
from torchmedic.model.numerics import Capsule, NonFinite, Trace
from torchmedic.model.record import CAPSULE_FOLDER, PROBE_FOLDER
from torchmedic.sources.run_folder.files import decoded, process_of


class _Note(Struct, frozen=True, kw_only=True):
    rank: Rank | None = None
    step: int | None = None
    model: int | None = None
    alert: NonFinite | None = None
    capsule: Capsule | None = None
    trace: Trace | None = None


def read_notes(record: Path, unread: list[Path]) -> Iterator[Fact]:
    for kind in ("nan", "nan-loss", "nan-skips", "capsule", "trace"):
        for path in sorted((record / PROBE_FOLDER).glob(f"*.{kind}.json")):
            note = decoded(path, _Note, unread)
            fact = (note.alert or note.capsule or note.trace) if note else None
            if note is None or fact is None:
                continue
            if isinstance(fact, Capsule):
                fact = _measured(fact, record / CAPSULE_FOLDER)
            origin = Origin(
                ranks=as_ranks(note.rank),
                step=note.step,
                model=note.model,
                live=True,
                process=process_of(path),
            )
            yield replace(fact, origin=origin)


def _measured(capsule: Capsule, folder: Path) -> Capsule:
    size = 0
    with contextlib.suppress(OSError):
        size = sum(path.stat().st_size for path in folder.iterdir())
    return replace(capsule, folder=str(folder), size=size)
