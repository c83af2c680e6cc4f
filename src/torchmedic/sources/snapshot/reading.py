"""Turns a snapshot's bytes into each device's facts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from torchmedic.model.evidence import Evidence
from torchmedic.model.usage import MemoryTimeline
from torchmedic.probe.schema.base import Fact, Origin, as_ranks
from torchmedic.sources import allocations, folders, isolation
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.plain_pickle import RunsCode, load_plain
from torchmedic.sources.snapshot import growth, lifetimes, pool
from torchmedic.sources.snapshot.format import ALIVE, DeviceData, devices_in
from torchmedic.sources.snapshot.lifetimes import BEFORE, FREES, Lifetime
from torchmedic.sources.snapshot.stacks import BlockStack, StackReader
from torchmedic.sources.unreadable import NotALog, read_whole

MAX_SNAPSHOT_BYTES = 1 << 30  # loading one takes about ten times its size
MIN_STEPS = growth.MIN_STEPS + 2
MAX_STACKLESS_SHARE = 0.25  # of the peak
RECORD = "`torch.cuda.memory._record_memory_history()`"


def read_snapshot(chunks: Iterator[bytes], source: str, options: ReadOptions) -> Evidence:
    advice = "record it again with `max_entries=1_000_000`"
    data = read_whole(chunks, MAX_SNAPSHOT_BYTES, f"{source}: a CUDA memory snapshot", advice)
    what = f"{source}: not a readable CUDA memory snapshot"
    return isolation.call(_read, data, source, options.own_packages, what=what)


def _read(data: bytearray, source: str, own_packages: tuple[str, ...]) -> Evidence:
    devices = _loaded(data, source)
    if not devices:
        raise NotALog(f"{source}: a CUDA memory snapshot of a process that had allocated nothing")
    origin = Origin(source=source, ranks=as_ranks(folders.rank_in(source)))
    stacks = StackReader(own_packages)
    gaps: list[str] = []
    facts = [fact for device in devices for fact in _facts(device, stacks, gaps)]
    facts = [replace(fact, origin=origin) for fact in facts]
    return Evidence(facts, (f"{source}: {gap}" for gap in dict.fromkeys(gaps)))


def _loaded(data: bytearray, source: str) -> list[DeviceData]:
    try:
        return devices_in(load_plain(bytes(data)))
    except RunsCode:
        raise NotALog(
            f"{source}: refused: this pickle would run code when loaded, and a CUDA memory "
            "snapshot holds only plain data. Nothing was run; do not open it with `pickle.load`"
        ) from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise NotALog(f"{source}: not a readable CUDA memory snapshot: {error}") from None


def _facts(device: DeviceData, stacks: StackReader, gaps: list[str]) -> Iterator[Fact]:
    length = len(device.trace)
    blocks = lifetimes.lifetimes_of(device, stacks)
    ends = lifetimes.step_ends(device, blocks)
    lifetimes.label_blocks(blocks, ends, length)
    allocated = pool.allocated_before_each(blocks, length)
    gaps += _gaps(device, blocks, ends)
    timeline = _timeline(device, blocks, ends)
    stackless = sum(b.size for b in blocks if b.start == BEFORE and b.stack == BlockStack())
    if device.trace and stackless > MAX_STACKLESS_SHARE * timeline.memory.peak_bytes:
        gaps.append(f"the oldest blocks have no stack; call {RECORD} before building the model")
    yield timeline
    yield pool.pool_of(device, stacks, ends, allocated)
    until = length
    if ooms := [at for at, entry in enumerate(device.trace) if entry.action == "oom"]:
        failure = pool.failed_allocation(ooms[-1], device, stacks, blocks, ends)
        until = length if failure.steps_after else ooms[-1]
        yield failure
    if any(entry.action in FREES for entry in device.trace):
        yield from growth.accumulations(device.name, blocks, ends, allocated, until)


def _timeline(device: DeviceData, blocks: list[Lifetime], ends: list[int]) -> MemoryTimeline:
    trace = device.trace
    timed = bool(trace) and all(entry.time_us for entry in trace)
    first = trace[0].time_us or 0 if timed else 0
    moments = [((e.time_us or 0) - first) / 1e6 if timed else at for at, e in enumerate(trace)]
    changes = [(block.start, block.size, block) for block in blocks if block.start != BEFORE]
    changes += [(block.end, allocations.FREE, block) for block in blocks if block.end < len(trace)]
    changes.sort(key=lambda change: change[:2])
    final = (block for segment in device.segments for block in segment.blocks)
    return allocations.replay(
        [(moments[at], block.address, size, block.label) for at, size, block in changes],
        [(block.address, block.size, block.label) for block in blocks if block.start == BEFORE],
        device=device.name,
        timed=timed,
        start=0.0,
        step_starts=[moments[at] for at in (0, *ends[:-1]) if ends and at < len(trace)],
        reserved_bytes=sum(segment.total_size for segment in device.segments),
        allocated_bytes=sum(block.size for block in final if block.state == ALIVE),
    )


def _gaps(device: DeviceData, blocks: list[Lifetime], ends: list[int]) -> Iterator[str]:
    actions = {entry.action for entry in device.trace}
    if "alloc" not in actions:
        yield f"it has no history, so only the final state is shown; call {RECORD} first"
        return
    if actions.isdisjoint(FREES):
        yield "it records no frees, so its peak may be too high"
    elif len(ends) < MIN_STEPS:
        yield f"finding a leak needs {MIN_STEPS} training steps, and it has {len(ends)}"
    if not any(block.stack.frame for block in blocks):
        yield "no stack in it has a line of your own code"
