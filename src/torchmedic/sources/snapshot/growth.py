"""Finds the lines whose blocks outlive the steps that made them."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

from torchmedic.model.grouping import grouped
from torchmedic.model.snapshots import Accumulation
from torchmedic.sources.allocations import largest
from torchmedic.sources.snapshot.lifetimes import Lifetime

MIN_STEPS = 3
MIN_KEPT_SHARE = 0.5  # of the steps; with two optimizers only every other one has the line
MAX_LINES = 50


def accumulations(
    device: str, blocks: list[Lifetime], ends: list[int], allocated: list[int], until: int
) -> Iterator[Accumulation]:
    """Yields the lines that keep blocks in most steps, up to the trace index `until`."""
    # The first step allocates lasting state, and the last one's blocks are still in use.
    ends = [end for end in ends if end <= until][:-1]
    steps = len(ends) - 1
    if steps < MIN_STEPS:
        return
    levels = [allocated[end] for end in ends]
    # A buffer that has filled up stops rising, though its blocks live on.
    if levels[-1] <= levels[0] or levels[-1] <= levels[-1 - max(steps // 3, 2)]:
        return
    by_line = grouped((b for b in blocks if b.is_alive(until)), lambda block: block.stack.frame)
    rise = (levels[-1] - levels[0]) / steps
    found = []
    for frame, alive in by_line.items():
        kept = [block for block in alive if ends[0] <= block.start < ends[-1]]
        kept_in = {bisect.bisect_right(ends, block.start) for block in kept}
        if len(kept_in) >= max(MIN_STEPS, MIN_KEPT_SHARE * steps):
            sizes = ((block.size, kept[0].label) for block in (alive if frame else kept))
            found.append(
                Accumulation(
                    device=device,
                    held=largest(sizes)[0],
                    frame=frame,
                    caller=kept[0].stack.caller,
                    step_bytes=sum(block.size for block in kept) / steps,
                    steps=steps,
                    steps_kept=len(kept_in),
                    total_step_bytes=rise,
                )
            )
    # Where older blocks were freed as these were made, it is a queue and no leak.
    if rise >= MIN_KEPT_SHARE * sum(each.step_bytes for each in found):
        yield from sorted(found, key=lambda each: -each.step_bytes)[:MAX_LINES]
