"""Works out each block's lifetime and category in a device's trace, and where the steps end."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from torchmedic.probe.schema.profile import source_line_of
from torchmedic.sources.allocations import UNKNOWN, Label
from torchmedic.sources.snapshot.format import ALIVE, ROUNDING, DeviceData
from torchmedic.sources.snapshot.stacks import BlockStack, StackReader

BEFORE = -1  # the start of a block that was allocated before the trace began
FREES = ("free_requested", "free_completed", "free")
UNRECORDED = "allocated before the recording"
REPLACED = "allocated before the recording, freed by the optimizer"
_CATEGORIES = {"forward": "activations", "loading": "parameters", "inputs": "inputs"}


@dataclass(slots=True)
class Lifetime:
    address: int
    size: int
    start: int  # the index of its allocation in the trace
    end: int  # the index of its free, or the trace's length
    stack: BlockStack
    freed_in: str = ""  # the phase; only read for a block without a stack
    label: Label = UNKNOWN

    def is_alive(self, at: int) -> bool:
        """Whether the block is allocated just before that entry."""
        return self.start < at <= self.end


def lifetimes_of(device: DeviceData, stacks: StackReader) -> list[Lifetime]:
    end = len(device.trace)
    blocks: list[Lifetime] = []
    latest: dict[int, Lifetime] = {}
    for at, entry in enumerate(device.trace):
        size = -(-entry.size // ROUNDING) * ROUNDING
        block = latest.get(entry.addr)
        if entry.action == "alloc":
            if block:
                block.end = min(block.end, at)
            stack = stacks.read(entry.frames)
            block = latest[entry.addr] = Lifetime(entry.addr, size, at, end, stack)
            blocks.append(block)
        elif entry.action in FREES and block is None:
            phase = stacks.read(entry.frames).phase
            block = latest[entry.addr] = Lifetime(entry.addr, size, BEFORE, at, BlockStack(), phase)
            blocks.append(block)
        elif entry.action in FREES and block:
            block.end = min(block.end, at)
    for final in (each for segment in device.segments for each in segment.blocks):
        block = latest.get(final.address)
        if final.state == ALIVE and block is None:
            stack = stacks.read(final.frames)
            blocks.append(Lifetime(final.address, final.size, BEFORE, end, stack))
        elif final.state == ALIVE and block and block.end == end:
            block.size = final.size  # the trace has the request, and the block may be larger
    return blocks


def step_ends(device: DeviceData, blocks: list[Lifetime]) -> list[int]:
    """Returns the trace index after each optimizer step, or else after each backward pass."""
    times = [entry.time_us or 0 for entry in device.trace]
    marked = (
        each.time_us
        for each in device.annotations
        if each.stage == "END" and each.name.startswith("Optimizer.step")
    )
    ends = {bisect.bisect_right(times, time) for time in marked if times and times[0] <= time}
    if ends and times[-1]:
        return sorted(ends)
    return _ends(blocks, "optimizer") or _ends(blocks, "backward")


def _ends(blocks: list[Lifetime], phase: str) -> list[int]:
    ends, last = [], None
    for block in blocks:
        if block.start != BEFORE and block.stack.phase == phase:
            last = block.start
        elif block.start != BEFORE and block.stack.phase == "forward" and last is not None:
            ends.append(last + 1)
            last = None
    return ends + ([] if last is None else [last + 1])


def label_blocks(blocks: list[Lifetime], ends: list[int], length: int) -> None:
    """Labels the blocks by their stacks. A lifetime tells lasting state from a temporary."""
    updates = [b.start for b in blocks if b.stack.phase == "optimizer" and b.start != BEFORE]
    forwards = [b.start for b in blocks if b.stack.phase == "forward" and b.start != BEFORE]
    labels: dict[tuple[str, BlockStack, str], Label] = {}
    for block in blocks:
        phase = block.stack.phase
        category, name = _CATEGORIES.get(phase, "other"), block.stack.operator
        if phase == "backward":
            deadline = min(_next(updates, block.start, length), _next(ends, block.start, length))
            category, name = "gradients", "backward pass"
            if block.end < deadline:
                category, name = "other", "temporaries of the backward pass"
        elif phase == "optimizer":
            is_state = block.start == BEFORE or block.end >= _next(forwards, block.start, length)
            category = "optimizer" if is_state else "other"
        elif phase == "workspace":
            name = "cuBLAS workspace"
        elif block.start == BEFORE and block.stack == BlockStack():
            category = "gradients" if block.freed_in == "zero_grad" else "other"
            name = REPLACED if block.freed_in == "optimizer" else UNRECORDED
        key = category, block.stack, name
        if key not in labels:
            frame = block.stack.frame
            labels[key] = Label(category, name, None, source_line_of(frame) if frame else None)
        block.label = labels[key]


def _next(positions: list[int], after: int, default: int) -> int:
    at = bisect.bisect_right(positions, after)
    return positions[at] if at < len(positions) else default
