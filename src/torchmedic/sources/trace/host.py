"""Finds the trace's main thread, its phases, and the code that ran at any moment."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from torchmedic.model.traces import Caller
from torchmedic.probe.schema.base import Frame
from torchmedic.sources.trace import names
from torchmedic.sources.trace.code import NO_CONTEXT, CodeContext
from torchmedic.sources.trace.names import Role
from torchmedic.sources.trace.span_arrays import Span, SpanList, SpanUnion
from torchmedic.sources.trace.tables import NONE, EventTables, TraceThread

BETWEEN_OPERATORS = 1000.0  # microseconds; a shorter pause is part of the pass around it


class HostActivity:
    def __init__(self, tables: EventTables) -> None:
        self.tables = tables
        self.threads = list(tables.threads.values())
        self.main = max(self.threads, key=_main_thread_score, default=TraceThread(""))
        self.autograd = [thread for thread in self.threads if thread.roles[Role.BACKWARD]]
        self.working = list(dict.fromkeys([self.main, *self.autograd]))
        self.computes = [names.is_operator(name) for name in tables.names]
        self.contexts = [NO_CONTEXT]
        self._context_numbers: dict[TraceThread, array[int]] = {}

    def union(self, role: Role, threads: list[TraceThread]) -> SpanUnion:
        return SpanUnion(*(thread.roles[role].spans() for thread in threads))

    @cached_property
    def loading(self) -> SpanUnion:
        """The main thread's time in the loader. A background thread's keeps nobody waiting."""
        return self.union(Role.LOADER, [self.main])

    @cached_property
    def compiling(self) -> SpanUnion:
        return self.union(Role.COMPILE, self.threads)

    @cached_property
    def backward(self) -> SpanUnion:
        """The backward passes, including pauses in which the main thread starts no operator."""
        passes = SpanUnion(self.union(Role.BACKWARD, self.autograd), bridging=BETWEEN_OPERATORS)
        starts = self.main.operators.starts
        pauses = (
            (start, end)
            for start, end in passes.gaps()
            if self.main.sequences and bisect_left(starts, start) == bisect_left(starts, end)
        )
        return SpanUnion(passes, pauses)

    @cached_property
    def optimizer(self) -> SpanUnion:
        """The optimizer steps, without the passes that Lightning and L-BFGS run inside `step`."""
        ends, spans = self.backward.ends, []
        for start, end in self.main.roles[Role.OPTIMIZER].spans():
            last = bisect_left(ends, end) - 1
            spans.append((max(start, ends[last]) if last >= 0 else start, end))
        return SpanUnion(sorted(spans))

    @cached_property
    def collectives(self) -> SpanUnion:
        """The time in which gloo's own threads communicate and the job computes nothing."""
        running = self.union(Role.HOST_COLLECTIVE, self.threads)
        if not running:
            return running
        computing = (self._computing(thread) for thread in self.working)
        busy = SpanUnion(self.union(Role.BACKWARD, self.autograd), self.loading, *computing)
        return running.without(busy)

    def phases(self) -> dict[str, SpanUnion]:
        """Returns the phases of a trace without a GPU. Where they overlap, the earlier one wins."""
        forward = SpanUnion(self._computing(self.main), bridging=BETWEEN_OPERATORS)
        return {
            "data": self.loading,
            "communication": self.collectives,
            "optimizer": SpanUnion(self.optimizer, self.main.roles[Role.ZERO_GRAD].spans()),
            "backward": self.backward.without(self.compiling),
            "forward": forward.without(self.compiling),
        }

    def _computing(self, thread: TraceThread) -> Iterator[Span]:
        return ((start, end) for start, end, _ in self.outermost_operators(thread))

    def outermost_operators(self, thread: TraceThread) -> Iterator[tuple[float, float, int]]:
        reach, computes = float("-inf"), self.computes
        for start, end, name in thread.operators:
            if start >= reach and computes[name]:
                reach = end
                yield start, end, name

    def operator_at(self, thread: TraceThread, moment: float) -> int:
        """Returns the index of the operator that Python called, or of the nearest annotation."""
        track, computes = thread.operators, self.computes
        index = found = track.innermost(moment)
        parents, names = track.parents, track.tags
        while index != NONE:
            if computes[names[index]] and track.ends[index] > moment:
                found = index
            index = parents[index]
        return found

    def context_at(self, thread: TraceThread, moment: float) -> int:
        """Returns an index into `contexts`. A backward node gets its forward operator's context."""
        if not self.tables.contexts:
            return 0
        backward = thread.roles[Role.BACKWARD]
        node = backward.innermost(moment)
        if node != NONE and (made := self._forward_moments.get(backward.tags[node])) is not None:
            thread, moment = self.main, made
        index = thread.code.innermost(moment)
        return 0 if index == NONE else self._numbers(thread)[index]

    def caller_at(self, thread: TraceThread, moment: float) -> Caller | None:
        index = thread.code.innermost(moment)
        context = NO_CONTEXT if index == NONE else self.contexts[self._numbers(thread)[index]]
        if not context.sites:
            return None
        site = context.sites[-1]
        frame = Frame(file=site.file, line=site.line, function=site.function, own=True)
        if context.exact:
            return Caller(frame=frame, line_is="call")
        # A function that was running when the profiler started keeps the line of that moment.
        track, contexts = thread.code, self.tables.contexts
        with_sites = (each for each in track.around(moment) if contexts[track.tags[each]].sites)
        own = next(with_sites, index)
        running = not thread.operators or track.starts[own] <= thread.operators.starts[0]
        return Caller(frame=frame, line_is="unrelated" if running else "definition")

    @cached_property
    def _forward_moments(self) -> dict[int, float]:
        """The time of the last forward operator with each sequence number, which made its node."""
        latest: dict[int, float] = {}
        for number, moment in zip(self.main.sequences, self.main.sequence_moments, strict=True):
            if moment >= latest.get(number, moment):
                latest[number] = moment
        return latest

    def _numbers(self, thread: TraceThread) -> array[int]:
        if thread not in self._context_numbers:
            self._context_numbers[thread] = self._nested(thread.code)
        return self._context_numbers[thread]

    def _nested(self, track: SpanList) -> array[int]:
        numbers = array("i")
        entered: dict[tuple[int, int], int] = {}
        known: dict[CodeContext, int] = {}
        for parent, tag in zip(track.parents, track.tags, strict=True):
            key = (0 if parent == NONE else numbers[parent], tag)
            if key not in entered:
                context = self.contexts[key[0]].enter(self.tables.contexts[tag])
                entered[key] = known.setdefault(context, len(self.contexts))
                if entered[key] == len(self.contexts):
                    self.contexts.append(context)
            numbers.append(entered[key])
        return numbers


def _main_thread_score(thread: TraceThread) -> tuple[bool, bool, bool, int]:
    roles = thread.roles
    return (
        bool(roles[Role.STEP] and thread.operators),
        bool(roles[Role.OPTIMIZER]),
        not roles[Role.BACKWARD] and bool(thread.sequences),
        len(thread.operators) + len(thread.calls),
    )
