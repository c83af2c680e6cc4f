"""Compiles a regular expression on its first use, since one input needs few of the readers'."""

from __future__ import annotations

import re
from typing import Any, AnyStr, cast


class _LazyPattern:
    def __init__(self, source: str | bytes) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = getattr(re.compile(self._source), name)
        return value


def lazy_regex(source: AnyStr) -> re.Pattern[AnyStr]:
    """Returns an object with a compiled pattern's methods. The functions of `re` do not take it."""
    return cast("re.Pattern[AnyStr]", _LazyPattern(source))
