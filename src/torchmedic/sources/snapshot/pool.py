"""Follows the allocator's segments through a trace, and describes them at an out-of-memory."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter

from torchmedic.model.snapshots import FailedAllocation, Pool
from torchmedic.probe.schema.base import Frame
from torchmedic.sources.allocations import largest
from torchmedic.sources.snapshot.format import ALIVE, DeviceData
from torchmedic.sources.snapshot.lifetimes import BEFORE, Lifetime
from torchmedic.sources.snapshot.stacks import StackReader

_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
MAX_HOLDERS = 5


def allocated_before_each(blocks: list[Lifetime], length: int) -> list[int]:
    """Returns the allocated bytes before each entry of the trace, and at its end."""
    changes = [0] * (length + 2)
    for block in blocks:
        changes[block.start - BEFORE] += block.size
        changes[block.end + 1] -= block.size
    return list(itertools.accumulate(changes))[: length + 1]


def reserved_before_each(device: DeviceData) -> list[int]:
    """Returns the reserved bytes likewise, counted backwards: a trace may lack its start."""
    changes = (-_SIGNS.get(entry.action, 0) * entry.size for entry in reversed(device.trace))
    final = sum(segment.total_size for segment in device.segments)
    return list(itertools.accumulate(changes, initial=final))[::-1]


def pool_of(device: DeviceData, stacks: StackReader, ends: list[int], allocated: list[int]) -> Pool:
    reserved = reserved_before_each(device)
    requests: Counter[Frame | None] = Counter()
    for at in range(ends[0] if ends else len(device.trace), len(device.trace)):
        entry = device.trace[at]
        if entry.action == "segment_alloc" and reserved[at] - allocated[at] >= entry.size:
            requests[stacks.read(entry.frames).frame] += 1
    pinned = (s for s in device.segments if any(block.state == ALIVE for block in s.blocks))
    return Pool(
        device=device.name,
        peak_reserved=max(reserved),
        peak_allocated=max(allocated),
        reserved=reserved[-1],
        split_free=sum(b.size for s in pinned for b in s.blocks if b.state == "inactive"),
        needless=requests.total(),
        frame=next((frame for frame, _ in requests.most_common() if frame), None),
        expandable=_is_expandable(device),
        traced=any(entry.action == "alloc" for entry in device.trace),
    )


def failed_allocation(
    at: int, device: DeviceData, stacks: StackReader, blocks: list[Lifetime], ends: list[int]
) -> FailedAllocation:
    entry, alive = device.trace[at], [block for block in blocks if block.is_alive(at)]
    stack = stacks.read(entry.frames)
    categories: Counter[str] = Counter()
    for block in alive:
        categories[block.label.category] += block.size
    located = ((block.size, block.label) for block in alive if block.label.site)
    return FailedAllocation(
        device=device.name,
        request=entry.size,
        device_free=entry.device_free,
        reserved=max(reserved_before_each(device)[at], categories.total()),
        allocated=categories.total(),
        largest_gap=None if _is_expandable(device) else _largest_gap(at, device, alive),
        frame=stack.frame,
        phase=stack.phase,
        categories=dict(categories),
        holders=largest(located, MAX_HOLDERS),
        expandable=_is_expandable(device),
        steps_after=len(ends) - bisect.bisect_right(ends, at + 1),
    )


def _is_expandable(device: DeviceData) -> bool:
    return any(segment.is_expandable for segment in device.segments)


def _largest_gap(at: int, device: DeviceData, alive: list[Lifetime]) -> int:
    segments = {segment.address: segment.total_size for segment in device.segments}
    for entry in reversed(device.trace[at:]):
        if entry.action == "segment_alloc":
            segments.pop(entry.addr, None)
        elif entry.action == "segment_free":
            segments[entry.addr] = entry.size
    blocks = sorted((block.address, block.size) for block in alive)
    gap = following = 0
    for start, size in sorted(segments.items()):
        reached = start
        while following < len(blocks) and blocks[following][0] < start + size:
            address, length = blocks[following]
            gap, reached = max(gap, address - reached), max(reached, address + length)
            following += 1
        gap = max(gap, start + size - reached)
    return gap
