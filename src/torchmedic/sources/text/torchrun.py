"""Merges torchrun's reports of one exit: up to two log lines and its closing table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchmedic.model.facts import Exit
from torchmedic.probe.schema.base import Origin, as_ranks
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.local_ranks import placeholder
from torchmedic.sources.text.prefixes import TORCHRUN_MARKS
from torchmedic.sources.text.reader import LogLine

MAX_PROCESSES = 20_000

_SIGNALLED = lazy_regex(r"Sending process (\d{1,9}) closing signal")
_FAILED = lazy_regex(
    r"failed \(exitcode: (-?\d{1,10})\) local_rank: (\d{1,7})(?: \(pid: (\d{1,9}))?"
)
_HOST_LABELS = ("host      :", "host :")
_HOST = lazy_regex(r"\s*host +: (\S{1,200})")
_RANK = lazy_regex(r"\s*rank *: (\d{1,7}) \(local_rank")
_EXIT_CODE = lazy_regex(r"\s*exitcode *: (-?\d{1,10}) \(pid: (\d{1,9})")


class TorchrunReport:
    LITERALS = ("closing signal", "exitcode", "(local_rank: ", "Root Cause", *_HOST_LABELS)

    def __init__(self) -> None:
        self.is_present = False
        self._signalled: set[int] = set()
        self._exits: dict[tuple[int, int, str | None], Exit] = {}  # by pid, status and host
        self._rows: dict[str, dict[str, str]] = {}  # the table entry that each writer is in

    def read(self, line: LogLine) -> bool:
        """Reads the line, and returns whether torchrun wrote it."""
        text = line.text
        if len(self._exits) + len(self._signalled) + len(self._rows) > MAX_PROCESSES:
            self._signalled.clear()
            self._rows.clear()
            self._exits = dict(list(self._exits.items())[: MAX_PROCESSES // 2])
        if found := _SIGNALLED.search(text):
            self._signalled.add(int(found[1]))
        elif found := _FAILED.search(text):
            rank = placeholder(line.node, int(found[2]))
            ended = _exit(line, int(found[1]), rank, line.host, first=True)
            self._exits.setdefault((int(found[3] or 0), ended.status, None), ended)
        elif "Root Cause (first" in text or text.strip() == "Root Cause:":
            self._rows[line.writer] = {"first": "yes"}
        elif found := _HOST.match(text):
            self._rows.setdefault(line.writer, {})["host"] = found[1]
            return True  # too common a line to show that torchrun is there
        elif found := _RANK.match(text):
            self._rows.setdefault(line.writer, {})["rank"] = found[1]
        elif found := _EXIT_CODE.match(text):
            self._end_entry(line, int(found[1]), int(found[2]))
        elif not any(mark in text for mark in TORCHRUN_MARKS):
            return False
        self.is_present = True
        return True

    def exits(self) -> Iterator[Exit]:
        for (pid, _, _), ended in self._exits.items():
            cleaned_up = pid in self._signalled or ended.status == -15
            yield replace(ended, requested=cleaned_up and not ended.first)

    def _end_entry(self, line: LogLine, status: int, pid: int) -> None:
        row = self._rows.pop(line.writer, {})
        rank = int(row["rank"]) if "rank" in row else None
        ended = _exit(line, status, rank, row.get("host", line.host), first="first" in row)
        # The log line came earlier and says more, but knows only the local rank.
        if logged := self._exits.pop((pid, status, None), None):
            origin = replace(ended.origin, line=logged.origin.line)
            ended = replace(logged, origin=origin if rank is not None else logged.origin)
        self._exits.setdefault((pid, status, ended.origin.host), ended)


def _exit(line: LogLine, status: int, rank: int | None, host: str | None, first: bool) -> Exit:
    origin = Origin(source=line.source, line=line.number, host=host, ranks=as_ranks(rank))
    return Exit(status=status, text=line.text.strip()[:1000], first=first, origin=origin)
