"""Proves a deadlock from the ranks' collectives, and finds the side that took the wrong turn."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from torchmedic.analysis.error_matches import ended_well
from torchmedic.analysis.hangs.wait_graph import GONE, Lineup, Side, Slot, lineup, signature
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Frame, deepest_own
from torchmedic.probe.schema.positions import CONNECTING, CollectiveCall, Position, SourceBlock

WAITS = r"\.(?:wait|wait_tensor|synchronize|result|backward)\(|\bdist(?:ributed)?\.\w+\("
WAITING_FILES = ("torch/distributed/", "torch/autograd/", "nn/parallel/", "torch/futures/")
ABOUT_RANKS = r"(?i)rank|is_main|main_process|master|chief|primary|global_zero|leader|process_index"
ABOUT_DATA = r"(?i)loss|best|improv|better|acc|score|metric|nan|finite|time|random|\.item\("
SAME_FOR_ALL = r"(?i)__name__|distrib|world_size|ddp|is_initialized|rank\s*(?:!=\s*-1|>=\s*0)"
# gone: the odd side is no more. left-loop: it is past a loop that the others are in.
# branch: its call is under a condition. extra: it made a call earlier that no other rank did.
Turn = Literal["gone", "left-loop", "branch", "extra", "sizes", "unknown"]


class Deadlock(Struct, frozen=True):
    lineup: Lineup
    odd: Side
    usual: Side
    turn: Turn
    is_blamed: bool = True  # False if the usual side may as well be at fault
    block: SourceBlock | None = None  # the branch
    extra: CollectiveCall | None = None
    in_one_slot: bool = False  # else each waits in a call that the other has not reached

    @property
    def has_left(self) -> bool:
        return self.turn in ("gone", "left-loop")

    @property
    def loops_left(self) -> list[SourceBlock]:
        return _loops_left(self.odd, self.usual)


@functools.lru_cache(maxsize=1)
def deadlock(evidence: Evidence) -> Deadlock | None:
    ranks = lineup(evidence)
    if ended_well(evidence) or any(position.recovered for position in ranks.at.values()):
        return None
    if sides := _disagreeing(ranks):
        return _explained(ranks, sides, in_one_slot=True)
    if found := _abandoned(ranks):
        return found
    sides = _in_a_circle(ranks)
    return _explained(ranks, sides, in_one_slot=False) if len(sides) > 1 else None


def _disagreeing(ranks: Lineup) -> list[Side]:
    """Different calls under one number can never complete, whatever the hosts are doing."""
    for calls in ranks.unfinished():
        if len({signature(call) for call in calls.values() if call.operation != CONNECTING}) > 1:
            return ranks.sides(dict(calls))
    return []


def _abandoned(ranks: Lineup) -> Deadlock | None:
    gone = {rank for rank in ranks.awaited if _is_gone(ranks.at[rank])}
    waiting = [side for side in ranks.waiting_for(gone) if is_held_up(side.position)]
    if not (gone and waiting):
        return None
    leavers = ranks.sides(dict.fromkeys(gone))
    odd = min(leavers, key=lambda side: side.position.activity == "left")
    return Deadlock(ranks, odd, waiting[0], "gone")


def _is_gone(position: Position) -> bool:
    """Under NCCL, `destroy_process_group` itself waits for the others."""
    is_leaving = any(frame.function == "destroy_process_group" for frame in position.frames)
    return position.activity in GONE or (is_leaving and position.overdue)


def is_held_up(position: Position) -> bool:
    """Whether it can start no further call. A rank that works on beside an asynchronous one can."""
    if position.activity in ("unknown", "failed"):
        return True
    if position.activity not in ("still", "computing", "polling") or not position.overdue:
        return False
    if position.activity == "polling" or not position.frames:
        return True
    innermost = position.frames[-1]
    if any(call.backend not in ("gloo", "") for call in position.pending):
        return "sleep(" not in innermost.code  # with a GPU, any use of a result can be the wait
    is_at_its_call = any(_is_at(position, call) for call in position.pending)
    return (
        is_at_its_call or innermost.within(*WAITING_FILES) or bool(re.search(WAITS, innermost.code))
    )


def _is_at(position: Position, call: CollectiveCall) -> bool:
    here, there = (
        [(frame.file, frame.line) for frame in frames if frame.own]
        + [frame.function for frame in frames[-1:]]
        for frames in (position.frames, call.frames)
    )
    return bool(here) and here == there


def _in_a_circle(ranks: Lineup) -> list[Side]:
    """Ranks that each need one of the others to move first."""
    needs: dict[int, list[tuple[CollectiveCall, Slot]]] = {}
    for rank, waits in ranks.waits.items():
        position = ranks.at[rank]
        latest = position.pending[-1]
        if is_held_up(position):
            is_in_latest = latest.backend in ("gloo", "") and _is_at(position, latest)
            needs[rank] = [(latest, ranks.slot(rank, latest))] if is_in_latest else waits
    stuck = _never_freed(needs)
    # Those that nobody in the circle waits for only stand behind it.
    while True:
        slots = {slot for rank in stuck for _, slot in needs[rank]}
        missed = stuck & set().union(*(slot.absent for slot in slots))
        if missed == stuck:
            return ranks.sides({rank: needs[rank][0][0] for rank in stuck})
        stuck = missed


def _never_freed(needs: dict[int, list[tuple[CollectiveCall, Slot]]]) -> set[int]:
    """Suppose that every other rank comes in the end, and see who is released by that."""
    waiters: dict[Slot, list[int]] = defaultdict(list)
    for rank, waits in needs.items():
        for _, slot in waits:
            waiters[slot].append(rank)
    missed_in: dict[int, list[Slot]] = defaultdict(list)
    missing: Counter[Slot] = Counter()
    for slot in waiters:
        for rank in slot.absent & needs.keys():
            missed_in[rank].append(slot)
            missing[slot] += 1
    stuck, completed = set(needs), [slot for slot in waiters if not missing[slot]]
    while completed:
        for rank in stuck.intersection(waiters[completed.pop()]):
            stuck.remove(rank)
            for slot in missed_in[rank]:
                missing[slot] -= 1
                completed += [slot] * (not missing[slot])
    return stuck


def _explained(ranks: Lineup, sides: list[Side], in_one_slot: bool) -> Deadlock:
    many = sides[-1]
    differ = (
        s for s in sides if s.call and many.call and signature(s.call) != signature(many.call)
    )
    few = next(differ, sides[0]) if in_one_slot else sides[0]
    outvoted = len(few.ranks) < len(many.ranks)
    found = functools.partial(Deadlock, ranks, in_one_slot=in_one_slot)
    pairs = [(few, many), (many, few)]
    for odd, usual in pairs:
        if extra := _extra_call(odd, usual):
            return found(odd, usual, "extra", extra=extra)
    is_one_call = few.call and many.call and _kind(few.call) == _kind(many.call)
    if in_one_slot and is_one_call and _line(few.site) == _line(many.site):
        return found(few, many, "sizes", outvoted)
    branches = [(odd, usual, block) for odd, usual in pairs if (block := _branch(odd, usual))]
    if len(branches) == 1:
        odd, usual, block = branches[0]
        if odd is many and outvoted:  # the few skipped it
            odd, usual = usual, odd
        return found(odd, usual, "branch", block=block)
    for odd, usual in pairs:
        if _has_left_the_loop(odd, usual):
            return found(odd, usual, "left-loop")
    unusual = [pair for pair in pairs if not _is_routine(pair[0]) and _is_routine(pair[1])]
    if unusual and not outvoted:
        return found(*unusual[0], "unknown")
    return found(few, many, "unknown", outvoted, block=branches[0][2] if branches else None)


def _line(frame: Frame | None) -> tuple[str, int] | None:
    """By its file's name: the nodes may keep the code in different folders."""
    return (re.split(r"[\\/]", frame.file)[-1], frame.line) if frame else None


