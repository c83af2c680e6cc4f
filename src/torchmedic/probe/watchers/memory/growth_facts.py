"""Turns the variables that have grown into facts. Whether one is a leak is for the rule to say."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...schema.base import Origin
from ...schema.memory import GrowingVariable
from .growth_tracker import GrowthHistory, GrowthTracker
from .sizes import Size
from .variable_scan import VariableName

MIN_RISES = 2
MIN_BYTES = 8 << 20
MIN_GRAPHS = 12  # or hooks
MAX_FACTS = 8


def facts(tracker: GrowthTracker, files: Iterable[str]) -> list[GrowingVariable]:
    grown = [
        (name, history, history.added)
        for name, history in (*tracker.growing.items(), *tracker.released.items())
        if history.added and _matters(history, history.added)
    ]
    grown.sort(key=lambda each: -each[2].total)
    return [_fact(name, history, added, files) for name, history, added in grown[:MAX_FACTS]]


def _matters(history: GrowthHistory, added: Size) -> bool:
    is_numerous = (history.form == "hooks" or added.nodes > 0) and history.items >= MIN_GRAPHS
    return history.rises >= MIN_RISES and (added.total >= MIN_BYTES or is_numerous)


def _fact(
    name: VariableName, history: GrowthHistory, added: Size, files: Iterable[str]
) -> GrowingVariable:
    if history.described is None:
        from . import growth_source

        history.described = growth_source.describe(name, history.form, files)
    began, grew, spans_epochs = history.began, history.grew, history.spans_epochs
    steps: float = max(grew.step - began.step, 1)
    items, device = max(history.items - history.first_items, 1), added.device
    if (each := round(items / steps)) and abs(items - each * steps) <= each:
        steps = items / each  # at a failure, the step that was under way may have added its part
    # What it had before it was first seen counts too, as far as this rate explains it.
    earlier = min(history.first_items / items, began.step / steps)
    return replace(
        history.described,
        origin=Origin(step=grew.step),
        device=device,
        items=history.items,
        steps=round(steps),
        rises=history.rises,
        bytes=round(added.bytes[device] * (1 + earlier)),
        step_bytes=added.bytes[device] / steps,
        step_items=items / steps,
        step_nodes=added.nodes / steps,
        step_saved_bytes=added.saved / steps,
        step_seconds=(grew.seconds - began.seconds) / steps,
        recent_share=history.recent_rate * steps / items,
        epochs="unknown" if history.seen.epoch is None else "more" if spans_epochs else "one",
        released=history.released,
        capped=history.capped,
        keyed=history.keyed,
    )
