"""Builds an icicle chart of a step: a tree of the user's lines, each as wide as its time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from torchmedic.probe.schema.profile import Time
from torchmedic.reports import phrases

MIN_SHARE = 0.004  # of the whole; a narrower tile is under four pixels
MAX_LEVELS = 8  # the innermost are kept


@dataclass
class Tile:
    name: str
    detail: str = ""
    kind: str = "line"  # blamed: a finding's line. call: what a line calls. rest: of no line.
    seconds: float = 0.0
    share: float = 1.0  # of the tile above it
    children: dict[object, Tile] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)

    @property
    def phase(self) -> str:
        return max(self.phases, key=self.phases.__getitem__, default="")


def icicle(time: Time, blamed: Collection[tuple[str, int]]) -> Tile | None:
    root = Tile("")
    for spent in time.lines:
        path = [root]
        for site in spent.stack[-MAX_LEVELS:]:
            key = site.file, site.line
            kind = "blamed" if key in blamed else "line"
            made = Tile(phrases.brief_where(site), site.code or phrases.function_of(site), kind)
            path.append(path[-1].children.setdefault(key, made))
        is_phase = spent.name in time.shares  # `profile` names a line's phase, a trace its operator
        if (spent.name and not is_phase) or not spent.stack:
            made = Tile(spent.name or "outside your code", kind="call")
            path.append(path[-1].children.setdefault(spent.name, made))
        for tile in path:
            tile.seconds += max(spent.seconds, 0.0)
            if is_phase:
                tile.phases[spent.name] = tile.phases.get(spent.name, 0.0) + spent.seconds
    rest = time.step_seconds - root.seconds
    root.seconds = max(root.seconds, time.step_seconds)
    _prune(root, root.seconds * MIN_SHARE)
    if all(tile.kind == "call" for tile in root.children.values()):
        return None
    if rest > root.seconds * MIN_SHARE:
        root.children[None] = Tile("elsewhere", "", "rest", rest, rest / root.seconds)
    return root


def _prune(tile: Tile, min_seconds: float) -> None:
    ordered = sorted(tile.children.items(), key=lambda pair: -pair[1].seconds)
    tile.children = {key: child for key, child in ordered if child.seconds > min_seconds}
    for child in tile.children.values():
        child.share = child.seconds / tile.seconds
        _prune(child, min_seconds)
