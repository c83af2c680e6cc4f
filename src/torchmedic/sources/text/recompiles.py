"""Reads what torch.compile prints when it compiles a function again, and when it gives up."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from torchmedic.model.profiles import Recompiled
from torchmedic.probe.schema.base import Fact, Frame, with_origin
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.tracebacks.frames import frame_at

MAX_FUNCTIONS = 50
MAX_REASONS = 8
FOLLOWED_LINES = 6
MAX_LINE = 1000
HIT_LIMIT = r"hit (?:config\.(\w+_limit)|recompilation cache limit) \((\d{1,9})\)"
RECOMPILING = r"Recompiling function (?P<name>\S+) in (?P<file>.+?):(?P<line>\d{1,9})\b"
FUNCTION = r"(?:function:?|for) '(?P<name>[^']+)' \((?P<file>.+?):(?P<line>\d{1,9})\)"
REASON = r"(?:last reason:|reasons:|guard failure(?:\(s\)|s):|(?:^|\s)- ) *(?:\d+/\d+: )?(\S.*)"


class RecompileLines:
    triggers: tuple[Trigger, ...] = (
        Trigger(("dynamo hit config.", "hit recompilation cache limit", "Recompiling function ")),
    )

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._known: dict[tuple[Frame | None, int | None], Recompiled] = {}
        self._open: Recompiled | None = None
        self._lines_left = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text[:MAX_LINE]
        limit, recompiling = re.search(HIT_LIMIT, text), re.search(RECOMPILING, text)
        if start := limit or recompiling:
            self._close()
            self._lines_left = FOLLOWED_LINES
            self._open = Recompiled(function=None, text=start[0], origin=line.origin)
            if limit:
                setting = limit[1] or "cache_size_limit"
                self._open = replace(self._open, limit=int(limit[2]), setting=setting)
        if self._open is None:
            return False
        if not self._open.function and (named := recompiling or re.search(FUNCTION, text)):
            frame = frame_at(named["file"], int(named["line"]), named["name"], self._own_packages)
            self._open = replace(self._open, function=frame)
        if not recompiling and (reason := re.search(REASON, text)):
            self._open = replace(self._open, reasons=(*self._open.reasons, reason[1].strip()))
        self._lines_left -= 1
        if self._lines_left <= 0:
            self._close()
        return self._open is not None

    def facts(self) -> Iterator[Fact]:
        self._close()
        yield from self._known.values()

    def _close(self) -> None:
        new, self._open = self._open, None
        if new is None:
            return
        key = new.function, new.origin.rank
        if old := self._known.get(key):
            reasons = tuple(dict.fromkeys(new.reasons + old.reasons))[:MAX_REASONS]
            new = replace(old if old.limit else new, reasons=reasons)
            new = with_origin(new, count=old.origin.count + 1)
        if old or len(self._known) < MAX_FUNCTIONS:
            self._known[key] = new
