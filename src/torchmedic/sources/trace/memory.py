"""Turns a trace's allocation events into a timeline.

A trace does not say what a block is for. Its category follows from the phase that allocated it
and from how long it lived.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, overload

from torchmedic.model.usage import MemoryTimeline
from torchmedic.probe.schema.profile import CATEGORIES
from torchmedic.sources.allocations import FREE, Block, Event, Label, replay
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import Role
from torchmedic.sources.trace.span_arrays import SpanUnion
from torchmedic.sources.trace.steps import Steps
from torchmedic.sources.trace.tables import NONE, AllocationColumns

DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}  # c10::DeviceType
NEVER = float("inf")
EARLIER = "allocated before the trace began"
UNCOUNTED = "memory that was allocated before the trace began and never freed is not counted"
_LABELS = {name: Label(name) for name in CATEGORIES}


def timeline(host: HostActivity, steps: Steps | None, gaps: list[str]) -> MemoryTimeline | None:
    """Returns the timeline of the fullest GPU, or of the CPU if there is no GPU."""
    devices = host.tables.allocations
    if not devices:
        return None
    kind, number = max(
        devices, key=lambda key: (key[0] != 0, max(devices[key].totals), len(devices[key].sizes))
    )
    events = _MemoryEvents(host, _in_order(devices[kind, number]))
    counted = events.rows.totals[0] != NONE
    if kind == 0 or not counted:
        gaps.append(UNCOUNTED)
    name = DEVICE_TYPES.get(kind, "device")
    return replay(
        events,
        events.before,
        device=name if kind == 0 else f"{name}:{number}",
        start=min(events.rows.moments[0], steps.marks[0] if steps else NEVER) / 1e6,
        step_starts=[mark / 1e6 for mark in steps.marks[:-1]] if steps and steps.marked else (),
        allocator_peak_bytes=max(events.rows.totals) if counted else None,
    )


def _in_order(rows: AllocationColumns) -> AllocationColumns:
    if any(earlier > later for earlier, later in pairwise(rows.moments)):
        order = sorted(range(len(rows.moments)), key=rows.moments.__getitem__)
        rows.moments = array("d", map(rows.moments.__getitem__, order))
        rows.addresses = array("q", map(rows.addresses.__getitem__, order))
        rows.sizes = array("q", map(rows.sizes.__getitem__, order))
        rows.totals = array("q", map(rows.totals.__getitem__, order))
        rows.threads = list(map(rows.threads.__getitem__, order))
    return rows


class _LifetimeRule(NamedTuple):
    """A block allocated before `until` gets `label` if it is freed from `earliest` to `latest`."""

    until: float
    label: Label
    earliest: float
    latest: float


def _rule_at(host: HostActivity, moment: float) -> _LifetimeRule:
    phases = {"inputs": host.loading, "optimizer": host.optimizer, "gradients": host.backward}
    until = NEVER
    for category, phase in phases.items():
        start, end = phase.at_or_after(moment)
        if start <= moment:  # what does not outlive its phase is scratch space
            earliest = -NEVER if category == "inputs" else end
            return _LifetimeRule(min(until, end), _LABELS[category], earliest, NEVER)
        until = min(until, start)
    # What the next backward pass frees had been kept for it.
    start, end = host.backward.at_or_after(moment)
    return _LifetimeRule(until, _LABELS["activations" if start < NEVER else "other"], start, end)


class _MemoryEvents(Sequence[Event]):
    """Makes `replay`'s events on demand. A block's address is the index of its allocation."""

    def __init__(self, host: HostActivity, rows: AllocationColumns) -> None:
        self.rows, self._host = rows, host
        self.before: list[Block] = []
        self._blocks = array("q", range(len(rows.sizes)))
        self._freed = array("d", [NEVER]) * len(rows.sizes)
        self._pair()
        self._rule = _LifetimeRule(-NEVER, _LABELS["other"], NEVER, NEVER)
        self._labels = [self._category(index) for index in range(len(rows.sizes))]
        self._label_blocks_at_peak()

    def _pair(self) -> None:
        """Pairs frees with allocations: by address, or by size in a trace that has no addresses."""
        rows = self.rows
        zeroing = SpanUnion(self._host.main.roles[Role.ZERO_GRAD].spans())
        live: dict[int, int] = {}
        by_size: dict[int, list[int]] = defaultdict(list)
        for index, (address, size) in enumerate(zip(rows.addresses, rows.sizes, strict=True)):
            if address != NONE:
                block = live.pop(address, NONE)
            else:
                block = by_size[-size].pop() if size < 0 and by_size[-size] else NONE
            if block != NONE:  # an allocation at a live address replaces a block, as in `replay`
                self._blocks[index] = self._blocks[block]
                self._freed[block] = rows.moments[index]
            if size > 0 and address != NONE:
                live[address] = index
            elif size > 0:
                by_size[size].append(index)
            elif block == NONE:
                category = "gradients" if rows.moments[index] in zeroing else "other"
                self.before.append((index, -size, Label(category, EARLIER)))
        if rows.totals[0] != NONE:
            rest = rows.totals[0] - rows.sizes[0] - sum(size for _, size, _ in self.before)
            if rest > 0:
                self.before.append((NONE, rest, Label("other", EARLIER)))

    def _category(self, index: int) -> Label:
        host, moment, freed = self._host, self.rows.moments[index], self._freed[index]
        if self.rows.sizes[index] < 0:
            return _LABELS["other"]
        if moment >= self._rule.until:
            self._rule = _rule_at(host, moment)
        _, label, earliest, latest = self._rule
        return label if earliest <= freed <= latest else _LABELS["other"]

    def _label_blocks_at_peak(self) -> None:
        host, rows = self._host, self.rows
        peak = max(enumerate(accumulate(rows.sizes)), key=lambda pair: pair[1])[0]
        for index in range(peak + 1):
            if rows.sizes[index] > 0 and self._freed[index] >= rows.moments[peak]:
                thread, moment = rows.threads[index], rows.moments[index]
                operator = host.operator_at(thread, moment)
                context = host.contexts[host.context_at(thread, moment)]
                self._labels[index] = Label(
                    self._labels[index].category,
                    "" if operator == NONE else host.tables.names[thread.operators.tags[operator]],
                    context.module,
                    context.sites[-1] if context.sites else None,
                )

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[Event]:
        return self._between(slice(None))

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | Sequence[Event]:
        if isinstance(index, slice):
            return list(self._between(index))
        return next(self._between(slice(index, index + 1 or None)))

    def _between(self, part: slice) -> Iterator[Event]:
        columns = self.rows.moments[part], self._blocks[part], self.rows.sizes[part]
        for moment, block, size, label in zip(*columns, self._labels[part], strict=True):
            yield moment / 1e6, block, size if size > 0 else FREE, label
