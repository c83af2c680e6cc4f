"""Picks the time and memory figures that stand for the whole job, with each rank's beneath them."""

from __future__ import annotations

from dataclasses import replace

from torchmedic.model.evidence import Evidence
from torchmedic.model.usage import Memory, MemoryTimeline
from torchmedic.probe.schema.profile import Time, Timing


def time_of(evidence: Evidence) -> Time | None:
    """Return the time of the slowest rank, which waits least. Each rank's first trace counts."""
    first = {fact.origin.rank: fact.time for fact in evidence.of(Timing)[::-1]}
    times = [replace(time, rank=rank) for rank, time in first.items()]
    if len(times) < 2:
        return times[0] if times else None
    times.sort(key=lambda time: time.rank or 0)
    slowest = min(times, key=lambda time: time.shares.get("communication", 0.0))
    brief = (replace(time, lines=time.lines[:10], modules=(), kernels=()) for time in times)
    return replace(slowest, ranks=tuple(brief))


def memory_of(evidence: Evidence) -> Memory | None:
    """Return the memory of the fullest device, since that is the one that runs out."""
    rising = sorted(evidence.of(MemoryTimeline), key=lambda fact: fact.memory.peak_bytes)
    highest = {(fact.origin.rank, fact.memory.device): fact.memory for fact in rising}
    found = [replace(memory, rank=rank) for (rank, _), memory in highest.items()]
    if len(found) < 2:
        return found[0] if found else None
    found.sort(key=lambda memory: memory.rank or 0)
    fullest = max(found, key=lambda memory: (memory.device != "cpu", memory.peak_bytes))
    return replace(fullest, ranks=tuple(replace(memory, largest=()) for memory in found))
