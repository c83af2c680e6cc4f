"""Stacked bars. They are plain HTML, so they show without JavaScript."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torchmedic.reports.html.palette import colours


class Segment(NamedTuple):
    name: str
    colour: str
    share: float  # of its bar
    amount: str


class StackedBar(NamedTuple):
    """One of several bars that are compared."""

    name: str
    length: float  # against the longest
    amount: str
    segments: list[Segment]
    blamed: bool = False


def segments(parts: Mapping[str, float], amount: Callable[[float], str]) -> list[Segment]:
    total, colour = sum(value for value in parts.values() if value > 0), colours(parts)
    return [
        Segment(name.replace("_", " "), colour[name], value / total, amount(value))
        for name, value in parts.items()
        if value > 0
    ]
