"""Builds a finding's source listings, one for each file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torchmedic.model.findings import Finding, Place
from torchmedic.model.grouping import grouped
from torchmedic.reports import phrases

MAX_CONTEXT_LENGTH = 200  # characters

# For a file and a line: the lines around it by number, with their indentation.
Excerpts = Mapping[tuple[str, int], Mapping[int, str]]


class SourceLine(NamedTuple):
    number: int
    before: str
    marked: str = ""
    after: str = ""
    role: str = ""  # "location", "related", or nothing for a neighbour
    labels: tuple[str, ...] = ()
    follows_gap: bool = False

    @property
    def indent(self) -> int:
        """The column at which a label stands."""
        return len(self.before) if self.marked else len(self.before) - len(self.before.lstrip())


class CodeListing(NamedTuple):
    heading: str
    lines: list[SourceLine]


def listings(finding: Finding, excerpts: Excerpts) -> list[CodeListing]:
    files = grouped(filter(None, (finding.location, *finding.related)), lambda place: place.file)
    return [_listing(places, finding.location, excerpts) for places in files.values()]


def _listing(places: list[Place], location: Place | None, excerpts: Excerpts) -> CodeListing:
    texts: dict[int, str] = {}
    for place in places:
        for number, text in excerpts.get((place.file, place.line), {}).items():
            texts[number] = text.expandtabs(4)[:MAX_CONTEXT_LENGTH]
    margin = min((_indent(text) for text in texts.values() if text.strip()), default=0)
    lines = {number: SourceLine(number, text[margin:]) for number, text in texts.items()}
    for place in reversed(places):  # the location's mark prevails
        indent = " " * max(0, _indent(texts.get(place.line, "")) - margin)
        later = lines[place.line].labels if place.line in lines else ()
        labels = tuple(dict.fromkeys(filter(None, (place.label, *later))))
        role = "location" if place is location else "related"
        before, marked, after = _pieces(place)
        lines[place.line] = SourceLine(place.line, indent + before, marked, after, role, labels)
    for number, line in list(lines.items()):  # drop blank lines at an excerpt's ends
        if not (line.role or line.before or (number - 1 in lines and number + 1 in lines)):
            del lines[number]
    shown = [
        line._replace(follows_gap=bool(at) and number - 1 not in lines)
        for at, (number, line) in enumerate(sorted(lines.items()))
    ]
    if not any(place.code or place.label for place in places) and len(places) == 1:
        shown = []
    return CodeListing(phrases.where(places[0]), shown)


def _pieces(place: Place) -> tuple[str, str, str]:
    if place.span and 0 <= place.span[0] < place.span[1] <= len(place.code):
        start, end = place.span
        return place.code[:start], place.code[start:end], place.code[end:]
    return place.code, "", ""


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
