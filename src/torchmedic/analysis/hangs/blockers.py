"""Finds the process that blocks a job when no deadlock is proven, and says what it is doing."""

from __future__ import annotations

import functools

from msgspec import Struct

from torchmedic.analysis.claims import place
from torchmedic.analysis.hangs import rank_locations
from torchmedic.analysis.hangs.deadlocks import is_blocked
from torchmedic.analysis.hangs.wait_graph import (
    BUSY,
    GONE,
    WORLD,
    Waiters,
    WaitGraph,
    build_wait_graph,
)
from torchmedic.analysis.message_text import sentence
from torchmedic.analysis.ranks import ranks_with_verb, who
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Confidence, Place
from torchmedic.model.units import rough_duration
from torchmedic.probe.schema.base import Frame, deepest_own
from torchmedic.probe.schema.positions import Activity, Position, WorkerPosition

MAX_LISTED = 3
MAY_RECOVER = (*BUSY, "input", "paused")
_STATES: dict[str, str] = {
    "working": "busy",
    "computing": "busy",
    "polling": "polling",
    "still": "standing still",
    "frozen": "in native code that holds the GIL",
    "input": "waiting for input",
    "paused": "paused, in a debugger or by a signal",
}
_TASKS = {"torch/serialization": "saving or loading", "torch/_dynamo/": "compiling"}
_TASKS |= {"torch/_inductor/": "compiling", "distributed/checkpoint/": "saving or loading"}
_AWAITING_FILES = ("distributed_c10d.py", "torch/nn/parallel/", "torch/autograd/graph.py")
IN_WORKER = (
    "Look at what this line waits for. A lock, a pool or a connection from before the fork does "
    'not work in a worker: make it there, or pass `multiprocessing_context="spawn"`.'
)
IN_CODE = (
    "Look at what this line waits for: a lock, a queue, a disk or a server. Give it a timeout."
)
IN_NATIVE = "`py-spy dump --native --pid PID` shows where it is in the native code."
FROM_DUMPS = (
    "Read the last lines of {}, and check for a GPU fault (`dmesg | grep Xid`). Under "
    "`torchmedic run` the report shows the line that it is on."
)
TEST_THE_LINK = "Test the link with a bare all_reduce, under `NCCL_DEBUG=INFO` if it is NCCL's."
SAME_CALLS = (
    "They may be waiting for each other: check that every rank makes the same collective calls, "
    "in the same order."
)
IF_INTENDED = (
    "If this work can outlast the timeout, share it among the ranks, or raise `timeout=` in "
    "`init_process_group`."
)


