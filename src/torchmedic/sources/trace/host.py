"""The training process: its main thread, its phases, and the code that ran at any moment."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from torchmedic.model.traces import Caller
from torchmedic.probe.schema.base import Frame
from torchmedic.sources.trace import names
from torchmedic.sources.trace.code import NOWHERE, Where
from torchmedic.sources.trace.names import Role
from torchmedic.sources.trace.spans import Cover, Lane, Span
from torchmedic.sources.trace.tables import NONE, Tables, Thread

BETWEEN_OPERATORS = 1000.0  # microseconds; a shorter pause is part of the pass around it


class Host:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.threads = list(tables.threads.values())
        self.main = max(self.threads, key=_importance, default=Thread(""))
        self.autograd = [thread for thread in self.threads if thread.roles[Role.BACKWARD]]
        self.working = list(dict.fromkeys([self.main, *self.autograd]))
        self.computes = [names.is_operator(name) for name in tables.names]
        self.wheres = [NOWHERE]
        self._where_numbers: dict[Thread, array[int]] = {}

    def cover(self, role: Role, threads: list[Thread]) -> Cover:
        return Cover(*(thread.roles[role].spans() for thread in threads))

    @cached_property
    def loading(self) -> Cover:
        """A loader that a background thread drains keeps nobody waiting."""
        return self.cover(Role.LOADER, [self.main])

    @cached_property
    def compiling(self) -> Cover:
        return self.cover(Role.COMPILE, self.threads)

    @cached_property
    def backward(self) -> Cover:
        """A pass goes on through a pause in which the main thread starts nothing."""
        passes = Cover(self.cover(Role.BACKWARD, self.autograd), bridging=BETWEEN_OPERATORS)
        starts = self.main.operators.starts
        pauses = (
            (start, end)
            for start, end in passes.gaps()
            if self.main.sequences and bisect_left(starts, start) == bisect_left(starts, end)
        )
        return Cover(passes, pauses)

    @cached_property
    def optimizer(self) -> Cover:
        """Lightning and L-BFGS run the forward and backward passes inside `step`."""
        ends, spans = self.backward.ends, []
        for start, end in self.main.roles[Role.OPTIMIZER].spans():
            last = bisect_left(ends, end) - 1
            spans.append((max(start, ends[last]) if last >= 0 else start, end))
        return Cover(sorted(spans))

    @cached_property
    def collectives(self) -> Cover:
        """Gloo works on threads of its own. The job waits for it while it computes nothing."""
        running = self.cover(Role.HOST_COLLECTIVE, self.threads)
        if not running:
            return running
        computing = (self._computing(thread) for thread in self.working)
        busy = Cover(self.cover(Role.BACKWARD, self.autograd), self.loading, *computing)
        return running.without(busy)

    def phases(self) -> dict[str, Cover]:
        """For a trace without a GPU, in the order of their claims on a moment."""
        forward = Cover(self._computing(self.main), bridging=BETWEEN_OPERATORS)
        return {
            "data": self.loading,
            "communication": self.collectives,
            "optimizer": Cover(self.optimizer, self.main.roles[Role.ZERO_GRAD].spans()),
            "backward": self.backward.without(self.compiling),
            "forward": forward.without(self.compiling),
        }

    def _computing(self, thread: Thread) -> Iterator[Span]:
        return ((start, end) for start, end, _ in self.outermost_operators(thread))

    def outermost_operators(self, thread: Thread) -> Iterator[tuple[float, float, int]]:
        reach, computes = float("-inf"), self.computes
        for start, end, name in thread.operators:
            if start >= reach and computes[name]:
                reach = end
                yield start, end, name

    def operator_at(self, thread: Thread, moment: float) -> int:
        """The index of the operator that Python called, or else of the nearest annotation."""
        lane, computes = thread.operators, self.computes
        index = found = lane.innermost(moment)
        parents, names = lane.parents, lane.tags
        while index != NONE:
            if computes[names[index]] and lane.ends[index] > moment:
                found = index
            index = parents[index]
        return found

    def where_at(self, thread: Thread, moment: float) -> int:
        """An index into `wheres`. The backward pass is charged to the code that it is for."""
        if not self.tables.wheres:
            return 0
        backward = thread.roles[Role.BACKWARD]
        node = backward.innermost(moment)
        if node != NONE and (made := self._forward_moments.get(backward.tags[node])) is not None:
            thread, moment = self.main, made
        index = thread.code.innermost(moment)
        return 0 if index == NONE else self._numbers(thread)[index]

    def caller_at(self, thread: Thread, moment: float) -> Caller | None:
        index = thread.code.innermost(moment)
        where = NOWHERE if index == NONE else self.wheres[self._numbers(thread)[index]]
        if not where.sites:
            return None
        site = where.sites[-1]
        frame = Frame(file=site.file, line=site.line, function=site.function, own=True)
        if where.exact:
            return Caller(frame=frame, line_is="call")
        # A function that was running when the profiler started keeps the line of that moment.
        lane, wheres = thread.code, self.tables.wheres
        own = next((each for each in lane.around(moment) if wheres[lane.tags[each]].sites), index)
        running = not thread.operators or lane.starts[own] <= thread.operators.starts[0]
        return Caller(frame=frame, line_is="unrelated" if running else "definition")

    @cached_property
    def _forward_moments(self) -> dict[int, float]:
        """Operators show the next sequence number until one of them uses it up."""
        latest: dict[int, float] = {}
        for number, moment in zip(self.main.sequences, self.main.sequence_moments, strict=True):
            if moment >= latest.get(number, moment):
                latest[number] = moment
        return latest

    def _numbers(self, thread: Thread) -> array[int]:
        if thread not in self._where_numbers:
            self._where_numbers[thread] = self._nested(thread.code)
        return self._where_numbers[thread]

    def _nested(self, lane: Lane) -> array[int]:
        numbers = array("i")
        entered: dict[tuple[int, int], int] = {}
        known: dict[Where, int] = {}
        for parent, tag in zip(lane.parents, lane.tags, strict=True):
            key = (0 if parent == NONE else numbers[parent], tag)
            if key not in entered:
                where = self.wheres[key[0]].enter(self.tables.wheres[tag])
                entered[key] = known.setdefault(where, len(self.wheres))
                if entered[key] == len(self.wheres):
                    self.wheres.append(where)
            numbers.append(entered[key])
        return numbers


def _importance(thread: Thread) -> tuple[bool, bool, bool, int]:
    roles = thread.roles
    return (
        bool(roles[Role.STEP] and thread.operators),
        bool(roles[Role.OPTIMIZER]),
        not roles[Role.BACKWARD] and bool(thread.sequences),
        len(thread.operators) + len(thread.calls),
    )
