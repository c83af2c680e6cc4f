"""Okabe and Ito's colours, which the colour-blind can tell apart, on white and on near-black."""

from __future__ import annotations

from collections.abc import Iterable

BLUE, SKY, GREEN, ORANGE, PINK = "#1b7fc2", "#6cbcec", "#0fa37a", "#eba423", "#cc79a7"
VERMILION, YELLOW, GREY = "#dd5a1c", "#d8ce4a", "#9aa2ae"

_MEANINGS = {
    BLUE: ("backward", "parameters", "compute", "working"),
    SKY: ("forward", "gradients", "copies"),
    GREEN: ("optimizer",),
    ORANGE: ("data", "activations", "loading", "variables"),
    PINK: ("communication", "inputs", "waiting"),
    GREY: ("other", "idle"),
}
_NAMED = {name: colour for colour, names in _MEANINGS.items() for name in names}


def colours(names: Iterable[str]) -> dict[str, str]:
    """Assigns colours. A known name always gets the same one, and a new name a free one."""
    names = list(dict.fromkeys(names))
    taken = {_NAMED.get(name) for name in names}
    free = (each for each in (BLUE, SKY, GREEN, PINK, YELLOW, VERMILION) if each not in taken)
    return {name: _NAMED.get(name) or next(free, GREY) for name in names}


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"