def _kind(call: CollectiveCall) -> tuple[object, ...]:
    return call.group, call.operation, _line(deepest_own(call.frames))


def _is_routine(side: Side) -> bool:
    return side.call is not None and _kind(side.call) in map(_kind, side.position.finished)


def _extra_call(odd: Side, usual: Side) -> CollectiveCall | None:
    """A call that happened to fit another one, and so put this side one ahead without a hang."""
    if not (odd.call and usual.call):
        return None
    theirs = [call for call in usual.position.finished if call.group == usual.call.group]
    ours = [call for call in odd.position.finished if call.group == usual.call.group]
    their_kinds, our_kinds = set(map(_kind, [*theirs, usual.call])), set(map(_kind, ours))
    # `if rank == 0: broadcast(x) else: broadcast(y)` is one call, made from two lines.
    twins = {call.sequence for call in theirs if _kind(call) not in our_kinds}
    remembered = min((call.sequence for call in theirs), default=0)
    for call in reversed(ours):
        is_comparable = deepest_own(call.frames) and call.sequence > remembered
        if is_comparable and _kind(call) not in their_kinds and call.sequence not in twins:
            return call
    return None


def _blocks(side: Side) -> list[SourceBlock]:
    """From the outside in."""
    around = (
        block
        for frame in side.frames
        if frame.own
        for block in side.position.blocks
        if block.holds(frame)
    )
    return list(dict.fromkeys(around))


def _only_around(side: Side, other: Side) -> list[SourceBlock]:
    shared = {(_line(block.head), block.first) for block in _blocks(other)}
    return [block for block in _blocks(side) if (_line(block.head), block.first) not in shared]


def _branch(odd: Side, usual: Side) -> SourceBlock | None:
    branches = [
        block
        for block in _only_around(odd, usual)
        if not block.is_loop and not re.search(SAME_FOR_ALL, block.head.code)
    ]
    by_rank = next((b for b in branches if re.search(ABOUT_RANKS, b.head.code)), None)
    # A condition on the data counts only within a loop that both sides are still in.
    shares_loop = {b for b in _blocks(odd) if b.is_loop} - set(_only_around(odd, usual))
    if _loops_left(odd, usual):  # then having fewer batches is likelier than most conditions
        branches = [block for block in branches if re.search(ABOUT_DATA, block.head.code)]
    return by_rank or (
        branches[0] if branches and shares_loop and not is_in_backward(odd) else None
    )


def _loops_left(odd: Side, usual: Side) -> list[SourceBlock]:
    return [block for block in _only_around(usual, odd) if block.is_loop]


def is_in_backward(side: Side) -> bool:
    return any(frame.function == "backward" and not frame.own for frame in side.frames)


def _is_in_a_step(side: Side) -> bool:
    return is_in_backward(side) or any(
        frame.within("nn/parallel/", "distributed/fsdp/") for frame in side.frames
    )


def _has_left_the_loop(odd: Side, usual: Side) -> bool:
    if is_in_backward(odd):
        return False
    if _loops_left(odd, usual):
        return _is_in_a_step(usual) or not _loops_left(usual, odd)
    # The loop is a framework's, or there is no source to read.
    has_loop = any(block.is_loop for block in _blocks(odd))
    is_closing = odd.call is not None and odd.call.operation == "barrier"
    return is_closing and _is_in_a_step(usual) and not has_loop
