"""Adds up the time of kernels, or of a CPU's operators, by name, module and line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from torchmedic.model.traces import Launches
from torchmedic.model.usage import Site, Spent
from torchmedic.sources.trace.gpu import Gpu
from torchmedic.sources.trace.host import Host
from torchmedic.sources.trace.names import COLLECTIVE, Role, Work
from torchmedic.sources.trace.spans import Span
from torchmedic.sources.trace.tables import NONE

MAX_KERNELS, MAX_LINES, MAX_MODULES, MAX_OPERATORS = 30, 100, 300, 3

Item = tuple[int, int, int, float]  # a name, its operator's name or NONE, a `where`, microseconds


class Costs:
    def __init__(self, host: Host, items: Iterable[Item], steps: int) -> None:
        self._host, self._steps = host, steps
        self._sums: dict[tuple[int, int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, operator, where, length in items:
            total = self._sums[name, operator, where]
            total[0] += length
            total[1] += 1

    def _rows(self) -> Iterator[Spent]:
        names = self._host.tables.names
        for (name, operator, number), (length, calls) in self._sums.items():
            where = self._host.wheres[number]
            yield Spent(
                seconds=length / 1e6 / self._steps,
                name=names[name],
                operator=""
                if operator == NONE or names[operator] == names[name]
                else names[operator],
                module=where.module,
                calls=calls / self._steps,
                stack=where.sites,
            )

    def kernels(self) -> tuple[Spent, ...]:
        groups: dict[tuple[str, str], list[Spent]] = defaultdict(list)
        for row in self._rows():
            groups[row.name, row.operator].append(row)
        return _dearest((_sum(rows, *key) for key, rows in groups.items()), MAX_KERNELS)

    def operators(self) -> list[Spent]:
        groups: dict[str, list[Spent]] = defaultdict(list)
        for row in self._rows():
            groups[row.operator or row.name].append(row)
        return list(_dearest((_sum(rows, name) for name, rows in groups.items()), len(groups)))

    def lines(self) -> tuple[Spent, ...]:
        groups: dict[tuple[tuple[Site, ...], str], list[Spent]] = defaultdict(list)
        for row in self._rows():
            if row.stack:
                groups[row.stack, row.operator or row.name].append(row)
        return _dearest((_sum(rows, name) for (_, name), rows in groups.items()), MAX_LINES)

    def modules(self) -> tuple[Spent, ...]:
        seconds: dict[str, float] = defaultdict(float)
        for row in self._rows():
            path = row.module or ""
            while path:
                seconds[path] += row.seconds
                path = path.rpartition(".")[0]
        by_depth = sorted(seconds.items())  # so that a parent outranks a child that is all of it
        return _dearest((Spent(seconds=total, name=path) for path, total in by_depth), MAX_MODULES)


def _sum(rows: list[Spent], name: str, operator: str = "") -> Spent:
    """A sum has a module or a stack only if all of it comes from there."""
    modules, stacks = {row.module for row in rows}, {row.stack for row in rows}
    return Spent(
        seconds=sum(row.seconds for row in rows),
        name=name,
        operator=operator,
        module=modules.pop() if len(modules) == 1 else None,
        calls=round(sum(row.calls for row in rows), 3),
        stack=stacks.pop() if len(stacks) == 1 else (),
    )


def _dearest(rows: Iterable[Spent], most: int) -> tuple[Spent, ...]:
    return tuple(sorted(rows, key=lambda row: -row.seconds)[:most])


def gpu_items(gpu: Gpu, kinds: Iterable[Work], window: Span) -> Iterator[Item]:
    host, names = gpu.host, gpu.tables.names
    for kind in kinds:
        collective = kind is Work.COMMUNICATION
        for start, end, work in gpu.lanes[kind]:
            if not window[0] <= start < window[1]:
                continue
            operator, where = NONE, 0
            if thread := gpu.launchers[work]:
                lane, moment = thread.operators, gpu.launched[work]
                index = host.operator_at(thread, moment)
                if collective:
                    around = lane.around(moment)
                    index = next(
                        (i for i in around if COLLECTIVE.match(names[lane.tags[i]])), index
                    )
                operator = NONE if index == NONE else lane.tags[index]
                where = host.where_at(thread, moment)
            yield gpu.tables.work_names[work], operator, where, end - start


def host_items(host: Host, window: Span) -> Iterator[Item]:
    compiling = host.compiling  # the compiler runs operators on tensors that hold no data
    for thread in host.working:
        for start, end, name in host.outermost_operators(thread):
            if window[0] <= start < window[1] and not (compiling and start in compiling):
                yield name, name, host.where_at(thread, (start + end) / 2), end - start


def host_collectives(host: Host, window: Span) -> Iterator[Item]:
    for thread in host.threads:
        for start, end, name in thread.roles[Role.HOST_COLLECTIVE]:
            if window[0] <= start < window[1]:
                yield name, name, 0, end - start


def launches(gpu: Gpu, costs: Costs, window: Span, steps: int) -> Launches:
    lengths, in_optimizer, optimizer = [], 0, gpu.host.optimizer
    for start, end, work in gpu.lanes[Work.COMPUTE]:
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
