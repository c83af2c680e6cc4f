"""Finds where the host stopped until the GPU had caught up."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.model.traces import GpuWait, WaitKind
from torchmedic.sources.trace.gpu import GpuActivity
from torchmedic.sources.trace.names import BLOCKING_CALL, Work
from torchmedic.sources.trace.steps import Steps
from torchmedic.sources.trace.tables import NONE, TraceThread

MAX_WAITS = 10
MIN_LAUNCH_SHARE = 0.1  # a thread that launches less only prefetches, logs or watches
ROUND_TRIP = 200.0  # microseconds; reading one number from an idle GPU takes well under this
UPLOADS = ("aten::to", "aten::_to_copy", "aten::copy_")


class _Sync(NamedTuple):
    start: float
    end: float
    thread: TraceThread
    name: str
    kind: WaitKind


def find_waits(gpu: GpuActivity, steps: Steps) -> tuple[list[float], tuple[GpuWait, ...]]:
    """Returns the seconds of waiting in each step, and the calls that wait."""
    launches = Counter(gpu.launchers)
    min_launches = MIN_LAUNCH_SHARE * len(gpu.launchers)
    threads = [t for t in gpu.host.threads if t in gpu.host.working or launches[t] >= min_launches]
    copies = {
        gpu.tables.work_correlations[work]: gpu.tables.names[gpu.tables.work_names[work]]
        for work in gpu.tracks[Work.COPY].tags
    }
    syncs = [
        sync
        for thread in threads
        for sync in _syncs(gpu, thread, copies)
        if steps.marks[0] <= sync.start < steps.marks[-1]
    ]
    whole_device = [sync for sync in syncs if sync.name.endswith("DeviceSynchronize")]
    if len(whole_device) == 1 and whole_device[0].start > max(gpu.launched):
        syncs.remove(whole_device[0])  # the profiler's own, as it stops
    by_step = [0.0] * len(steps.numbers)
    for sync in syncs:
        by_step[bisect_right(steps.marks, sync.start) - 1] += _seconds(gpu, sync)
    return by_step, _grouped(gpu, syncs, len(steps.numbers))


def _seconds(gpu: GpuActivity, sync: _Sync) -> float:
    """Returns the wait for the GPU. A long call beside an idle GPU may only be starting CUDA."""
    busy = gpu.busy.within(sync.start, sync.end)
    return min(sync.end - sync.start, 2 * busy + ROUND_TRIP) / 1e6


def _syncs(gpu: GpuActivity, thread: TraceThread, copies: dict[int, str]) -> Iterator[_Sync]:
    """Yields one synchronisation for each operator, though `.item()` both copies and waits."""
    host, names, operators = gpu.host, gpu.tables.names, thread.operators
    blocking = {number for number in set(thread.call_names) if BLOCKING_CALL.search(names[number])}
    reach = uploaded = float("-inf")
    for start, end, call in thread.calls:
        name, copy = thread.call_names[call], copies.get(thread.correlations[call], "")
        if "HtoD" in copy:
            uploaded = start
        waits = "DtoD" not in copy if name in blocking else "DtoH" in copy and "Pageable" in copy
        if not waits or start < reach:
            continue
        index = host.operator_at(thread, (start + end) / 2)
        if names[name].endswith("Free"):
            sync = _Sync(start, end, thread, names[name], "free")
        elif index != NONE and host.computes[operators.tags[index]]:
            begun, operator = operators.starts[index], names[operators.tags[index]]
            kind: WaitKind = "upload" if uploaded >= begun and operator in UPLOADS else "read"
            sync = _Sync(begun, operators.ends[index], thread, operator, kind)
        else:
            kind = "upload" if "HtoD" in copy else "read" if copy else "explicit"
            sync = _Sync(start, end, thread, names[name], kind)
        reach = sync.end
        yield sync


def _grouped(gpu: GpuActivity, syncs: list[_Sync], steps: int) -> tuple[GpuWait, ...]:
    host = gpu.host
    groups: dict[tuple[str, WaitKind, object], list[_Sync]] = {}
    for sync in syncs:
        sites = host.contexts[host.context_at(sync.thread, (sync.start + sync.end) / 2)].sites
        groups.setdefault((sync.name, sync.kind, sites[-1:]), []).append(sync)
    waits = []
    for (name, kind, _), group in groups.items():
        longest = max(group, key=lambda sync: sync.end - sync.start)
        moment = (longest.start + longest.end) / 2
        waits.append(
            GpuWait(
                name=name,
                kind=kind,
                calls=len(group) / steps,
                seconds=sum(_seconds(gpu, sync) for sync in group) / steps,
                caller=host.caller_at(longest.thread, moment),
                within=_annotation(gpu, longest),
            )
        )
    return tuple(sorted(waits, key=lambda wait: -wait.seconds)[:MAX_WAITS])


def _annotation(gpu: GpuActivity, sync: _Sync) -> str:
    track = sync.thread.operators
    around = (track.tags[index] for index in track.around((sync.start + sync.end) / 2))
    return next((gpu.tables.names[name] for name in around if not gpu.host.computes[name]), "")
