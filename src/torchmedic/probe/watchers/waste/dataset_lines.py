"""Ranks the lines of the user's dataset by the time that samples found a loader there."""

from __future__ import annotations

from ...core.own_code import frame_at
from ...introspect.stack_activity import DatasetLine
from ...schema.waste import LineCost
from .totals import MAX_LINES


def slowest_lines(samples: list[tuple[DatasetLine, float]]) -> tuple[LineCost, ...]:
    """A line's callee is named only if it takes most of that line's time."""
    lines: dict[object, list[tuple[DatasetLine, float]]] = {}
    for place, seconds in sorted(samples, key=lambda pair: -pair[1]):
        lines.setdefault(place.line or place.callee, []).append((place, seconds))
    totals = [(sum(seconds for _, seconds in parts), *parts[0]) for parts in lines.values()]
    return tuple(
        LineCost(
            frame=frame_at(top.line),
            entry=frame_at(top.entry) if top.entry != top.line else None,
            name=top.callee if 2 * seconds > total else "",
            seconds=total,
        )
        for total, top, seconds in sorted(totals, key=lambda each: -each[0])[:MAX_LINES]
    )