class Blocker(Struct, frozen=True):
    """The ranks, or the single process, that the rest of the job is waiting for."""

    graph: WaitGraph
    position: Position  # the blocker's own if it is recorded, else a waiter's
    ranks: frozenset[int] = frozenset()  # those that the others wait for
    waiting: tuple[Waiters, ...] = ()
    is_recorded: bool = True  # whether `position` is the blocker's own
    is_mutual: bool = False  # every rank seems to wait for another, and torch kept no record

    @property
    def workers(self) -> list[WorkerPosition]:
        """The loader workers whose batch it is waiting for, stuck ones before busy ones."""
        if not _awaits_batch(self.position):
            return []
        at_work = [each for each in self.position.workers if not _is_idle(each)]
        return sorted(at_work, key=lambda worker: worker.activity in MAY_RECOVER)

    @property
    def activity(self) -> Activity:
        if not self.is_recorded:
            return "unknown"
        return self.workers[0].activity if self.workers else self.position.activity

    @property
    def may_recover(self) -> bool:
        """Whether it is busy, paused or waiting for input, so that the job may yet go on."""
        if self.is_recorded or not self.ranks:
            return self.activity in MAY_RECOVER
        return self.position.origin.live  # a rank on another node reports only once it is idle

    @property
    def signature(self) -> tuple[object, ...]:
        """A key that stays equal while it does the same thing, even as its line changes."""
        wait = self.waiting[0].site if self.waiting else None
        return self.activity in BUSY or self.activity, wait

    @property
    def frames(self) -> tuple[Frame, ...]:
        if not self.is_recorded:
            return ()
        return self.workers[0].frames if self.workers else self.position.frames

    @property
    def frame(self) -> Frame | None:
        own = deepest_own(self.frames) or (self.position.own_frame if self.is_recorded else None)
        return own or (self.waiting[0].site if self.waiting else None)

    @property
    def label(self) -> str:
        if self.is_recorded and deepest_own(self.frames):
            return f"{self._subject} is here"
        if self.is_recorded and self.position.own_frame:
            return "waits here for a batch"
        return f"{ranks_with_verb(self.waiting[0].ranks, 'waits')} here" if self.waiting else ""

    @property
    def confidence(self) -> Confidence:
        if self.activity != "unknown":
            return "confirmed"
        return "likely" if self.is_recorded or len(self.ranks) <= 1 else "possible"

    @property
    def related(self) -> list[Place | None]:
        loop = place(self.position.own_frame if self.workers else None, "the batch is awaited here")
        return [
            *map(rank_locations.waiting_place, self.waiting[:2]),
            loop or rank_locations.called_from(self.frames),
        ]

    def title(self, past: bool = False, seconds: float = 0.0) -> str:
        seconds = seconds or max((side.position.idle_seconds for side in self.waiting), default=0)
        idle = rough_duration(seconds or self.position.idle_seconds)
        if self.is_mutual:
            return f"no progress for {idle}: {who(self.ranks)} {'stood' if past else 'stand'} still"
        if not self.waiting:
            return f"no progress for {idle}: {self._state(past)}"
        side = self.waiting[0]
        verbs = ("waited",) if past or not seconds else ("has waited", "have waited")
        waited = ranks_with_verb(side.ranks, *verbs)
        wait = f"{waited}{f' {idle}' * bool(seconds)} in {rank_locations.call_name(side)}"
        if self.activity != "unknown":
            left = self._time_left()
            tail = f" ({rough_duration(left)} to the timeout)" if left and not past else ""
            return f"{wait}{tail} while {self._state(past)}"
        if not self.ranks:
            return f"{wait}, which every rank has started"
        return f"{wait} for {who(self.ranks)}"

    @property
    def explanation(self) -> list[str]:
        inside = _library_call(self.frames)
        waiters = self.waiting[0].ranks if self.waiting else None
        return [
            self._who_is_absent(),
            sentence(f"{self._subject} is inside {inside}") if inside else "",
            self._other_workers(),
            self._other_places(),
            rank_locations.other_blocked_ranks(self.graph, self.ranks, waiters) if waiters else "",
            _unrecorded_ranks(self.graph) if self.is_recorded and self.waiting else "",
        ]

    @property
    def fix(self) -> list[str]:
        if self.is_mutual:
            return [SAME_CALLS]
        if self.activity == "unknown":
            if self.may_recover:
                return [IF_INTENDED]
            return [FROM_DUMPS.format(who(self.ranks)) if self.ranks else TEST_THE_LINK]
        if self.may_recover:
            return [IF_INTENDED if self.waiting else "Nothing, if it is meant to take this long."]
        return [IN_NATIVE if self.activity == "frozen" else IN_WORKER if self.workers else IN_CODE]

    @property
    def _subject(self) -> str:
        ranks = frozenset() if self.is_mutual else self.ranks
        process = who(ranks or self.position.origin.ranks, "")
        if self.workers:
            return f"loader worker {self.workers[0].number}" + f" of {process}" * bool(process)
        return process or "the main thread"

    def _state(self, past: bool) -> str:
        several = not self.workers and len(self.ranks or self.position.origin.ranks) > 1
        verb = ("was", "were") if past else ("is", "are")
        state = _STATES.get(self.activity, "silent")
        if self.activity in BUSY:
            files = (file for file in _TASKS if any(frame.within(file) for frame in self.frames))
            state = _TASKS.get(next(files, ""), state)
        frame = deepest_own(self.frames)
        named = frame and frame.function != "<module>" and self.activity in (*BUSY, "still")
        inside = f" in `{frame.function}`" if frame and named else ""
        return f"{self._subject} {verb[several]} {state}{inside}"

    def _time_left(self) -> float:
        """Return the seconds until the first waiter times out, or 0 if that is not known."""
        left = (
            side.call.timeout_seconds - side.position.idle_seconds
            for side in self.waiting
            if side.call and side.call.timeout_seconds
        )
        return max(0.0, min(left, default=0.0))

    def _who_is_absent(self) -> str:
        if not self.waiting:
            return ""
        collective = rank_locations.collective_name(self.graph, self.waiting[0].call)
        if not self.ranks:
            return f"No rank is absent from {collective}, so suspect the link or a stuck GPU."
        if not self.is_recorded:
            elsewhere = "may be making progress on another node"
            status = elsewhere if self.may_recover else "left no record"
            return sentence(f"{who(self.ranks)} {status}; all the others have started {collective}")
        text = f"{ranks_with_verb(self.ranks, 'has', 'have')} not started {collective}"
        if (own := self.position.pending) and self.activity == "unknown":
            text += (
                f". Its own `{own[0].operation}` is unfinished, though no rank is known to be"
                " missing from it"
            )
        return sentence(text)

    def _other_workers(self) -> str:
        if not self.is_recorded or not _awaits_batch(self.position):
            return ""
        places: dict[str, list[int]] = {}
        for worker in self.position.workers:
            if worker not in self.workers[:1]:
                place = "idle" if _is_idle(worker) else _at(worker.frames)
                places.setdefault(place, []).append(worker.number)
        phrases = (f"{wording.listed(numbers)} {place}" for place, numbers in places.items())
        lead = "Other workers" if self.workers else "Workers"
        return f"{lead}: {'; '.join(list(phrases)[:MAX_LISTED])}." if places else ""

    def _other_places(self) -> str:
        """Say where the blocking or idle ranks are, if they are not all on one line."""
        at = self.graph.at
        rest = self.ranks if self.waiting else {r for r in at if at[r].activity not in GONE}
        sides = self.graph.group_waiters(dict.fromkeys(rest & at.keys()))
        if len(sides) < 2:
            return ""
        phrases = (f"{who(side.ranks)} {_at(side.frames)}" for side in sides)
        return f"They are on different lines: {wording.listed(phrases, MAX_LISTED)}."


