"""Recognises the time and level that a logger puts before each line of a traceback or table."""

from __future__ import annotations

import re

from torchmedic.sources.patterns import lazy_regex

MAX_PREFIX_LENGTH = 300

_LEVEL = r"\[?(?:INFO|DEBUG|WARNING|ERROR)\]?"
COMMON_PREFIX = lazy_regex(
    r"\[?(?:\d{2,4}[-/][\d/-]{2,5}[ T])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?:?"
    rf"(?:.{{0,60}}?{_LEVEL}(?: ?[-|:])?(?: [\w.:<>]{{1,80}} -(?= ))?| [-|])? *"
    rf"|{_LEVEL}:(?:[\w.]{{1,80}}:(?!:))? *"
)


def prefix_pattern(prefix: str) -> re.Pattern[str]:
    """Returns a pattern that matches the same prefix with other numbers."""
    parts = re.split(r"\d+", prefix.rstrip())
    gap = len(prefix) - len(prefix.rstrip())
    return re.compile(r"\d+".join(map(re.escape, parts)) + rf"\s{{0,{gap}}}")
