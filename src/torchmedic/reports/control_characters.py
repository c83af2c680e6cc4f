"""Removes control characters from a job's text, so that it is safe to show."""

from __future__ import annotations

import re

# Control characters, direction overrides and lone surrogates.
_CONTROL = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Returns the text on one line, with the same length and nothing that a terminal acts on."""
    return re.sub(_CONTROL, lambda found: " " if found[0] in "\t\n\r" else "?", text)
