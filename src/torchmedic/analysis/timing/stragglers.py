"""Finds the ranks that the others wait for in step after step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median_low

from msgspec import Struct

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.replicas import LineTime, RankTiming, TimingWindow

FEWEST_STRETCHES = 2
# Less than any of these is not worth a warning.
MIN_SHARE, MIN_STEP_SECONDS, MIN_SECONDS = 0.3, 0.010, 0.75
NOISE = 3.0  # over the root of the looks: four standard errors of a difference of two shares


class Lag(Struct, frozen=True):
    """All times are seconds of one step."""

    slow: list[RankTiming]  # the slowest first
    others: list[RankTiming]
    step: float
    extra: float  # what the slowest rank spends on its own beyond what the others do
    line: LineTime | None  # where most of that goes
    line_seconds: float
    usual_line_seconds: float
    waiting: LineTime | None  # where the others wait


def lags(evidence: Evidence) -> Iterator[Lag]:
    launches: dict[tuple[str, int], list[RankTiming]] = defaultdict(list)
    for pace in evidence.of(RankTiming):
        whole = pace.looks > 0 and all(s.steps > 0 and s.seconds > 0 for s in pace.stretches)
        if whole and len(pace.stretches) >= FEWEST_STRETCHES:
            launches[pace.launch, pace.world].append(pace)
    for paces in launches.values():
        if lag := _lag(paces):
            yield lag


def steps_of(pace: RankTiming) -> int:
    return sum(stretch.steps for stretch in pace.stretches)


def _usual(pace: RankTiming, seconds: Callable[[TimingWindow], float]) -> float:
    """A median, so that one slow stretch accuses nobody."""
    return median_low(seconds(stretch) / stretch.steps for stretch in pace.stretches)


def _lag(paces: list[RankTiming]) -> Lag | None:
    # A host that waits for its device may do so on any line, so only loading is surely its own.
    on_device = any(pace.on_device for pace in paces)

    def own(stretch: TimingWindow) -> float:
        return stretch.loading + (0 if on_device else stretch.working)

    step = median_low(_usual(pace, lambda stretch: stretch.seconds) for pace in paces)
    typical = sorted(_usual(pace, own) for pace in paces)[len(paces) // 4]  # most may be slow
    # Time without a core is the machine's doing.
    extras = [(_usual(pace, lambda s: own(s) - s.queued) - typical, pace) for pace in paces]
    slow = [
        pace
        for extra, pace in sorted(extras, key=lambda pair: -pair[0])
        if extra >= max(MIN_SHARE * step, MIN_STEP_SECONDS)
        and extra * pace.looks**0.5 >= NOISE * step
        and extra * steps_of(pace) >= MIN_SECONDS
    ]
    if not slow or len(slow) == len(paces):
        return None
    accused = set(map(id, slow))
    others = [pace for pace in paces if id(pace) not in accused]
    extra = _usual(slow[0], own) - typical
    waited = median_low(_usual(pace, lambda s: s.waiting) for pace in others)
    if not on_device and waited < extra / 2:  # the ranks do not keep step
        return None
    lines = [line for line in slow[0].lines if line.doing != "waiting"]
    lines = [line for line in lines if line.doing == "loading" or not on_device]
    line = max(lines, key=lambda line: _at(line, slow[0]) - _at(line, others[0]), default=None)
    return Lag(
        slow=slow,
        others=others,
        step=step,
        extra=min(extra, step),
        line=line,
        line_seconds=_at(line, slow[0]),
        usual_line_seconds=median_low(_at(line, pace) for pace in others),
        waiting=next((line for line in others[0].lines if line.doing == "waiting"), None),
    )


def _at(line: LineTime | None, pace: RankTiming) -> float:
    same = (s for s in pace.lines if line and (s.doing, s.frame) == (line.doing, line.frame))
    return sum(spent.seconds for spent in same) / steps_of(pace)
