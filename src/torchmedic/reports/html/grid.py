"""Works out each rank's state in each of the collectives in which ranks stopped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

from torchmedic.model import wording
from torchmedic.model.collectives import Collective, CollectiveCounters
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema import positions
from torchmedic.probe.schema.positions import CollectiveCall, Position, ProcessGroup, by_rank

WORLD = "0"  # the default group's name
MAX_COLUMNS = 6
MAX_EARLIER = 2  # finished collectives, shown for context where there is room
MAX_BLAMED = 8  # ranks at fault by which the columns are chosen

# other: waiting in a different call. outside: not a member of the group.
State = Literal["finished", "waiting", "other", "absent", "unknown", "outside"]


class Column(NamedTuple):
    group: str
    sequence: int


class GridCell(NamedTuple):
    state: State
    operation: str = ""
    operands: str = ""


class Grid:
    def __init__(self, evidence: Evidence, with_recovered: bool) -> None:
        stalled = [each for each in evidence.of(Position) if not each.recovered]
        self.at = by_rank(stalled or (evidence.of(Position) if with_recovered else ()))
        if not any(position.pending for position in self.at.values()):
            self.at = {**self.at, **_from_log(evidence)}
        self.descriptions: dict[str, str] = {}
        self._members: dict[str, set[positions.RankRange]] = defaultdict(set)
        self._lowest: dict[str, int] = {}
        self._alike = {id(position): position for position in self.at.values()}
        for position in self._alike.values():
            for group in position.groups:
                self._members[group.name].update(group.members)
                if group.description:
                    self.descriptions[group.name] = group.description
                if group.reached is not None:
                    lowest = self._lowest.get(group.name, group.reached)
                    self._lowest[group.name] = min(lowest, group.reached)

    def columns(self, blamed: Collection[int]) -> list[Column]:
        """Chooses the collectives: first those that lack a blamed rank, then any rank."""
        waiters = Counter(column for each in self.at.values() for column in self._blocking(each))
        considered = sorted(blamed)[:MAX_BLAMED]

        def weight(column: Column) -> tuple[bool, bool, bool, int]:
            states = {self.cell(rank, column).state for rank in considered}
            lacking = self._lowest.get(column.group, column.sequence) < column.sequence
            return "absent" in states, "waiting" in states, lacking, waiters[column]

        chosen = sorted(waiters, key=weight, reverse=True)[:MAX_COLUMNS]
        if len({column.group for column in chosen}) != 1:
            return chosen
        group, first = min(chosen)
        finished = {
            Column(group, call.sequence)
            for position in self._alike.values()
            for call in position.finished
            if call.group == group and 0 < call.sequence < first
        }
        return sorted([*sorted(finished)[-MAX_EARLIER:], *chosen])[-MAX_COLUMNS:]

    def cell(self, rank: int, column: Column, with_operands: bool = False) -> GridCell:
        position = self.at.get(rank, Position())
        for call in position.pending:
            if (call.group, call.sequence) == column:
                return GridCell("waiting", call.operation, _operands(call) if with_operands else "")
        for call in position.finished:
            if (call.group, call.sequence) == column:
                return GridCell("finished", call.operation)
        reached = next((g.reached for g in position.groups if g.name == column.group), None)
        if reached is None:
            if not self._is_member(rank, column.group):
                return GridCell("outside")
            # Its dump counts the collectives of idle groups without naming them.
            if column.sequence - 1 in position.counters:
                return GridCell("absent")
            return GridCell("finished" if column.sequence in position.counters else "unknown")
        if reached < column.sequence:
            return GridCell("absent")
        earlier = (call.sequence for call in position.pending if call.group == column.group)
        held_up = any(0 < sequence < column.sequence for sequence in earlier)
        return GridCell("waiting" if held_up else "finished")

    def _is_member(self, rank: int, group: str) -> bool:
        runs = self._members.get(group)
        if not runs:
            return group in (WORLD, "")
        return any(rank in range(first, stop, max(stride, 1)) for first, stop, stride in runs)

    def _blocking(self, position: Position) -> list[Column]:
        """Returns the oldest unfinished collective, and each group's first that lacks a member."""
        numbered = [Column(call.group, call.sequence) for call in position.pending if call.sequence]
        lacking: dict[str, Column] = {}
        for column in numbered:
            if column.sequence > self._lowest.get(column.group, column.sequence):
                lacking.setdefault(column.group, column)
        return list(dict.fromkeys([*numbered[:1], *lacking.values()]))


def _operands(call: CollectiveCall) -> str:
    shapes = [wording.shape(shape) for shape in call.shapes[:2]]
    return " ".join(filter(None, [call.dtype, *shapes, "..." * (len(call.shapes) > 2)]))


def _from_log(evidence: Evidence) -> dict[int, Position]:
    """Builds the ranks' positions from the lines of NCCL's watchdog."""
    timeouts = [each for each in evidence.of(Collective) if each.sequence and not each.in_subgroup]
    groups = {each.group for each in timeouts if each.group}
    sole = "" if len(groups) > 1 else min(groups, default="")  # not every line names its group
    found: dict[int, Position] = {}
    # The counters name no group, so they count only where there is a single one.
    has_subgroups = any(each.in_subgroup for each in evidence.of(Collective))
    if timeouts and len(groups) < 2 and not has_subgroups:
        for counters in evidence.of(CollectiveCounters):
            unfinished = CollectiveCall(operation="", group=sole, sequence=counters.completed + 1)
            position = Position(
                pending=(unfinished,) * (counters.enqueued > counters.completed),
                groups=(ProcessGroup(name=sole, reached=counters.enqueued),),
            )
            found.update(dict.fromkeys(counters.origin.ranks, position))
    for timeout in reversed(timeouts):  # a rank's first timeout prevails
        call = CollectiveCall(
            operation=timeout.operation,
            group=timeout.group or sole,
            sequence=timeout.sequence or 0,
            shapes=() if timeout.elements_in is None else ((timeout.elements_in,),),
            frames=timeout.frames,
        )
        found.update(dict.fromkeys(timeout.origin.ranks, Position(pending=(call,))))
    return found
