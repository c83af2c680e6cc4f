"""Joins the GPU's work to the calls that launched it. A process's GPUs count as one."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from functools import cached_property

from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import KERNEL_LAUNCH, Work
from torchmedic.sources.trace.span_arrays import Span, SpanUnion
from torchmedic.sources.trace.tables import NONE, TraceThread

MAX_LAUNCH_GAP = 500.0  # microseconds; Python does something else in a longer pause
LAUNCH_LATENCY = 20.0  # microseconds from launch to start on an idle GPU, with room for skew
QUEUED = 1000.0  # microseconds from launch to start; only other work explains so long a delay


class GpuActivity:
    def __init__(self, host: HostActivity) -> None:
        self.host, self.tables = host, host.tables
        self.tracks = host.tables.work
        self.compute, self.communication, self.copies = (
            SpanUnion(self.tracks[kind].spans()) for kind in Work
        )
        unions = [union for union in (self.compute, self.communication, self.copies) if union]
        self.busy = unions[0] if len(unions) == 1 else SpanUnion(*unions)
        # For each piece of work, who launched it and when; without a launch, its own start.
        self.launchers: list[TraceThread | None] = [None] * len(self.tables.work_names)
        self.launched = array("d", bytes(8 * len(self.launchers)))
        self.lost_share = self._join_launches()

    def _join_launches(self) -> float:
        """Finds each kernel's launch, and returns the share of launches that lack their kernel."""
        correlations, names = self.tables.work_correlations, self.tables.names
        # A CUDA graph's kernels share one launch, so the first of them stands for all.
        first: dict[int, int] = {}
        for track in self.tracks.values():
            for start, _, work in track:
                self.launched[work] = start
                first.setdefault(correlations[work], work)
        first.pop(NONE, None)
        launching = {number for number, name in enumerate(names) if KERNEL_LAUNCH.search(name)}
        launches = lost = 0
        for thread in self.host.threads:
            for start, end, call in thread.calls:
                found = first.get(thread.correlations[call])
                if found is not None:
                    self.launchers[found], self.launched[found] = thread, (start + end) / 2
                if thread.call_names[call] in launching and thread.correlations[call] != NONE:
                    launches += 1
                    lost += found is None
        known = (each for thread in self.host.threads for each in thread.correlations if each > 0)
        earliest = min(known, default=0)
        for work, correlation in enumerate(correlations):
            if 0 < correlation < earliest:  # launched before the trace began
                self.launched[work] = float("-inf")
            leader = first.get(correlation, work)
            if leader != work and self.launchers[leader]:
                self.launchers[work] = self.launchers[leader]
                self.launched[work] = self.launched[leader]
        return lost / launches if launches else 0.0

    def edges(self, marks: list[float]) -> list[float]:
        """Moves each step boundary to when the GPU finished the work launched before it."""
        done = [float("-inf")] * (len(marks) + 1)
        first_start, first_launch = float("inf"), 0.0
        for track in self.tracks.values():
            for start, end, work in track:
                launched = self.launched[work]
                mark = bisect_left(marks, launched)
                if end > done[mark]:
                    done[mark] = end
                if mark == 1 and start < first_start and track is self.tracks[Work.COMPUTE]:
                    first_start, first_launch = start, launched
        # The first kernel queued behind work from before the trace, which it does not show.
        if first_start - first_launch > QUEUED and first_start != float("inf"):
            done[0] = max(done[0], first_start)
        edges, reach = [], float("-inf")
        for moment, finished in zip(marks, done, strict=False):
            edges.append(reach := max(reach, moment, finished))
        return edges

    def layers(self) -> dict[str, SpanUnion]:
        """Returns the time spent on each kind of work. Where they overlap, the earlier one wins."""
        return {
            "compute": self.compute,
            "communication": SpanUnion(self.communication, self.host.collectives),
            "copies": self.copies,
            "data": self.host.loading,
        }

    def breakdown(self, window: Span) -> dict[str, float]:
        """Returns HolisticTraceAnalysis's figures, from the GPU's first work to its last."""
        first = bisect_right(self.busy.ends, window[0])
        last = bisect_left(self.busy.starts, window[1]) - 1
        if first > last:
            return {}
        start, end = max(self.busy.starts[first], window[0]), min(self.busy.ends[last], window[1])
        if start >= end:
            return {}
        busy, compute = self.busy.within(start, end), self.compute.within(start, end)
        figures = {
            "idle": 1 - busy / (end - start),
            "compute": compute / (end - start),
            "non_compute": (busy - compute) / (end - start),
        }
        if communicating := self.communication.within(start, end):
            exposed = self.communication.without(self.compute).within(start, end)
            figures["overlap"] = 1 - exposed / communicating
        return {name: round(min(max(share, 0.0), 1.0), 4) for name, share in figures.items()}

    @cached_property
    def starved(self) -> SpanUnion:
        """The short pauses in which the GPU waited for the host to launch its next work."""
        loading = self.host.loading
        return SpanUnion(
            (start, end)
            for start, end in self.busy.gaps()
            if end - start <= MAX_LAUNCH_GAP
            and self._launch_of(end) > start - LAUNCH_LATENCY
            and (start + end) / 2 not in loading
        )

    @cached_property
    def unaccounted(self) -> SpanUnion:
        """The long pauses during which work was queued, so the GPU did something unrecorded."""
        pauses = (
            (start, end)
            for start, end in self.busy.gaps()
            if end - start > QUEUED and self._launch_of(end) < start
        )
        return SpanUnion(pauses).without(self.host.collectives)

    def _launch_of(self, start: float) -> float:
        """Returns when the work that starts at that moment was launched."""
        for track in self.tracks.values():
            index = bisect_left(track.starts, start)
            if index < len(track.starts) and track.starts[index] == start:
                return self.launched[track.tags[index]]
        return start
