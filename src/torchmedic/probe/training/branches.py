"""A part of the model runs and feeds the loss, but its output is cut from the graph.

Parameters without a gradient are common and mostly harmless: an unused pooler, an expert that
got no token, a dropped layer, a backbone under `no_grad`. So the cut itself must be found.
"""

from __future__ import annotations

import linecache
import re
from typing import Any

from .. import optimizers
from ..ownership import Site
from ..sheet import own_place
from . import values
from .census import Layer, has_only, is_within
from .check import Backward, Check
from .trail import Call, Trail

IDLE_STEPS = 2
CUT = re.compile(
    r"\.(?:detach_?|numpy|item|tolist|argmax|long|int)\(|\.data\b|\bVariable\("
    r"|torch\.(?:tensor|Tensor|FloatTensor|from_numpy|argmax)\("
)
ASSIGNED = re.compile(r"\s*([\w.,\s()\[\]]+?)\s*[-+*/]?=(?!=)(.*)")
MEANT_TO_REST = re.compile(
    r"target|teacher|momentum|frozen|fixed|prior|(?<![a-z])(?:ema|ref|old)(?![a-z])"
)


class Branches(Check):
    SHEET = "cut_branches"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._idle: dict[int, tuple[int, set[int]]] = {}  # steps and parameters, by optimizer
        self._examined: set[int] = set()
        self._suspects: set[int] = set()
        self._accused: dict[str, dict[int, values.Print]] = {}

    def stepped(self, optimizer: Any, reached: set[int]) -> None:
        held = optimizers.parameters(optimizer)
        if not any(id(p) in reached for p in held):
            return
        idle = {id(p) for p in held if p.requires_grad and p.grad is None} - reached
        steps, earlier = self._idle.get(id(optimizer), (0, idle))
        idle = (idle & earlier) - self._examined
        self._idle[id(optimizer)] = steps + 1, idle
        if idle and steps + 1 >= IDLE_STEPS and not self.inspector.compiled:
            self._examined |= idle
            if not self.census.sharded and self.trace(frozenset(idle)):
                self._suspects |= idle

    def before(self, backward: Backward) -> None:
        self._acquit(backward.held, set(backward.reached))
        suspects = [p for key, p in backward.held.items() if key in self._suspects]
        suspects = [p for p in suspects if id(p) not in backward.reached]
        self._suspects = set()
        if suspects and backward.trail:
            for layer in self.census.covering(suspects):
                self._examine(layer, suspects, backward, backward.trail)

    def _examine(self, part: Layer, suspects: list[Any], backward: Backward, trail: Trail) -> None:
        if MEANT_TO_REST.search(f"{part.path} {part.kind}".lower()):
            return
        if not has_only(part, set(map(id, suspects))):
            return
        members = {id(layer.module) for layer in part.root.living() if is_within(layer, part)}
        calls = [call for call in trail.calls if call.module in members]
        outermost = min((call.depth for call in calls), default=0)
        applied = {backward.graph.layer_of(key)._sequence_nr() for key in backward.graph.leaves}
        used = {node._sequence_nr() for node in backward.graph.users}
        for call in (call for call in calls if call.depth == outermost and call.training):
            if cut := _cut_after(call, trail, used if call.depth else applied):
                own = [p for p in suspects if (o := self.census.owner(p)) and is_within(o, part)]
                key = part.path or part.kind
                self._accused[key] = values.fingerprints(values.witnesses(own))
                fact = {
                    "layer": part.record(),
                    "elements": sum(p.numel() for p in own),
                    "cut": own_place(cut),
                    "checkpointed": call.checkpointed and not call.with_gradients,
                }
                self.state(key, fact, ring=False)
                return

    def _acquit(self, held: dict[int, Any], reached: set[int]) -> None:
        """It may have been cut off for the first epochs only, or be updated by other means."""
        for key, prints in list(self._accused.items()):
            alive = [held[each] for each in prints if each in held]
            if reached & prints.keys() or (alive and not values.are_unchanged(prints, alive)):
                del self._accused[key]
                self.withdraw(key)

    def rest(self) -> None:
        super().rest()
        self._idle.clear()

    def end(self) -> None:
        held = (p for each in optimizers.living() for p in optimizers.parameters(each))
        self._acquit({id(p): p for p in held}, set())


def _cut_after(call: Call, trail: Trail, used: set[int]) -> Site | None:
    """Follow the call's result by name, from a cut to a line that made one of the `used` nodes."""
    if call.line is None or (first := trail.lines[call.line]).site is None:
        return None
    if not call.with_gradients:  # a reentrant checkpoint none of whose inputs needs a gradient
        return first.site if call.checkpointed and not _is_recorded(call, used) else None
    statements = _statements(trail, call.line)
    names: set[str] = set()
    cut = None
    for (site, start), (_, end) in zip(statements, [*statements[1:], (None, 2**62)], strict=True):
        text = linecache.getline(site.file, site.line).partition("#")[0] if site else ""
        assignment = ASSIGNED.match(text)
        targets = set(re.findall(r"\w+", assignment[1])) - {"self"} if assignment else set()
        read = set(re.findall(r"\w+", assignment[2] if assignment else text))
        if site != first.site and not names & read:
            names -= targets
            continue
        names |= targets or set(re.findall(r"(\w+)\.append\(", text))
        cut = cut or (site if CUT.search(text) else None)
        returned = call.depth and text.lstrip().startswith("return") and "," not in text
        if cut and (returned or any(start <= number < end for number in used)):
            return cut
    return None


def _is_recorded(call: Call, used: set[int]) -> bool:
    """A checkpoint's own node is made just before it runs its module."""
    return call.first - 1 in used


def _statements(trail: Trail, start: int) -> list[tuple[Site | None, int]]:
    """The lines that one frame ran from there on, each with the number of its first node."""
    found: list[tuple[Site | None, int]] = []
    for line in trail.lines[start:]:
        if line.frame == trail.lines[start].frame:
            if not found or found[-1][0] != line.site:
                found.append((line.site, line.number))
            if line.site is None:
                break
    return found
