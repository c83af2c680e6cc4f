"""Finds the lines whose blocks outlive the steps that made them."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator

from torchmedic.model.snapshots import Accumulation
from torchmedic.probe.schema.base import Frame
from torchmedic.sources.allocations import largest
from torchmedic.sources.snapshot.lives import Life

MIN_STEPS = 3
KEEPING_SHARE = 0.5  # of the steps; with two optimizers only every other one has the line
MAX_LINES = 50


def accumulations(
    device: str, lives: list[Life], ends: list[int], allocated: list[int], until: int
) -> Iterator[Accumulation]:
    """The first step builds what stays, and the last one's blocks are still in use: both are
    left out. `until` is the end of the trace, or where it ran out of memory.
    """
    ends = [end for end in ends if end <= until][:-1]
    steps = len(ends) - 1
    if steps < MIN_STEPS:
        return
    levels = [allocated[end] for end in ends]
    # A buffer that has filled up stops rising, though its blocks live on.
    if levels[-1] <= levels[0] or levels[-1] <= levels[-1 - max(steps // 3, 2)]:
        return
    by_line: dict[Frame | None, list[Life]] = defaultdict(list)
    for life in lives:
        if life.is_alive(until):
            by_line[life.stack.frame].append(life)
    rise = (levels[-1] - levels[0]) / steps
    found = []
    for frame, alive in by_line.items():
        kept = [life for life in alive if ends[0] <= life.born < ends[-1]]
        keeping = {bisect.bisect_right(ends, life.born) for life in kept}
        if len(keeping) >= max(MIN_STEPS, KEEPING_SHARE * steps):
            blocks = ((life.size, kept[0].label) for life in (alive if frame else kept))
            found.append(
                Accumulation(
                    device=device,
                    held=largest(blocks)[0],
                    frame=frame,
                    caller=kept[0].stack.caller,
                    step_bytes=sum(life.size for life in kept) / steps,
                    steps=steps,
                    steps_kept=len(keeping),
                    total_step_bytes=rise,
                )
            )
    # Where older blocks were freed as these were made, it is a queue and no leak.
    if rise >= KEEPING_SHARE * sum(each.step_bytes for each in found):
        yield from sorted(found, key=lambda each: -each.step_bytes)[:MAX_LINES]
