"""Searches a text for one of many patterns, and compiles only those that might match.

The rules know hundreds of wordings. Compiling them all takes longer than reading a small log.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

# Syntax that `_words` does not follow: character codes, back references and verbose patterns.
_UNFOLLOWED = re.compile(r"\\[\dxuUN]|\(\?[a-z]*x|\(\?#")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_NOT_LITERAL = re.compile(r".(?:[?*]|\{[\d,]*\})|[.+?^$]", re.DOTALL)


def first_match(
    patterns: Sequence[str], texts: Sequence[str], flags: int = 0
) -> tuple[int, re.Match[str]] | None:
    """The first pattern that fits any text, with the index of the first text that it fits."""
    for pattern in possible(patterns, "\n".join(texts).casefold()):
        for index, text in enumerate(texts):
            if match := re.search(pattern, text, flags):
                return index, match
    return None


def possible(patterns: Sequence[str], folded: str) -> list[str]:
    """The patterns that may match somewhere in a text, which is given in folded case."""
    return [pattern for pattern in patterns if any(map(folded.__contains__, _words(pattern)))]


@functools.cache
def _words(pattern: str) -> tuple[str, ...]:
    """Every match holds one of these: each alternative's longest run of plain characters."""
    if _UNFOLLOWED.search(pattern):
        return ("",)
    flat, groups = _ESCAPE_OR_SET.sub(".", pattern), 1
    while groups:
        flat, groups = _INNERMOST_GROUP.subn(".", flat)
    return tuple(max(_NOT_LITERAL.split(part), key=len).casefold() for part in flat.split("|"))
