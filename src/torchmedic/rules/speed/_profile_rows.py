"""Adds up the rows of a profile, whichever profiler made it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from torchmedic.analysis.claims import quote_at
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Quote
from torchmedic.model.profiles import Hotspot, ProfileTable
from torchmedic.model.units import duration
from torchmedic.probe.schema.base import Frame

MIN_PROFILE_SECONDS = 0.05  # seconds; shares of less than this are noise

# Patterns are matched against "file:name".
BACKWARD = r"'run_backward' of|autograd/__init__\.py:backward$"
TORCH = r"torch[./\\]|'run_backward'|(?:dataloader|_tensor|_tensor_str|module)\.py:"
LOADER_NEXT = r"(?:^|data/)dataloader\.py:(?:__next__|_next_data|_get_data|_try_get_data)$"
LOADER_OPERATOR = r"^:enumerate\(DataLoader\)"
# Where the main process sleeps while it waits for a worker: by platform, and with pinned memory.
BLOCKED = (
    r"'poll' of 'select\.|select\.select\}|_winapi\.WaitForMultipleObjects"
    r"|'acquire' of '_thread\.lock'"
)


class Cost(Struct, frozen=True):
    """The total time and calls of some rows of one profile."""

    rows: tuple[Hotspot, ...]  # the slowest first
    seconds: float
    calls: int
    share: float

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def caller(self) -> Frame | None:
        return next((row.caller for row in self.rows if row.caller), None)

    @property
    def quotes(self) -> list[Quote]:
        return [quote_at(row, _without_folders(row)) for row in self.rows[:1]]


class ProfileRows(Struct, frozen=True):
    """The rows of one profiler table."""

    profile: ProfileTable
    rows: tuple[Hotspot, ...]  # the slowest first

    @property
    def seconds(self) -> float:
        """The total time or, if a paste left that out, a lower bound on it."""
        nested = self.profile.of == "phases"
        known = 0.0 if nested else sum(row.self_seconds for row in self.rows)
        return self.profile.seconds or max(known, self.rows[0].seconds)

    @property
    def whole(self) -> str:
        """What a percentage is of, in words."""
        if self.profile.section:
            return f"`{self.profile.section}`"
        return "the profiled time" if self.profile.seconds else "the time in these rows"

    @property
    def start(self) -> int:
        return min(row.origin.line or 0 for row in self.rows)

    @property
    def source(self) -> str:
        return self.rows[0].origin.source

    def matching(self, pattern: str) -> tuple[Hotspot, ...]:
        wanted = re.compile(pattern)
        return tuple(row for row in self.rows if wanted.search(f"{row.file}:{row.name}"))

    def outermost(self, pattern: str) -> Cost:
        """Return the cost of functions that call each other: that of the slowest one.

        Rows of one name are added, since torch.utils.bottleneck lists each call on its own.
        """
        rows = self.matching(pattern)
        if not rows:
            return self.cost((), 0.0, 0)
        names: dict[tuple[str, str], list[Hotspot]] = {}
        for row in rows:
            names.setdefault((row.file, row.name), []).append(row)
        groups = names.values() if self.profile.of == "operators" else [rows[:1]]
        outer = max(groups, key=lambda group: sum(row.seconds for row in group))
        seconds, calls = sum(row.seconds for row in outer), sum(row.calls for row in outer)
        return self.cost(dict.fromkeys((*outer, *rows)), seconds, calls)

    def summed(self, pattern: str) -> Cost:
        """Return the cost of functions that do not call each other: their sum."""
        rows = self.matching(pattern)
        return self.cost(rows, sum(row.seconds for row in rows), sum(row.calls for row in rows))

    def cost(self, rows: Iterable[Hotspot], seconds: float, calls: int) -> Cost:
        return Cost(tuple(rows), seconds, calls, min(1.0, seconds / self.seconds))

    def of_total(self, cost: Cost) -> str:
        return f"{duration(cost.seconds)} of {duration(self.seconds)}"


def profiles_of(evidence: Evidence, *kinds: str) -> list[ProfileRows]:
    tables: dict[tuple[str, ProfileTable], list[Hotspot]] = {}
    for row in evidence.of(Hotspot):
        if row.profile.of in kinds:
            tables.setdefault((row.origin.source, row.profile), []).append(row)
    found = (
        ProfileRows(profile, tuple(sorted(rows, key=lambda row: -row.seconds)))
        for (_, profile), rows in tables.items()
    )
    return [table for table in found if table.seconds >= MIN_PROFILE_SECONDS]


def stalls(fetches: Sequence[Hotspot]) -> list[float]:
    """Return the seconds of the long fetches, from a table that lists single calls."""
    calls = [row for row in fetches if row.calls == 1 and row.profile == fetches[0].profile]
    longest = max((row.seconds for row in calls), default=0.0)
    return [row.seconds for row in calls if row.seconds > longest / 2]


def _without_folders(row: Hotspot) -> str:
    folders = row.file.rpartition("/")[0]
    start = row.text.replace("\\", "/").find(folders) if folders else -1
    return row.text if start < 0 else row.text[:start] + row.text[start + len(folders) + 1 :]
