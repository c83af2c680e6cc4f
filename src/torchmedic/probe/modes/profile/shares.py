"""Shares the timed steps out among the lines and modules that the recorded steps went through."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...core.own_code import Site, frame_at
from .clock import BACKWARD, OTHER, PHASES
from .recording import Recording
from .tracer import Where

MAX_EVENT_SECONDS = 2e-5  # what tracing a call or a line, and its operators, can cost
MIN_KEPT = 0.01  # of a line's recorded time
# If the timed steps spent far longer outside the phases, they did what no recorded step did:
# they saved or logged. That time is on no line.
MAX_STRETCHED = 1.5
MAX_LINES, MAX_MODULES = 300, 300

Step = dict[str, float]


def timing(
    steps: list[Step], recording: Recording | None, moved: dict[int, str], backward: dict[int, int]
) -> dict[str, Any]:
    """`model.usage.Timing`."""
    mean = _mean(steps)
    spent = _without_overhead(recording, mean) if recording else {}
    away: dict[str, float] = defaultdict(float)  # shares of "other"
    for where in [where for where in spent if where.phase == OTHER and where.line in moved]:
        seconds, there = spent.pop(where), where._replace(phase=moved[where.line])
        spent[there] = spent.get(there, 0) + seconds
        away[there.phase] += seconds / (mean[OTHER] or 1)
    away[OTHER] = -sum(away.values())
    steps = [{p: max(step[p] + away[p] * step[OTHER], 0) for p in PHASES} for step in steps]
    whole = sum(mean.values())
    time: dict[str, Any] = {
        "step_seconds": whole,
        "shares": {phase: seconds / whole for phase, seconds in _mean(steps).items()},
        "steps": len(steps),
    }
    if recording and spent:
        time["lines"] = _lines(recording, spent)
        time["modules"] = _modules(recording, spent, backward, mean[BACKWARD])
    return {"time": time, "by_step": steps}


def _mean(steps: list[Step]) -> Step:
    return {phase: sum(step[phase] for step in steps) / len(steps) for phase in PHASES}


def _without_overhead(recording: Recording, mean: Step) -> dict[Where, float]:
    """What a phase took longer under the tracer is taken off by the events traced, not by time.

    So a line that sleeps keeps its seconds, and one that makes a thousand calls does not gain any.
    """
    steps = max(len(recording.bounds) - 1, 1)
    spent: dict[Where, float] = {}
    for phase, timed in mean.items():
        seen = {
            Where(*where): (nanoseconds / 1e9 / steps, events / steps)
            for where, (nanoseconds, events) in recording.totals.items()
            if where[0] == phase and not where[-1]
        }
        cost = _cost_of_event(list(seen.values()), timed)
        left = {where: _less(*figures, cost) for where, figures in seen.items()}
        scale = timed / (sum(left.values()) or 1)
        scale = min(scale, MAX_STRETCHED) if phase == OTHER else scale
        spent.update({where: seconds * scale for where, seconds in left.items()})
    return spent


def _less(seconds: float, events: float, cost: float) -> float:
    return max(seconds - cost * events, seconds * MIN_KEPT)


def _cost_of_event(seen: list[tuple[float, float]], timed: float) -> float:
    """The one at which the recorded seconds come down to the timed ones."""
    low, high = 0.0, MAX_EVENT_SECONDS
    for _ in range(20):
        cost = (low + high) / 2
        is_over = sum(_less(*figures, cost) for figures in seen) > timed
        low, high = (cost, high) if is_over else (low, cost)
    return low


def _lines(recording: Recording, spent: dict[Where, float]) -> list[dict[str, Any]]:
    by_line: dict[tuple[int, str], float] = defaultdict(float)
    for where, seconds in spent.items():
        if where.line and seconds:
            by_line[where.line, where.phase] += seconds
    chains = recording.tracer.lines.chains
    return [
        {"seconds": seconds, "name": phase, "stack": [frame_at(Site(*at)) for at in chains[line]]}
        for (line, phase), seconds in sorted(by_line.items(), key=lambda x: -x[1])[:MAX_LINES]
    ]


def _modules(
    recording: Recording, spent: dict[Where, float], backward: dict[int, int], timed: float
) -> list[dict[str, Any]]:
    """Each with the part of the backward pass that its operators gave rise to."""
    recorded = sum(total[0] for where, total in recording.totals.items() if where[0] == BACKWARD)
    scale = timed / max(recorded, sum(backward.values()), 1)
    forward = ((where.module, s) for where, s in spent.items() if where.phase != BACKWARD)
    chains = recording.tracer.modules.chains
    by_module: dict[str, float] = defaultdict(float)
    for chain, seconds in (*forward, *((chain, ns * scale) for chain, ns in backward.items())):
        for name in dict.fromkeys(chains[chain]):
            by_module[name] += seconds
    calls: dict[str, float] = defaultdict(float)
    for chain, count in recording.calls.items():
        calls[chains[chain][-1]] += count / (len(recording.bounds) - 1)
    dearest = sorted(by_module.items(), key=lambda pair: -pair[1])[:MAX_MODULES]
    whole = {chain[0] for chain in chains if len(chain) > 1}  # `named_modules()` calls it ""
    title = whole.pop() if len(whole) == 1 and whole <= recording.titles else None
    return [
        {"seconds": seconds, "name": "" if name == title else name, "calls": calls[name]}
        for name, seconds in dearest
    ]
