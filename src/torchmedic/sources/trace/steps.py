"""Finds the steps: by the profiler's marks, the optimizer, or the loader; else there is one."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from torchmedic.sources.trace.gpu import GpuActivity
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import Role, Work
from torchmedic.sources.trace.span_arrays import Span

EMPTY_SHARE = 0.25  # of the usual operators; the profiler opens a step after the last `step()`
MIN_COMPLETE_SHARE = 0.9  # of the fullest step's events; steps differ a little
MIN_BATCHES = 3  # after the first; the last fetch may only find that there is no more
MAX_START_OFFSET = 600e6  # microseconds; CUPTI stamps a kernel that it failed to time with 0


class Steps(NamedTuple):
    numbers: list[int]
    marks: list[float]  # on the host: where each step starts, and where the last one ends
    marked: bool = True

    @property
    def spans(self) -> list[Span]:
        return list(pairwise(self.marks))

    def keep(self, first: int, count: int) -> Steps:
        last = first + count
        return Steps(self.numbers[first:last], self.marks[first : last + 1], self.marked)

    def number_at(self, moment: float) -> int | None:
        index = bisect_right(self.marks, moment) - 1
        return self.numbers[index] if self.marked and 0 <= index < len(self.numbers) else None


def find_steps(host: HostActivity) -> Steps | None:
    return _marked(host) or _between_optimizer_steps(host) or _between_batches(host) or _whole(host)


def _marked(host: HostActivity) -> Steps | None:
    tracks = (thread.roles[Role.STEP] for thread in (host.main, *host.threads))
    track = max(tracks, key=len)
    if not track:
        return None
    numbers = [int(host.tables.names[name].partition("#")[2]) for name in track.tags]
    # A trace that adds up several cycles of a schedule has holes between them.
    cycles = groupby(range(len(numbers)), key=lambda index: numbers[index] - index)
    cycle = max((list(indices) for _, indices in cycles), key=len)
    marks = [*(track.starts[index] for index in cycle), track.ends[cycle[-1]]]
    steps = Steps([numbers[index] for index in cycle], marks)
    *earlier, last = _host_events(host, steps)
    lengths = [end - start for start, end in steps.spans]
    if earlier and last <= EMPTY_SHARE * median(earlier) and lengths[-1] < median(lengths[:-1]) / 2:
        return steps.keep(0, len(earlier))
    return steps


def _between_optimizer_steps(host: HostActivity) -> Steps | None:
    """Splits at the ends of optimizer steps. What precedes the first is set-up, and is left out."""
    track = host.main.roles[Role.OPTIMIZER]
    if len(track) < 2:
        return None
    # One optimizer may wrap another, and two that follow one backward pass share a step.
    backward = host.backward.starts
    ends = list(host.union(Role.OPTIMIZER, [host.main]).ends)
    if backward:
        passes = groupby(ends, key=lambda end: bisect_right(backward, end))
        ends = [max(together) for _, together in passes]
    return Steps(list(range(1, len(ends))), ends) if len(ends) > 1 else None


def _between_batches(host: HostActivity) -> Steps | None:
    """Splits an evaluation at its batches. The first waits for the workers, so is left out."""
    starts = list(host.loading.starts[1:])
    if len(starts) < MIN_BATCHES or host.main.roles[Role.OPTIMIZER]:
        return None
    return Steps(list(range(1, len(starts))), starts)


def _whole(host: HostActivity) -> Steps | None:
    tracks = [t for thread in host.threads for t in (thread.operators, thread.calls) if t]
    tracks = tracks or [track for track in host.tables.work.values() if track]
    if not tracks:
        return None
    end = max(max(track.ends) for track in tracks)
    firsts = [track.starts[bisect_right(track.starts, 0) % len(track)] for track in tracks]
    start = min(track.starts[0] for track in tracks)
    if start == 0 and min(firsts) > MAX_START_OFFSET:
        start = min(firsts)
    return Steps([0], [start, end], marked=bool(host.main.roles[Role.OPTIMIZER]))


def _host_events(host: HostActivity, steps: Steps) -> list[int]:
    return [host.main.operators.count(*span) + host.main.calls.count(*span) for span in steps.spans]


def whole_steps(host: HostActivity, gpu: GpuActivity | None, steps: Steps) -> Steps | None:
    """Returns the longest run of steps that seem complete, in a trace that lacks events.

    Kineto writes thread by thread and buffer by buffer, so a cut takes events from any step.
    """
    if gpu:
        compute = gpu.tracks[Work.COMPUTE].tags
        by_step = Counter(bisect_right(steps.marks, gpu.launched[work]) for work in compute)
        counts = [by_step[number + 1] for number in range(len(steps.numbers))]
    else:
        counts = [host.main.operators.count(*span) for span in steps.spans]
    full = MIN_COMPLETE_SHARE * max(counts)
    runs = groupby(range(len(counts)), key=lambda index: counts[index] >= full)
    longest = max((list(run) for is_full, run in runs if is_full), key=len)
    # One step alone has nothing to be compared with.
    return steps.keep(longest[0], len(longest)) if len(longest) > 1 else None
