"""Makes a job's text safe to show."""

from __future__ import annotations

import os
import re
from typing import TextIO

# Control characters, direction overrides and lone surrogates.
_CONTROL = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_ACCOUNT = r"[^\\/\s\"'`:,;()<>\[\]]+"
_HOMES = (
    # A Windows account's name may hold spaces, where a further folder shows its end.
    r"(?:\b[A-Za-z]:|/mnt/[a-z])[\\/]+(?i:Users)[\\/]+"
    rf"(?:[^\\/\"'`:\n]{{1,60}}(?=[\\/])|{_ACCOUNT})"
    rf"|(?<![\w.~-])(?:/[\w.-]+){{0,3}}?/(?:home\d{{0,2}}|homes|Users|users)/{_ACCOUNT}"
    r"|(?<![\w./~-])/root(?![\w.-])"
)


def printable(text: str) -> str:
    """Returns the text on one line, with the same length and nothing that a terminal acts on."""
    return re.sub(_CONTROL, lambda found: " " if found[0] in "\t\n\r" else "?", text)


def without_homes(text: str) -> str:
    """Shortens home folders to `~`, since they hold the user's name."""
    home = os.path.expanduser("~")
    if len(home) > 1:  # clusters keep homes under any path
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    return re.sub(_HOMES, "~", text)


def write_text(text: str, stream: TextIO) -> None:
    """What the stream cannot encode becomes a question mark."""
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()
