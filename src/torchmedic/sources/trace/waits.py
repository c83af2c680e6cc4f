"""Finds where the host stopped until the GPU had caught up."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.model.traces import Wait, WaitKind
from torchmedic.sources.trace.gpu import Gpu
from torchmedic.sources.trace.names import BLOCKING_CALL, Work
from torchmedic.sources.trace.steps import Steps
from torchmedic.sources.trace.tables import NONE, Thread

MAX_WAITS = 10
LAUNCHES_OF_A_WORKER = 0.1  # a thread that launches less only prefetches, logs or watches
ROUND_TRIP = 200.0  # microseconds; reading one number from an idle GPU takes well under this
UPLOADS = ("aten::to", "aten::_to_copy", "aten::copy_")


class Stop(NamedTuple):
    start: float
    end: float
    thread: Thread
    name: str
    kind: WaitKind


def find_waits(gpu: Gpu, steps: Steps) -> tuple[list[float], tuple[Wait, ...]]:
    """The seconds of waiting in each step, and the calls that wait."""
    launches = Counter(gpu.launchers)
    least = LAUNCHES_OF_A_WORKER * len(gpu.launchers)
    threads = [t for t in gpu.host.threads if t in gpu.host.working or launches[t] >= least]
    copies = {
        gpu.tables.work_correlations[work]: gpu.tables.names[gpu.tables.work_names[work]]
        for work in gpu.lanes[Work.COPY].tags
    }
    stops = [
        stop
        for thread in threads
        for stop in _stops(gpu, thread, copies)
        if steps.marks[0] <= stop.start < steps.marks[-1]
    ]
    whole_device = [stop for stop in stops if stop.name.endswith("DeviceSynchronize")]
    if len(whole_device) == 1 and whole_device[0].start > max(gpu.launched):
        stops.remove(whole_device[0])  # the profiler's own, as it stops
    by_step = [0.0] * len(steps.numbers)
    for stop in stops:
        by_step[bisect_right(steps.marks, stop.start) - 1] += _seconds(gpu, stop)
    return by_step, _grouped(gpu, stops, len(steps.numbers))


def _seconds(gpu: Gpu, stop: Stop) -> float:
    """A call that lasts long beside an idle GPU is not waiting for it: it may be starting CUDA."""
    busy = gpu.busy.within(stop.start, stop.end)
    return min(stop.end - stop.start, 2 * busy + ROUND_TRIP) / 1e6


def _stops(gpu: Gpu, thread: Thread, copies: dict[int, str]) -> Iterator[Stop]:
    """One for each operator, though `.item()` both copies and synchronises."""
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
            stop = Stop(start, end, thread, names[name], "free")
        elif index != NONE and host.computes[operators.tags[index]]:
            begun, operator = operators.starts[index], names[operators.tags[index]]
            upload = uploaded >= begun and operator in UPLOADS
            stop = Stop(
                begun, operators.ends[index], thread, operator, "upload" if upload else "read"
            )
        else:
            kind: WaitKind = "upload" if "HtoD" in copy else "read" if copy else "explicit"
            stop = Stop(start, end, thread, names[name], kind)
        reach = stop.end
        yield stop


def _grouped(gpu: Gpu, stops: list[Stop], steps: int) -> tuple[Wait, ...]:
    host = gpu.host
    groups: dict[tuple[str, WaitKind, object], list[Stop]] = {}
    for stop in stops:
        sites = host.wheres[host.where_at(stop.thread, (stop.start + stop.end) / 2)].sites
        groups.setdefault((stop.name, stop.kind, sites[-1:]), []).append(stop)
    waits = []
    for (name, kind, _), group in groups.items():
        longest = max(group, key=lambda stop: stop.end - stop.start)
        moment = (longest.start + longest.end) / 2
        waits.append(
            Wait(
                name=name,
                kind=kind,
                calls=len(group) / steps,
                seconds=sum(_seconds(gpu, stop) for stop in group) / steps,
                caller=host.caller_at(longest.thread, moment),
                within=_annotation(gpu, longest),
            )
        )
    return tuple(sorted(waits, key=lambda wait: -wait.seconds)[:MAX_WAITS])


def _annotation(gpu: Gpu, stop: Stop) -> str:
    lane = stop.thread.operators
    around = (lane.tags[index] for index in lane.around((stop.start + stop.end) / 2))
    return next((gpu.tables.names[name] for name in around if not gpu.host.computes[name]), "")
