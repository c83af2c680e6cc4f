"""Reads NCCL's watchdog lines, and gathers the ranks that report the same thing."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torchmedic.model.collectives import Collective, CollectiveCounters, ProgressBarAdvanced
from torchmedic.probe.schema.base import Fact, Origin, as_ranks
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.tracebacks.frames import frame_at

MAX_REPORTS = 50_000  # about one for each rank
MAX_FACTS = 200
MAX_FRAMES = 100
MAX_LINE = 4000
BAR_LINES = 40  # how far from the first timeout a progress bar is looked for, both ways
NUMBER = r"\d{1,18}"
TAG = (
    r"\[(?:PG (?:ID )?\d{1,9} ?(?:PG GUID (?P<guid>\w{1,64}))? ?(?:\([^)]{0,80}\))? ?)?"
    r"Rank (?P<rank>\d{1,7})\]"
)
TIMEOUT = (
    r"(?:\[Rank (?P<rank>\d{1,7})\] )?"
    r"(?:Watchdog caught collective operation timeout:|Caught collective operation timeout:|Work) "
    r"WorkNCCL\((?P<work>(?:[^()]|\(ms\)){0,300})\)"
)
AT_WORK = rf"(?:at work(?: sequence id)?|at NCCL work):? ({NUMBER})"
DUMP_SIGNAL = (
    r"(?i)Received a (?:global )?(?:dump signal|timeout signal)"
    r"(?:.{0,60}?from +rank (?P<by>\d{1,7}))?.{0,200}?"
    rf"last enqueued NCCL work: (?P<enqueued>-?{NUMBER}), "
    rf"last completed NCCL work: (?P<completed>-?{NUMBER})"
)
FRAME = r"#\d+ (?P<function>\S+) from (?P<file>.+):(?P<line>\d{1,9})$"
BAR = r"(?<!\d)(\d{1,12})/(\d{1,12}) \[(?:(\d{1,6}):)?(\d\d):(\d\d)<"

F = TypeVar("F", Collective, CollectiveCounters)


class _BarState(NamedTuple):
    done: int
    total: int
    seconds: int


class Watchdog:
    triggers: tuple[Trigger, ...] = (
        Trigger(
            ("WorkNCCL(", "NCCL work: ", "at work sequence id", "trace of the failed collective:")
        ),
    )

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._waits: dict[tuple[int | None, int | None], Collective] = {}  # by rank and sequence
        self._texts: set[str] = set()
        self._counters: dict[int | None, CollectiveCounters] = {}
        self._latest: tuple[int | None, int | None] | None = None
        self._traced: tuple[int | None, int | None] | None = None  # whose stack is being printed
        self._bar: _BarState | None = None
        self._bar_lines = 0
        self._advanced: ProgressBarAdvanced | None = None

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text[:MAX_LINE]
        if self._bar_lines:
            self._watch_bar(text, line)
        self._read_stack(text, line)
        first = not self._waits
        for number, timeout in enumerate(re.finditer(TIMEOUT, text)):
            # In a paste that lost its line breaks the prefix belongs to the first message only.
            self._add_timeout(timeout, line, None if number else line.rank)
        if first and self._waits:
            earlier = (past.text for past in itertools.islice(before(), BAR_LINES))
            self._bar = next(filter(None, map(_bar_in, itertools.chain([text], earlier))), None)
            self._bar_lines = BAR_LINES if self._bar else 0
        if tag := re.search(TAG, text):
            self._read_group_or_counters(tag, text, line)
        return bool(self._bar_lines or self._traced)

    def facts(self) -> Iterator[Fact]:
        yield from _merge_ranks(self._waits.values())
        yield from _merge_ranks(self._counters.values())
        if self._advanced:
            yield self._advanced

    def _add_timeout(self, timeout: re.Match[str], line: LogLine, rank: int | None) -> None:
        work = dict(re.findall(r"(\w+)(?:\(ms\))?= ?(\w+)", timeout["work"]))
        numbers = {name: int(value[:18]) for name, value in work.items() if value.isdecimal()}
        in_group = int(timeout["rank"]) if timeout["rank"] else rank
        rank = in_group if rank is None else rank
        sequence = numbers.get("SeqNum")
        # An abort prints the message once more, without the prefix that holds the global rank.
        if line.rank in (None, in_group) and timeout[0] in self._texts:
            return
        self._latest = rank, sequence
        if self._latest not in self._waits and len(self._waits) < MAX_REPORTS:
            self._waits[self._latest] = Collective(
                operation=work.get("OpType", ""),
                sequence=sequence,
                in_subgroup=in_group != rank,
                elements_in=numbers.get("NumelIn"),
                elements_out=numbers.get("NumelOut"),
                timeout_seconds=numbers["Timeout"] / 1000 if "Timeout" in numbers else None,
                text=timeout[0],
                origin=replace(line.origin, ranks=as_ranks(rank)),
            )
            if in_group != rank:
                self._texts.add(timeout[0])

    def _read_group_or_counters(self, tag: re.Match[str], text: str, line: LogLine) -> None:
        rank = int(tag["rank"]) if line.rank is None else line.rank
        if notice := re.search(DUMP_SIGNAL, text):
            if len(self._counters) < MAX_REPORTS:
                counters = CollectiveCounters(
                    enqueued=int(notice["enqueued"]),
                    completed=int(notice["completed"]),
                    notified_by=int(notice["by"]) if notice["by"] else None,
                    text=notice[0],
                    origin=replace(line.origin, ranks=as_ranks(rank)),
                )
                self._counters.setdefault(rank, counters)
        elif tag["guid"] and (work := re.search(rf"{AT_WORK}|SeqNum=({NUMBER})", text)):
            key = rank, int(work[1] or work[2])
            if key in self._waits:
                self._waits[key] = replace(self._waits[key], group=tag["guid"])

    def _read_stack(self, text: str, line: LogLine) -> None:
        if "trace of the failed collective:" in text:
            recent = itertools.islice(reversed(self._waits), MAX_FACTS)
            self._traced = next((key for key in recent if key[0] == line.rank), self._latest)
        elif self._traced in self._waits and (frame := re.search(FRAME, text)):
            wait = self._waits[self._traced]
            file, number, function = frame.group("file", "line", "function")
            called = frame_at(file, int(number), function, self._own_packages)
            self._waits[self._traced] = replace(wait, frames=(called, *wait.frames)[-MAX_FRAMES:])
        else:
            self._traced = None

    def _watch_bar(self, text: str, line: LogLine) -> None:
        self._bar_lines -= 1
        old, new = self._bar, _bar_in(text)
        if not (old and new and new.total == old.total and new.done > old.done):
            return
        self._bar_lines = 0
        # An aborted collective lets a stuck rank move on too, but its clock then shows the wait.
        timeout = next(iter(self._waits.values())).timeout_seconds or 0
        if 0 <= new.seconds - old.seconds < timeout / 2:
            origin = Origin(source=line.source, line=line.number)
            self._advanced = ProgressBarAdvanced(
                before=old.done, after=new.done, total=new.total, origin=origin
            )


def _bar_in(text: str) -> _BarState | None:
    bars = re.findall(BAR, text[-MAX_LINE:])
    if not bars:
        return None
    done, total, hours, minutes, seconds = (int(part or 0) for part in bars[-1])
    return _BarState(done, total, 3600 * hours + 60 * minutes + seconds)


def _merge_ranks(reports: Iterable[F]) -> Iterator[F]:
    alike: dict[F, list[F]] = {}
    for report in reports:
        own: dict[str, Any] = {"frames": ()} if isinstance(report, Collective) else {}
        bare = replace(report, origin=Origin(), text="", **own)
        alike.setdefault(bare, []).append(report)
    for same in itertools.islice(alike.values(), MAX_FACTS):
        fullest = max(same, key=lambda each: isinstance(each, Collective) and bool(each.frames))
        ranks = tuple(sorted({rank for report in same for rank in report.origin.ranks}))
        yield replace(fullest, origin=replace(same[0].origin, ranks=ranks, count=len(same)))
