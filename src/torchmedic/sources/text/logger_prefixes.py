"""Recognises the time and level that a logger puts before each line of a traceback or table."""

from __future__ import annotations

import re

from torchmedic.sources.patterns import lazy_regex

MAX_PREFIX_LENGTH = 300

_LEVEL = r"\[?(?:INFO|DEBUG|WARNING|ERROR)\]?"
_USUAL = lazy_regex(
    r"\[?(?:\d{2,4}[-/][\d/-]{2,5}[ T])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?:?"
    rf"(?:.{{0,60}}?{_LEVEL}(?: ?[-|:])?(?: [\w.:<>]{{1,80}} -(?= ))?| [-|])? *"
    rf"|{_LEVEL}:(?:[\w.]{{1,80}}:(?!:))? *"
)


def prefix_pattern(prefix: str) -> re.Pattern[str]:
    """Returns a pattern that matches the same prefix with other numbers."""
    parts = re.split(r"\d+", prefix.rstrip())
    gap = len(prefix) - len(prefix.rstrip())
    return re.compile(r"\d+".join(map(re.escape, parts)) + rf"\s{{0,{gap}}}")


class TablePrefix:
    """Strips the prefix of a table's rows: its heading's prefix, or else a common one."""

    def __init__(self) -> None:
        self._learned: re.Pattern[str] | None = None

    def learn(self, heading: str, first_column: str) -> None:
        prefix, named, _ = heading.rpartition(first_column)
        is_usable = named and prefix.strip() and len(prefix) < MAX_PREFIX_LENGTH
        self._learned = prefix_pattern(prefix) if is_usable else None

    def removed(self, row: str) -> str:
        prefix = (self._learned and self._learned.match(row)) or _USUAL.match(row)
        return row[prefix.end() :] if prefix else row
