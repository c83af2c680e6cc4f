"""Where the job's processes stood: their answers to a look, and their farewells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from torchmedic import probe
from torchmedic.model.facts import Rank
from torchmedic.model.record import POSITIONS_SUFFIX, PROBE_FOLDER
from torchmedic.probe.schema.base import Frame, Origin, as_ranks
from torchmedic.probe.schema.positions import (
    Activity,
    CollectiveCall,
    Position,
    SourceBlock,
    by_rank,
    merge_alike,
)
from torchmedic.probe.schema.record import Record
from torchmedic.sources.flight_recorder import Dump, position_in
from torchmedic.sources.ownership import brief
from torchmedic.sources.run_folder.attempts import Attempts
from torchmedic.sources.run_folder.files import decoded, process_of
from torchmedic.sources.run_folder.last_stacks import last_stacks

_BUSY = ("working", "computing")


class Answer(Record):
    activity: Activity
    question: int = 0
    rank: Rank | None = None
    step: int | None = None
    frames: tuple[Frame, ...] = ()
    blocks: tuple[SourceBlock, ...] = ()
    dump: Dump | None = None
    paired: CollectiveCall | None = None
    workers: tuple[int, ...] = ()  # their process ids
    joined_ns: int = 0
    left_ns: int = 0

    def position(self, own_packages: tuple[str, ...]) -> Position:
        recorded = position_in(self.dump or Dump(), own_packages)
        frames = brief(self.frames)
        pending = recorded.pending
        if self.paired and not any(call.peer is not None for call in pending):
            pending += (replace(self.paired, frames=frames),)
        return replace(
            recorded,
            activity=self.activity,
            pending=pending,
            frames=frames,
            blocks=self.blocks,
            origin=Origin(ranks=as_ranks(self.rank), step=self.step, live=True),
        )


def farewells(record: Path, own_packages: tuple[str, ...]) -> list[Position]:
    return _farewells((record / PROBE_FOLDER).glob(f"*.{probe.FAREWELL}"), own_packages, None)


def read_positions(record: Path, own_packages: tuple[str, ...]) -> list[Position]:
    """Those of the latest attempt."""
    return positions_by_attempt(record, own_packages).popitem()[1]


def positions_by_attempt(
    record: Path, own_packages: tuple[str, ...], unread: list[Path] | None = None
) -> dict[int, list[Position]]:
    """The earliest attempt first. The supervisor keeps only its latest look."""
    folder, attempts = record / PROBE_FOLDER, Attempts(record)
    files: dict[int, list[Path]] = defaultdict(list)
    for path in sorted(
        [*folder.glob(f"*.{probe.FAREWELL}"), *folder.glob(f"*.{probe.TERMINATED}")]
    ):
        files[attempts.of(process_of(path))].append(path)
    looked = _looked(folder, unread)
    of_ranks = files and any(each.origin.ranks for each in looked)
    looked_at = max(files) if of_ranks and not attempts.starts[-1].restarts else attempts.last
    positions = {}
    for attempt in sorted({*files, looked_at}):
        said = (path for path in files[attempt] if path.name.endswith(probe.FAREWELL))
        stood = _stood(looked * (attempt == looked_at), _farewells(said, own_packages, unread))
        stacks = (path for path in files[attempt] if path.name.endswith(probe.TERMINATED))
        last = last_stacks(stacks, own_packages)
        # A watchdog aborts a rank that has waited too long.
        if last and not any(each.pending and each.overdue and not each.recovered for each in stood):
            stood = merge_alike([*last, *(each for each in stood if each.activity == "failed")])
        positions[attempt] = stood
    return positions


def _farewells(
    files: Iterable[Path], own_packages: tuple[str, ...], unread: list[Path] | None
) -> list[Position]:
    """Those of the ranks that joined a group last."""
    answers = list(filter(None, (decoded(path, Answer, unread) for path in files)))
    latest_start = max((answer.joined_ns for answer in answers), default=0)
    try:
        return [each.position(own_packages) for each in answers if each.left_ns >= latest_start]
    except msgspec.ValidationError:
        return []


def _looked(folder: Path, unread: list[Path] | None) -> list[Position]:
    files = sorted(folder.glob(f"*{POSITIONS_SUFFIX}"))  # one for each supervisor
    looked = [each for file in files for each in decoded(file, list[Position], unread) or ()]
    # One node's word that a stall is over may be older than another's that a new one began.
    return merge_alike(sorted(looked, key=lambda each: (not each.recovered, bool(each.pending))))


def _stood(looked: list[Position], final: list[Position]) -> list[Position]:
    """The last look outranks a farewell, which may be a stuck rank's answer to SIGTERM."""
    if any(each.activity == "failed" for each in final) or not all(p.recovered for p in looked):
        looked = [position for position in looked if not position.recovered]
    else:
        return looked  # nobody missed the ranks that left
    seen = by_rank(looked)

    def is_news(farewell: Position) -> bool:
        before = seen.get(farewell.origin.ranks[0]) if farewell.origin.ranks else None
        return before is None or before.activity in _BUSY

    return merge_alike([*looked, *filter(is_news, final)])
