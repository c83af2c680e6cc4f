"""Turns a trace's bytes into facts, with a gap for whatever the trace cannot show."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Fact, Origin, as_ranks
from torchmedic.sources.folders import rank_in
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.trace import memory
from torchmedic.sources.trace.events import TraceHeader
from torchmedic.sources.trace.gpu import GpuActivity
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import Role
from torchmedic.sources.trace.pauses import unexplained_pauses
from torchmedic.sources.trace.steps import Steps, find_steps, whole_steps
from torchmedic.sources.trace.stream import EventStream
from torchmedic.sources.trace.tables import EventTables
from torchmedic.sources.trace.timing import measure
from torchmedic.sources.unreadable import NotALog

MAX_LOST = 0.1  # of the kernels; a few are always still queued when the profiler stops
MAX_UNACCOUNTED = 0.1  # of the time
PROFILER_OWN_CALLS = 2  # it waits for the GPU as it starts and stops, whatever the job uses
MIN_EVENT_SHARE = 0.2  # of the host's events; whole traces skip some numbers too
NO_IDLE_WARNINGS = "its idle time is unreliable, and is not judged"


def evidence_of(chunks: Iterable[bytes], source: str, options: ReadOptions) -> Evidence:
    stream, tables = EventStream(chunks), EventTables(options.own_packages)
    for events in stream:
        tables.add(events)
    tables.finish()
    host = HostActivity(tables)
    steps = find_steps(host)
    gaps = []
    if stream.cut_short:
        read = wording.count(tables.events, "event")
        gaps.append(f"the trace is cut short; it was read as far as it goes ({read})")
    if stream.damaged:
        gaps.append(f"skipped {wording.count(stream.damaged, 'damaged event')}")
    facts = _timings(host, steps, stream, gaps) if steps else []
    if timeline := memory.timeline(host, steps, gaps):
        facts.append(timeline)
    if not facts:
        why = "cut short before" if stream.cut_short else "without"
        raise NotALog(f"{source}: a trace {why} any of PyTorch's operators or kernels")
    origin = Origin(source=source, ranks=_ranks(stream.header, source))
    facts = [replace(fact, origin=origin) for fact in facts]
    return Evidence(facts, [f"{source}: {gap}" for gap in gaps])


def _timings(host: HostActivity, steps: Steps, stream: EventStream, gaps: list[str]) -> list[Fact]:
    tables = host.tables
    gpu = GpuActivity(host) if tables.work_names else None
    complete = True
    if stream.cut_short or (gpu and gpu.lost_share > MAX_LOST):
        if gpu and not stream.cut_short:
            gaps.append(f"{gpu.lost_share:.0%} of the kernels that were launched are not in it")
        whole = whole_steps(host, gpu, steps)
        if whole is None and gpu and stream.cut_short and host.main.operators:
            gpu, whole = None, whole_steps(host, None, steps)  # the host's part comes first
        if whole and len(whole.numbers) < len(steps.numbers):
            gaps.append(f"only the complete steps {whole.numbers[0]}-{whole.numbers[-1]} were used")
        elif whole is None and gpu:
            gaps.append(NO_IDLE_WARNINGS)
        steps, complete = whole or steps, whole is not None
    elif 0 < tables.indexed < MIN_EVENT_SHARE * tables.last_index:
        complete = False
        gaps.append(f"most events were filtered out of it, so {NO_IDLE_WARNINGS}")
    measured = measure(host, gpu, steps, _device(stream.header, tables) if gpu else "cpu")
    if measured is None:
        return []
    timing, traced = measured
    if gpu and complete and (length := steps.marks[-1] - steps.marks[0]):
        window = steps.marks[0], steps.marks[-1]
        if (hidden := gpu.unaccounted.within(*window)) > MAX_UNACCOUNTED * length:
            complete = False
            gaps.append(
                f"for {hidden / length:.0%} of the time work was queued but none is shown to run "
                f"(kernels of CUDA graphs, or another process's), so {NO_IDLE_WARNINGS}"
            )
        elif pauses := unexplained_pauses(gpu, (gpu.edges(steps.marks)[0], window[1])):
            gaps.append(pauses)
            traced = replace(traced, paused=True)
    unseen = not gpu and _used_a_gpu(host, stream)
    if unseen:
        timing = replace(timing, time=replace(timing.time, device="host"))
        gaps.append("it lacks the GPU's activity, so its times are the host's")
    if not steps.marked:
        advice = "; call `prof.step()` under a `schedule`" * (not stream.cut_short)
        gaps.append(f"it marks no steps, so the whole trace counts as one step{advice}")
    if len({thread.process for thread in host.threads if thread.roles[Role.STEP]}) > 1:
        complete = False
        gaps.append("it merges several processes, whose GPUs count as one; give a file for each")
    world = stream.header.distributed.world_size
    return [timing, replace(traced, complete=complete, gpu_unseen=unseen, world=world)]


def _used_a_gpu(host: HostActivity, stream: EventStream) -> bool:
    return (
        bool(host.tables.work_names)
        or len(host.working) > 1  # autograd has a thread of its own only for a device
        or len(host.main.calls) > PROFILER_OWN_CALLS
        or any(kind for kind, _ in host.tables.allocations)
        or (stream.cut_short and bool(stream.header.devices))
    )


def _device(header: TraceHeader, tables: EventTables) -> str:
    named = {device.id: device.name for device in header.devices}
    kinds = sorted({named.get(number) or "GPU" for number in tables.devices})
    return (f"{len(tables.devices)} x " if len(tables.devices) > 1 else "") + ", ".join(kinds)


def _ranks(header: TraceHeader, source: str) -> tuple[int, ...]:
    rank, world = header.distributed.rank, header.distributed.world_size
    if world == 1:
        return ()
    return as_ranks(rank_in(source) if rank is None else rank)
