"""Each block's life in a device's trace, what it was for, and where the steps end."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from torchmedic.model.profiled import Label
from torchmedic.model.usage import site_of
from torchmedic.sources.allocations import UNKNOWN
from torchmedic.sources.snapshot.format import ALIVE, ROUNDING, Device
from torchmedic.sources.snapshot.stacks import Stack, Stacks

BEFORE = -1  # a block's birth, if the trace does not reach back to it
FREES = ("free_requested", "free_completed", "free")
UNRECORDED = "allocated before the recording"
REPLACED = "allocated before the recording, freed by the optimizer"
_CATEGORIES = {"forward": "activations", "loading": "parameters", "inputs": "inputs"}


@dataclass(slots=True)
class Life:
    address: int
    size: int
    born: int  # a position in the trace
    died: int  # the trace's length, if it outlived it
    stack: Stack
    freed_in: str = ""  # the phase; only read for a block without a stack
    label: Label = UNKNOWN

    def is_alive(self, at: int) -> bool:
        """Just before that entry."""
        return self.born < at <= self.died


def lives_of(device: Device, stacks: Stacks) -> list[Life]:
    end = len(device.trace)
    lives: list[Life] = []
    latest: dict[int, Life] = {}
    for at, entry in enumerate(device.trace):
        size = -(-entry.size // ROUNDING) * ROUNDING
        life = latest.get(entry.addr)
        if entry.action == "alloc":
            if life:
                life.died = min(life.died, at)
            life = latest[entry.addr] = Life(entry.addr, size, at, end, stacks.read(entry.frames))
            lives.append(life)
        elif entry.action in FREES and life is None:
            phase = stacks.read(entry.frames).phase
            life = latest[entry.addr] = Life(entry.addr, size, BEFORE, at, Stack(), phase)
            lives.append(life)
        elif entry.action in FREES and life:
            life.died = min(life.died, at)
    for block in (block for segment in device.segments for block in segment.blocks):
        life = latest.get(block.address)
        if block.state == ALIVE and life is None:
            lives.append(Life(block.address, block.size, BEFORE, end, stacks.read(block.frames)))
        elif block.state == ALIVE and life and life.died == end:
            life.size = block.size  # the trace has the request, and the block may be larger
    return lives


def step_ends(device: Device, lives: list[Life]) -> list[int]:
    """Positions in the trace: after each optimizer step, or else after each backward pass."""
    times = [entry.time_us or 0 for entry in device.trace]
    marked = (
        each.time_us
        for each in device.annotations
        if each.stage == "END" and each.name.startswith("Optimizer.step")
    )
    ends = {bisect.bisect_right(times, time) for time in marked if times and times[0] <= time}
    return (
        sorted(ends)
        if ends and times[-1]
        else _ends(lives, "optimizer") or _ends(lives, "backward")
    )


def _ends(lives: list[Life], phase: str) -> list[int]:
    ends, last = [], None
    for life in lives:
        if life.born != BEFORE and life.stack.phase == phase:
            last = life.born
        elif life.born != BEFORE and life.stack.phase == "forward" and last is not None:
            ends.append(last + 1)
            last = None
    return ends + ([] if last is None else [last + 1])


def label(lives: list[Life], ends: list[int], length: int) -> None:
    """A stack says where a block was made. How long it lived tells state from a temporary."""
    updates = [life.born for life in lives if life.stack.phase == "optimizer" and life.born >= 0]
    forwards = [life.born for life in lives if life.stack.phase == "forward" and life.born >= 0]
    labels: dict[tuple[str, Stack, str], Label] = {}
    for life in lives:
        phase = life.stack.phase
        category, name = _CATEGORIES.get(phase, "other"), life.stack.operator
        if phase == "backward":
            due = min(_next(updates, life.born, length), _next(ends, life.born, length))
            category = "gradients" if life.died >= due else "other"
            name = (
                "backward pass" if category == "gradients" else "temporaries of the backward pass"
            )
        elif phase == "optimizer":
            lasts = life.born == BEFORE or life.died >= _next(forwards, life.born, length)
            category = "optimizer" if lasts else "other"
        elif phase == "workspace":
            name = "cuBLAS workspace"
        elif life.born == BEFORE and life.stack == Stack():
            category = "gradients" if life.freed_in == "zero_grad" else "other"
            name = REPLACED if life.freed_in == "optimizer" else UNRECORDED
        key = category, life.stack, name
        if key not in labels:
            frame = life.stack.frame
            labels[key] = Label(category, name, None, site_of(frame) if frame else None)
        life.label = labels[key]


def _next(positions: list[int], after: int, default: int) -> int:
    at = bisect.bisect_right(positions, after)
    return positions[at] if at < len(positions) else default
