"""Says what the host did while the GPU stood still for a reason that no rule knows."""

from __future__ import annotations

import heapq
from collections import defaultdict

from torchmedic.model import wording
from torchmedic.sources.trace.gpu import LONGEST_STARVATION, Gpu
from torchmedic.sources.trace.host import Host
from torchmedic.sources.trace.spans import Cover, Span
from torchmedic.sources.trace.tables import NONE

MIN_SHARE = 0.4  # of the time; a reader who sees that much idle time and no finding asks why
LONGEST_PAUSES, LOOKS = 200, 5  # how many are looked into, and at how many moments each
MOSTLY = 0.5


def unexplained_pauses(gpu: Gpu, window: Span) -> str | None:
    host = gpu.host
    if window[1] <= window[0]:
        return None
    if gpu.busy.within(*window) >= (1 - MIN_SHARE) * (window[1] - window[0]):
        return None
    known = Cover(gpu.busy, host.loading, host.compiling, host.collectives)
    idle = Cover([window]).without(known)
    pauses = [(end - start, start) for start, end in idle if end - start > LONGEST_STARVATION]
    share = sum(length for length, _ in pauses) / (window[1] - window[0])
    if share < MIN_SHARE:
        return None
    doing: dict[str, float] = defaultdict(float)
    for length, start in heapq.nlargest(LONGEST_PAUSES, pauses):
        for look in range(LOOKS):
            doing[_doing(host, start + length * (look + 0.5) / LOOKS)] += length
    most = max(doing, key=doing.__getitem__)
    idles = f"the GPU is idle for {share:.0%} of the time in long pauses"
    if most and doing[most] >= MOSTLY * sum(doing.values()):
        return f"{idles}, with the host mostly in {most}"
    hint = "" if host.tables.functions else "; `with_stack=True` would show what the host does"
    return f"{idles} that have no one cause{hint}" if most else f"{idles} outside operators{hint}"


def _doing(host: Host, moment: float) -> str:
    for thread in reversed(host.working):  # the main thread only waits while autograd's works
        index = host.operator_at(thread, moment)
        name = "" if index == NONE else host.tables.names[thread.operators.tags[index]]
        computes = index != NONE and host.computes[thread.operators.tags[index]]
        if not computes and (caller := host.caller_at(thread, moment)):
            return f"`{caller.frame.function}` in {caller.frame.file}"
        if name:
            return f"`{wording.shortened(name, 80)}`"
    return ""
