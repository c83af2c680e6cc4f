"""Shortens home folders to `~` in the reports that people read: they hold the user's name."""

from __future__ import annotations

import os
import re

_NAME = r"[^\\/\s\"'`:,;()<>\[\]]+"
_HOMES = re.compile(
    # A Windows account's name may hold spaces, where a further folder shows its end.
    r"(?:\b[A-Za-z]:|/mnt/[a-z])[\\/]+(?i:Users)[\\/]+"
    rf"(?:[^\\/\"'`:\n]{{1,60}}(?=[\\/])|{_NAME})"
    rf"|(?<![\w.~-])(?:/[\w.-]+){{0,3}}?/(?:home\d{{0,2}}|homes|Users|users)/{_NAME}"
    r"|(?<![\w./~-])/root(?![\w.-])"
)


def without_homes(text: str) -> str:
    home = os.path.expanduser("~")
    if len(home) > 1:  # clusters keep homes under any path
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    return _HOMES.sub("~", text)
