"""Matches the ranks' unfinished collectives by group and number, to see who waits for whom."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict

from msgspec import Struct

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Frame, deepest_own
from torchmedic.probe.schema.positions import CollectiveCall, Position, RankRange, by_rank, ranks_in

WORLD = "0"  # the default group's name
GONE = ("left", "failed", "died")
BUSY = ("working", "computing")
_PARTNER = {"send": "recv", "recv": "send"}


class Slot(Struct, frozen=True, eq=False):
    """One collective of one group, or one end of a transfer."""

    absent: frozenset[int]  # members that have not started it
    unknown: frozenset[int]  # members of which nothing is known
    calls: dict[int, CollectiveCall]  # of the ranks that have not finished it


class Side(Struct, frozen=True):
    """Ranks that stand in the same call, at the same place."""

    ranks: frozenset[int]
    position: Position
    call: CollectiveCall | None

    @property
    def frames(self) -> tuple[Frame, ...]:
        """Where the call was made. Autograd's own threads make theirs without a Python stack."""
        if self.call and deepest_own(self.call.frames):
            return self.call.frames
        return self.position.frames or (self.call.frames if self.call else ())

    @property
    def site(self) -> Frame | None:
        return deepest_own(self.frames)


class Lineup:
    def __init__(self, positions: list[Position]) -> None:
        self.positions = positions
        self.at = by_rank(positions)
        self._reached: dict[str, dict[int, dict[str, int]]] = defaultdict(dict)  # by backend
        self._runs: dict[str, set[tuple[RankRange, ...]]] = defaultdict(set)
        self._calls: dict[tuple[int, str, str], dict[int, CollectiveCall]] = defaultdict(dict)
        self._members: dict[str, frozenset[int]] = {}
        self._slots: dict[tuple[int, str, str], Slot] = {}
        self.descriptions: dict[str, str] = {}
        for rank, position in self.at.items():
            for group in position.groups:
                self._runs[group.name].add(group.members)
                self.descriptions[group.name] = group.description
                if group.reached is not None:
                    self._reached[group.name].setdefault(rank, {})[group.backend] = group.reached
            for call in position.pending:
                if call.sequence:
                    self._calls[call.sequence, call.group, call.backend].setdefault(rank, call)

    def members(self, group: str) -> frozenset[int]:
        if group not in self._members:
            stated = ranks_in(run for runs in self._runs[group] for run in runs)
            if group == WORLD and not stated:
                stated = set(range(max(self.at) + 1))
            self._members[group] = frozenset({*stated, *self._reached[group]})
        return self._members[group]

    def slot(self, rank: int, call: CollectiveCall) -> Slot:
        if not call.sequence:
            return self._transfer(rank, call)
        key = call.sequence, call.group, call.backend
        if key not in self._slots:
            members, calls = self.members(call.group), self._calls[key]
            unknown = {each for each in members if each not in self.at}
            absent = {each for each in members - unknown if not self._has_started(each, call)}
            # Whoever has finished a collective has met every member in it.
            if len(calls) + len(absent) + len(unknown) < len(members) and not absent:
                unknown = set()
            self._slots[key] = Slot(frozenset(absent), frozenset(unknown), calls)
        return self._slots[key]

    @functools.cached_property
    def waits(self) -> dict[int, list[tuple[CollectiveCall, Slot]]]:
        """For each rank, its first call in each group that another member has not started."""
        waits: dict[int, list[tuple[CollectiveCall, Slot]]] = {}
        for rank, position in self.at.items():
            firsts: dict[str, tuple[CollectiveCall, Slot]] = {}
            for call in position.pending:
                if call.group not in firsts and (slot := self.slot(rank, call)).absent:
                    firsts[call.group] = call, slot
            if firsts:
                waits[rank] = list(firsts.values())
        return waits

    @functools.cached_property
    def absent(self) -> set[int]:
        slots = {slot for waits in self.waits.values() for _, slot in waits}
        return set().union(*(slot.absent for slot in slots))

    @functools.cached_property
    def awaited(self) -> set[int]:
        """The ranks that others wait for, and that wait for nobody themselves."""
        roots = {rank for rank in self.absent - self.waits.keys() if not self._awaits_unknown(rank)}
        return roots or self._idle_peers

    @functools.cached_property
    def unheard(self) -> set[int]:
        """Ranks of which nothing is known, in a collective that all the others have started."""
        return set().union(*(slot.unknown for slot in self._lacking_only_unknown))

    def waiting_for(self, ranks: set[int]) -> list[Side]:
        """Those that wait for one of these ranks directly; first those that lack nobody else."""
        calls: dict[int, CollectiveCall | None] = {}
        meets: dict[Slot, bool] = {}
        for rank, position in self.at.items():
            for call in position.pending if rank not in ranks else ():
                slot = self.slot(rank, call)
                if slot not in meets:
                    meets[slot] = not (
                        ranks.isdisjoint(slot.absent) and ranks.isdisjoint(slot.unknown)
                    )
                if meets[slot] or call.peer in ranks:
                    calls[rank] = call
                    break
        lacking = {slot: len(slot.absent - ranks) for slot in meets}

        def distance(side: Side) -> tuple[int, int]:
            slot = self.slot(min(side.ranks), side.call) if side.call else None
            return lacking.get(slot, 0) if slot else 0, -len(side.ranks)

        return sorted(self.sides(calls), key=distance)

    def sides(self, calls: dict[int, CollectiveCall | None]) -> list[Side]:
        """The smallest first."""
        alike: dict[object, list[int]] = defaultdict(list)
        for rank, call in sorted(calls.items()):
            site = Side(frozenset(), self.at[rank], call).site
            alike[
                call and (call.group, call.peer, signature(call)), site and (site.file, site.line)
            ].append(rank)
        sides = (Side(frozenset(same), self.at[same[0]], calls[same[0]]) for same in alike.values())
        return sorted(sides, key=lambda side: len(side.ranks))

    def unfinished(self) -> list[dict[int, CollectiveCall]]:
        return [self._calls[key] for key in sorted(self._calls)]

    def _has_started(self, rank: int, call: CollectiveCall) -> bool:
        if reached := self._reached[call.group].get(rank):
            return reached.get(call.backend, reached.get("", 0)) >= call.sequence
        counters = self.at[rank].counters
        return call.sequence in counters and call.sequence - 1 not in counters

    def _awaits_unknown(self, rank: int) -> bool:
        pending = self.at[rank].pending
        return bool(pending) and self.slot(rank, pending[0]) in self._lacking_only_unknown

    @functools.cached_property
    def _lacking_only_unknown(self) -> set[Slot]:
        """Of the collectives in which every known member is held up first."""
        firsts = Counter(
            self.slot(rank, position.pending[0])
            for rank, position in self.at.items()
            if position.pending
        )
        return {
            slot
            for slot, ranks in firsts.items()
            if slot.unknown and not slot.absent and ranks == len(slot.calls)
        }

    def _transfer(self, rank: int, call: CollectiveCall) -> Slot:
        """NCCL's transfers are batched and overlap, so only a blocking one shows who is absent."""
        peer, nobody = call.peer, frozenset[int]()
        if peer is None or call.backend:
            return Slot(nobody, nobody, {rank: call})
        if peer not in self.at:
            return Slot(nobody, frozenset([peer]), {rank: call})
        met = any(
            other.operation == _PARTNER.get(call.operation) and other.peer in (rank, None)
            for other in self.at[peer].pending
        )
        return Slot(nobody if met else frozenset([peer]), nobody, {rank: call})

    @property
    def _idle_peers(self) -> set[int]:
        peers = {call.peer for position in self.positions for call in position.pending}
        return {peer for peer in peers if peer in self.at and not self.at[peer].pending}


@functools.lru_cache(maxsize=1)  # several rules ask
def lineup(evidence: Evidence) -> Lineup:
    known = (
        each for each in evidence.of(Position) if each.activity not in ("aborted", "terminated")
    )
    return Lineup(list(known))


# In these every rank passes the same amount; in the others each may have its own.
_EVEN = ("all_reduce", "allreduce", "broadcast", "all_gather", "reduce")


def signature(call: CollectiveCall) -> tuple[str, int | None, str]:
    """What must be equal on all ranks."""
    is_even = call.operation.startswith(_EVEN) and "coalesced" not in call.operation
    if not (is_even and call.shapes):
        return call.operation, None, ""
    return call.operation, sum(map(math.prod, call.shapes)), call.dtype
