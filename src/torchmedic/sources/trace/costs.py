"""Adds up the time of kernels, or of a CPU's operators, by name, module and line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from torchmedic.model.grouping import grouped
from torchmedic.model.traces import Launches
from torchmedic.probe.schema.profile import TimeSpent
from torchmedic.sources.trace.gpu import GpuActivity
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import COLLECTIVE, Role, Work
from torchmedic.sources.trace.span_arrays import Span
from torchmedic.sources.trace.tables import NONE

MAX_KERNELS, MAX_LINES, MAX_MODULES, MAX_OPERATORS = 30, 100, 300, 3

TimedCall = tuple[int, int, int, float]  # name, operator name or NONE, context, microseconds


class Costs:
    def __init__(self, host: HostActivity, items: Iterable[TimedCall], steps: int) -> None:
        self._host, self._steps = host, steps
        self._sums: dict[tuple[int, int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, operator, context, length in items:
            total = self._sums[name, operator, context]
            total[0] += length
            total[1] += 1

    def _rows(self) -> Iterator[TimeSpent]:
        names = self._host.tables.names
        for (name, operator, number), (length, calls) in self._sums.items():
            context = self._host.contexts[number]
            is_other = operator != NONE and names[operator] != names[name]
            yield TimeSpent(
                seconds=length / 1e6 / self._steps,
                name=names[name],
                operator=names[operator] if is_other else "",
                module=context.module,
                calls=calls / self._steps,
                stack=context.sites,
            )

    def kernels(self) -> tuple[TimeSpent, ...]:
        groups = grouped(self._rows(), lambda row: (row.name, row.operator)).values()
        return _slowest((_sum(g, g[0].name, g[0].operator) for g in groups), MAX_KERNELS)

    def operators(self) -> tuple[TimeSpent, ...]:
        groups = grouped(self._rows(), lambda row: row.operator or row.name).values()
        return _slowest(map(_sum, groups))

    def lines(self) -> tuple[TimeSpent, ...]:
        groups = grouped(self._rows(), lambda row: (row.stack, row.operator or row.name)).values()
        return _slowest((_sum(rows) for rows in groups if rows[0].stack), MAX_LINES)

    def modules(self) -> tuple[TimeSpent, ...]:
        seconds: dict[str, float] = defaultdict(float)
        for row in self._rows():
            path = row.module or ""
            while path:
                seconds[path] += row.seconds
                path = path.rpartition(".")[0]
        by_depth = sorted(seconds.items())  # so that a parent outranks a child that is all of it
        rows = (TimeSpent(seconds=total, name=path) for path, total in by_depth)
        return _slowest(rows, MAX_MODULES)


def _sum(rows: list[TimeSpent], name: str | None = None, operator: str = "") -> TimeSpent:
    """Adds up rows. The sum keeps a module or a stack only if all the rows share it."""
    modules, stacks = {row.module for row in rows}, {row.stack for row in rows}
    return TimeSpent(
        seconds=sum(row.seconds for row in rows),
        name=rows[0].operator or rows[0].name if name is None else name,
        operator=operator,
        module=modules.pop() if len(modules) == 1 else None,
        calls=round(sum(row.calls for row in rows), 3),
        stack=stacks.pop() if len(stacks) == 1 else (),
    )


def _slowest(rows: Iterable[TimeSpent], limit: int | None = None) -> tuple[TimeSpent, ...]:
    return tuple(sorted(rows, key=lambda row: -row.seconds)[:limit])


def gpu_items(gpu: GpuActivity, kinds: Iterable[Work], window: Span) -> Iterator[TimedCall]:
    host, names = gpu.host, gpu.tables.names
    for kind in kinds:
        collective = kind is Work.COMMUNICATION
        for start, end, work in gpu.tracks[kind]:
            if not window[0] <= start < window[1]:
                continue
            operator, context = NONE, 0
            if thread := gpu.launchers[work]:
                track, moment = thread.operators, gpu.launched[work]
                index = host.operator_at(thread, moment)
                if collective:
                    around = track.around(moment)
                    calls = (i for i in around if COLLECTIVE.match(names[track.tags[i]]))
                    index = next(calls, index)
                operator = NONE if index == NONE else track.tags[index]
                context = host.context_at(thread, moment)
            yield gpu.tables.work_names[work], operator, context, end - start


def host_items(host: HostActivity, window: Span) -> Iterator[TimedCall]:
    compiling = host.compiling  # the compiler runs operators on tensors that hold no data
    for thread in host.working:
        for start, end, name in host.outermost_operators(thread):
            if window[0] <= start < window[1] and not (compiling and start in compiling):
                yield name, name, host.context_at(thread, (start + end) / 2), end - start


def host_collectives(host: HostActivity, window: Span) -> Iterator[TimedCall]:
    for thread in host.threads:
        for start, end, name in thread.roles[Role.HOST_COLLECTIVE]:
            if window[0] <= start < window[1]:
                yield name, name, 0, end - start


def launches(gpu: GpuActivity, costs: Costs, window: Span, steps: int) -> Launches:
    lengths, in_optimizer, optimizer = [], 0, gpu.host.optimizer
    for start, end, work in gpu.tracks[Work.COMPUTE]:
        if window[0] <= start < window[1]:
            lengths.append(end - start)
            in_optimizer += gpu.launched[work] in optimizer
    if not lengths:
        return Launches()
    return Launches(
        count=len(lengths) / steps,
        median_seconds=median(lengths) / 1e6,
        in_optimizer=in_optimizer / len(lengths),
        commonest=tuple(sorted(costs.operators(), key=lambda row: -row.calls)[:MAX_OPERATORS]),
    )
