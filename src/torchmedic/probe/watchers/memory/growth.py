"""Turns the variables that have grown into facts. Whether one is a leak is for the rule to say."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .scales import Weight
from .tracks import Track, Tracks
from .walk import Name

MIN_RISES = 2
MIN_BYTES = 8 << 20
MIN_GRAPHS = 12  # or hooks
MAX_FACTS = 8


def facts(tracks: Tracks, files: Iterable[str]) -> list[dict[str, Any]]:
    every = [*tracks.open.items(), *tracks.closed.items()]
    grown = [(name, track, track.added) for name, track in every if track.added and _matters(track)]
    grown.sort(key=lambda each: -each[2].total)
    return [_fact(name, track, added, files) for name, track, added in grown[:MAX_FACTS]]


def _matters(track: Track) -> bool:
    if track.added is None or track.rises < MIN_RISES:
        return False
    counted = track.form == "hooks" or track.added.nodes > 0
    return track.added.total >= MIN_BYTES or (counted and track.items >= MIN_GRAPHS)


def _fact(name: Name, track: Track, added: Weight, files: Iterable[str]) -> dict[str, Any]:
    if track.source is None:
        from . import adders

        track.source = adders.find(name, track.form, files)
    steps: float = max(track.grew.step - track.began.step, 1)
    items, device = max(track.items - track.first_items, 1), added.device
    if (each := round(items / steps)) and abs(items - each * steps) <= each:
        steps = items / each  # at a failure, the step that was under way may have added its part
    # What it had before it was first seen counts too, as far as this pace explains it.
    earlier = min(track.first_items / items, track.began.step / steps)
    return {
        **track.source,
        "origin": {"step": track.grew.step},
        "name": name.path,
        "function": name.function,
        "owner": name.owner,
        "form": track.form,
        "device": device,
        "items": track.items,
        "steps": round(steps),
        "rises": track.rises,
        "bytes": round(added.bytes[device] * (1 + earlier)),
        "step_bytes": added.bytes[device] / steps,
        "step_items": items / steps,
        "step_nodes": added.nodes / steps,
        "step_saved_bytes": added.saved / steps,
        "step_seconds": (track.grew.seconds - track.began.seconds) / steps,
        "recent_share": track.pace * steps / items,
        "epochs": "unknown" if track.seen.epoch is None else ("one", "more")[track.past_epoch],
        "released": track.released,
        "capped": track.capped,
        "keyed": track.keyed,
    }