@functools.lru_cache(maxsize=1)
def find_blocker(evidence: Evidence) -> Blocker | None:
    """Find what blocks the job, or return None if nothing has waited for long."""
    graph = build_wait_graph(evidence)
    present = [each for each in graph.positions if each.activity not in GONE]
    if not any(each.pending or each.overdue for each in present):
        return None
    # At any moment some rank waits briefly for another.
    has_waited = any(p.pending and (p.overdue or p.activity == "unknown") for p in present)
    unblocked = {rank for rank in graph.absent if not is_blocked(graph.at[rank])}
    awaited = {rank for rank in graph.awaited | unblocked if graph.at[rank].activity not in GONE}
    if awaited and has_waited:
        blockers = {rank: Blocker(graph, graph.at[rank]) for rank in sorted(awaited)}
        worst = min(blockers.values(), key=_blame_order)
        alike = {rank for rank, each in blockers.items() if each.may_recover == worst.may_recover}
        return Blocker(graph, worst.position, frozenset(alike), tuple(graph.waiting_for(alike)))
    if has_waited and (waiting := graph.waiting_for(unknown := graph.awaited_unknown)):
        return Blocker(graph, waiting[0].position, frozenset(unknown), tuple(waiting), False)
    others = [each for each in present if each.activity != "unknown" and not _is_waiting(each)]
    if others:
        blamed = [each for each in others if not _may_await_ranks(each)] or others
        worst = min((Blocker(graph, each) for each in blamed), key=_blame_order)
        # With several ranks, the idle ones may be waiting for one that is busy.
        if not worst.position.overdue or len(graph.at) > 1:
            busy = (Blocker(graph, each) for each in others if each.activity in MAY_RECOVER)
            worst = next(busy, worst)
        if not worst.position.overdue:
            return None
        if len(graph.at) > 1 and all(map(_may_await_ranks, graph.at.values())):
            return Blocker(graph, worst.position, frozenset(graph.at), is_mutual=True)
        return Blocker(graph, worst.position, frozenset(worst.position.origin.ranks))
    waiting = graph.group_waiters({r: at.pending[0] for r, at in graph.at.items() if at.pending})
    if not (waiting and has_waited):
        return None
    return Blocker(graph, waiting[-1].position, waiting=tuple(waiting[::-1]), is_recorded=False)


def _awaits_batch(position: Position) -> bool:
    return any(frame.function == "_next_data" for frame in position.frames)


def _is_waiting(position: Position) -> bool:
    return bool(position.pending) and position.activity not in ("working", "input", "paused")


def _may_await_ranks(position: Position) -> bool:
    """Without a Flight Recorder only the stack shows it: a collective, or a pass through DDP."""
    is_inside = any(each.within(*_AWAITING_FILES) for each in position.frames[-1:])
    return is_inside and position.activity == "still" and not position.pending


def _blame_order(found: Blocker) -> tuple[bool, int]:
    return found.may_recover, len(found.position.origin.ranks)


def _is_idle(worker: WorkerPosition) -> bool:
    """Whether the worker is waiting for indices, with nothing left to load."""
    in_queue = bool(worker.frames) and worker.frames[-1].within("selectors.py", "multiprocessing/")
    return in_queue and not any(frame.function == "fetch" for frame in worker.frames)


def _at(frames: tuple[Frame, ...]) -> str:
    frame = deepest_own(frames) or (frames[-1] if frames else None)
    return f"at {frame.file.rpartition('/')[2]}:{frame.line}" if frame else "in an unknown place"


def _library_call(frames: tuple[Frame, ...]) -> str:
    """Name the innermost frame, as "`get` (queue.py)", if it is not the user's own."""
    if not frames or frames[-1].own or frames[-1].file.startswith("<"):
        return ""
    file = wording.short_path(frames[-1].file)
    file = file if "/" not in file[:1] else file.rpartition("/")[2]
    return f"`{frames[-1].function}` ({file})"


def _unrecorded_ranks(graph: WaitGraph) -> str:
    missing = graph.members(WORLD) - graph.at.keys()
    return f"Nothing is known of {who(missing)}." if missing else ""
