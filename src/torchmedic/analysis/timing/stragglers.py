"""Finds the ranks that the others wait for in step after step, in a live run or in traces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean, median_low

from msgspec import Struct

from torchmedic.analysis.timing.rank_traces import MIN_TRACE_SECONDS, common_steps, exposed_time
from torchmedic.model.evidence import Evidence
from torchmedic.model.traces import ProfilerTrace
from torchmedic.probe.schema.replicas import LineTime, RankTiming, TimingWindow

MIN_WINDOWS = 2
# A lag below any of these is not worth a warning.
MIN_SHARE, MIN_STEP_SECONDS, MIN_SECONDS = 0.3, 0.010, 0.75
NOISE = 3.0  # divided by sqrt(stack samples): four standard errors of a difference of two shares
MIN_TRACE_LAG = 0.15  # of a step; lower than for a sampled run, because a trace misses nothing
MAX_STEP_RATIO = 1.25  # ranks that wait for each other take equally long over a step


class TraceLag(Struct, frozen=True):
    slow: list[ProfilerTrace]  # the slowest first
    others: list[ProfilerTrace]
    seconds: float  # what the others wait for the slowest in a step
    part: str  # where the slowest spends most of that


class LiveLag(Struct, frozen=True):
    """The slow ranks of a sampled run. All times are seconds per step."""

    slow: list[RankTiming]  # the slowest first
    others: list[RankTiming]
    step: float
    extra: float  # what the slowest rank spends on its own beyond what the others do
    line: LineTime | None  # where most of that goes
    line_seconds: float
    usual_line_seconds: float
    waiting: LineTime | None  # where the others wait


def live_lags(evidence: Evidence) -> Iterator[LiveLag]:
    launches: dict[tuple[str, int], list[RankTiming]] = defaultdict(list)
    for timing in evidence.of(RankTiming):
        whole = all(window.steps > 0 and window.seconds > 0 for window in timing.windows)
        if whole and timing.stack_samples > 0 and len(timing.windows) >= MIN_WINDOWS:
            launches[timing.launch, timing.world].append(timing)
    for timings in launches.values():
        if lag := _live_lag(timings):
            yield lag


def steps_of(timing: RankTiming) -> int:
    return sum(window.steps for window in timing.windows)


def _per_step(timing: RankTiming, seconds: Callable[[TimingWindow], float]) -> float:
    """Take the median over the windows, so that a single slow window does not count."""
    return median_low(seconds(window) / window.steps for window in timing.windows)


def _live_lag(timings: list[RankTiming]) -> LiveLag | None:
    # A host that waits for its device may do so on any line, so only loading is surely its own.
    on_device = any(timing.on_device for timing in timings)

    def own(window: TimingWindow) -> float:
        return window.loading + (0 if on_device else window.working)

    step = median_low(_per_step(timing, lambda window: window.seconds) for timing in timings)
    # The lower quartile, because most ranks may be slow.
    typical = sorted(_per_step(timing, own) for timing in timings)[len(timings) // 4]
    # Time spent waiting for a core is not the rank's fault.
    extras = [(_per_step(t, lambda w: own(w) - w.queued) - typical, t) for t in timings]
    slow = [
        timing
        for extra, timing in sorted(extras, key=lambda pair: -pair[0])
        if extra >= max(MIN_SHARE * step, MIN_STEP_SECONDS)
        and extra * timing.stack_samples**0.5 >= NOISE * step
        and extra * steps_of(timing) >= MIN_SECONDS
    ]
    if not slow or len(slow) == len(timings):
        return None
    slow_ids = set(map(id, slow))
    others = [timing for timing in timings if id(timing) not in slow_ids]
    extra = _per_step(slow[0], own) - typical
    waited = median_low(_per_step(timing, lambda s: s.waiting) for timing in others)
    if not on_device and waited < extra / 2:  # the ranks are not in lockstep
        return None
    lines = [line for line in slow[0].lines if line.doing != "waiting"]
    lines = [line for line in lines if line.doing == "loading" or not on_device]
    line = max(lines, key=lambda at: _time_on(at, slow[0]) - _time_on(at, others[0]), default=None)
    return LiveLag(
        slow=slow,
        others=others,
        step=step,
        extra=min(extra, step),
        line=line,
        line_seconds=_time_on(line, slow[0]),
        usual_line_seconds=median_low(_time_on(line, timing) for timing in others),
        waiting=next((line for line in others[0].lines if line.doing == "waiting"), None),
    )


def _time_on(line: LineTime | None, timing: RankTiming) -> float:
    same = (s for s in timing.lines if line and (s.doing, s.frame) == (line.doing, line.frame))
    return sum(spent.seconds for spent in same) / steps_of(timing)


def trace_lag(job: list[ProfilerTrace]) -> TraceLag | None:
    """Find the ranks that arrive last. They wait least, so their collectives are the shortest."""
    job = [trace for trace in job if trace.complete and trace.marked]
    if len(job) < 2:
        return None
    rows = common_steps(job)
    waits = [list(map(exposed_time, row)) for row in rows]
    lengths = [median_low(step.seconds for step in row) for row in rows]
    if max(lengths) > MAX_STEP_RATIO * min(lengths):
        return None
    # The upper quartile, because most ranks may be slow.
    usual = [sorted(ranks)[-1 - len(job) // 4] for ranks in zip(*waits, strict=True)]
    leads = [median_low(a - b for a, b in zip(usual, row, strict=True)) for row in waits]
    least = max(MIN_TRACE_LAG * min(lengths), MIN_TRACE_SECONDS)
    order = sorted(range(len(job)), key=lambda index: -leads[index])
    slow = [job[index] for index in order if leads[index] >= least]
    others = [trace for trace, lead in zip(job, leads, strict=True) if lead < least]
    if not slow or not others:
        return None
    parts = [name for name in slow[0].steps[0].parts if name != "communication"]
    part = max(parts, key=lambda name: slow[0].part(name) - mean_part(others, name))
    return TraceLag(slow, others, leads[order[0]], part)


def mean_part(traces: list[ProfilerTrace], name: str) -> float:
    return fmean(trace.part(name) for trace in traces)
