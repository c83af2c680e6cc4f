"""Shares the timed steps' seconds out among the lines and modules of the recorded steps."""

from __future__ import annotations

from collections import defaultdict

from ...core.own_code import Site
from ...schema.profile import PHASES, Time, TimeSpent, Timing
from .allocation_log import source_line
from .line_tracer import Position
from .phase_clock import BACKWARD, OTHER
from .recording import Recording

MAX_EVENT_SECONDS = 2e-5  # what tracing a call or a line, and its operators, can cost
MIN_KEPT = 0.01  # of a line's recorded time
# If the timed steps spent far longer outside the phases, they did what no recorded step did:
# they saved or logged. That time is on no line.
MAX_OTHER_SCALE = 1.5
MAX_LINES, MAX_MODULES = 300, 300

StepSeconds = dict[str, float]  # by phase


def timing(
    steps: list[StepSeconds],
    recording: Recording | None,
    phase_of_line: dict[int, str],
    backward: dict[int, int],
) -> Timing:
    mean = _mean(steps)
    spent = _without_overhead(recording, mean) if recording else {}
    shifted: dict[str, float] = defaultdict(float)  # shares of "other"
    for where in [where for where in spent if where.phase == OTHER and where.line in phase_of_line]:
        seconds, there = spent.pop(where), where._replace(phase=phase_of_line[where.line])
        spent[there] = spent.get(there, 0) + seconds
        shifted[there.phase] += seconds / (mean[OTHER] or 1)
    shifted[OTHER] = -sum(shifted.values())
    steps = [{p: max(step[p] + shifted[p] * step[OTHER], 0) for p in PHASES} for step in steps]
    whole = sum(mean.values())
    time = Time(
        step_seconds=whole,
        shares={phase: seconds / whole for phase, seconds in _mean(steps).items()},
        steps=len(steps),
        lines=_lines(recording, spent) if recording and spent else (),
        modules=_modules(recording, spent, backward, mean[BACKWARD]) if recording and spent else (),
    )
    return Timing(time=time, by_step=tuple(steps))


def _mean(steps: list[StepSeconds]) -> StepSeconds:
    return {phase: sum(step[phase] for step in steps) / len(steps) for phase in PHASES}


def _without_overhead(recording: Recording, mean: StepSeconds) -> dict[Position, float]:
    """Take the tracer's overhead off each position by its number of events, and not by its time.

    So a line that sleeps keeps its seconds, and one that makes a thousand calls does not gain any.
    """
    steps = max(len(recording.bounds) - 1, 1)
    spent: dict[Position, float] = {}
    for phase, timed in mean.items():
        seen = {
            Position(*where): (nanoseconds / 1e9 / steps, events / steps)
            for where, (nanoseconds, events) in recording.totals.items()
            if where[0] == phase and not where[-1]
        }
        cost = _cost_of_event(list(seen.values()), timed)
        left = {where: _less_overhead(*figures, cost) for where, figures in seen.items()}
        scale = timed / (sum(left.values()) or 1)
        scale = min(scale, MAX_OTHER_SCALE) if phase == OTHER else scale
        spent.update({where: seconds * scale for where, seconds in left.items()})
    return spent


def _less_overhead(seconds: float, events: float, cost: float) -> float:
    return max(seconds - cost * events, seconds * MIN_KEPT)


def _cost_of_event(seen: list[tuple[float, float]], timed: float) -> float:
    """Find the cost at which the recorded seconds come down to the timed ones."""
    low, high = 0.0, MAX_EVENT_SECONDS
    for _ in range(20):
        cost = (low + high) / 2
        is_over = sum(_less_overhead(*figures, cost) for figures in seen) > timed
        low, high = (cost, high) if is_over else (low, cost)
    return low


def _lines(recording: Recording, spent: dict[Position, float]) -> tuple[TimeSpent, ...]:
    by_line: dict[tuple[int, str], float] = defaultdict(float)
    for where, seconds in spent.items():
        if where.line and seconds:
            by_line[where.line, where.phase] += seconds
    chains = recording.tracer.lines.chains
    return tuple(
        TimeSpent(seconds=s, name=phase, stack=tuple(source_line(Site(*at)) for at in chains[line]))
        for (line, phase), s in sorted(by_line.items(), key=lambda pair: -pair[1])[:MAX_LINES]
    )


def _modules(
    recording: Recording, spent: dict[Position, float], backward: dict[int, int], timed: float
) -> tuple[TimeSpent, ...]:
    """A module's time includes the part of the backward pass that its operators gave rise to."""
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
    slowest = sorted(by_module.items(), key=lambda pair: -pair[1])[:MAX_MODULES]
    whole = {chain[0] for chain in chains if len(chain) > 1}  # `named_modules()` calls it ""
    title = whole.pop() if len(whole) == 1 and whole <= recording.module_kinds else None
    return tuple(
        TimeSpent(seconds=seconds, name="" if name == title else name, calls=calls[name])
        for name, seconds in slowest
    )
