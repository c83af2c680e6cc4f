"""Says what the host was doing during long GPU pauses that no rule explains."""

from __future__ import annotations

import heapq
from collections import defaultdict

from torchmedic.model import wording
from torchmedic.sources.trace.gpu import MAX_LAUNCH_GAP, GpuActivity
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.span_arrays import Span, SpanUnion
from torchmedic.sources.trace.tables import NONE

MIN_SHARE = 0.4  # of the time; a reader who sees that much idle time and no finding asks why
MAX_PAUSES, SAMPLES = 200, 5  # the longest pauses are sampled at so many moments each
MIN_MAIN_SHARE = 0.5


def unexplained_pauses(gpu: GpuActivity, window: Span) -> str | None:
    host = gpu.host
    if window[1] <= window[0]:
        return None
    if gpu.busy.within(*window) >= (1 - MIN_SHARE) * (window[1] - window[0]):
        return None
    known = SpanUnion(gpu.busy, host.loading, host.compiling, host.collectives)
    idle = SpanUnion([window]).without(known)
    pauses = [(end - start, start) for start, end in idle if end - start > MAX_LAUNCH_GAP]
    share = sum(length for length, _ in pauses) / (window[1] - window[0])
    if share < MIN_SHARE:
        return None
    activities: dict[str, float] = defaultdict(float)
    for length, start in heapq.nlargest(MAX_PAUSES, pauses):
        for sample in range(SAMPLES):
            activities[_activity_at(host, start + length * (sample + 0.5) / SAMPLES)] += length
    main = max(activities, key=activities.__getitem__)
    idles = f"the GPU is idle for {share:.0%} of the time in long pauses"
    if main and activities[main] >= MIN_MAIN_SHARE * sum(activities.values()):
        return f"{idles}, with the host mostly in {main}"
    hint = "" if host.tables.functions else "; `with_stack=True` would show what the host does"
    return f"{idles} that have no one cause{hint}" if main else f"{idles} outside operators{hint}"


def _activity_at(host: HostActivity, moment: float) -> str:
    for thread in reversed(host.working):  # the main thread only waits while autograd's works
        index = host.operator_at(thread, moment)
        name = "" if index == NONE else host.tables.names[thread.operators.tags[index]]
        computes = index != NONE and host.computes[thread.operators.tags[index]]
        if not computes and (caller := host.caller_at(thread, moment)):
            return f"`{caller.frame.function}` in {caller.frame.file}"
        if name:
            return f"`{wording.shortened(name, 80)}`"
    return ""
