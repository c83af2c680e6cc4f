"""Who holds a job up when no deadlock is proven, and what that process is doing."""

from __future__ import annotations

import functools

from msgspec import Struct

from torchmedic.analysis.claims import place
from torchmedic.analysis.hangs.deadlocks import is_held_up
from torchmedic.analysis.hangs.rank_locations import (
    bystanders,
    call_name,
    called_from,
    library_call,
    slot_name,
    where_they_wait,
    without_record,
)
from torchmedic.analysis.hangs.wait_graph import BUSY, GONE, Lineup, Side, lineup
from torchmedic.analysis.message_text import sentence
from torchmedic.analysis.ranks import says, who
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Confidence, Place
from torchmedic.probe.schema.base import Frame, deepest_own
from torchmedic.probe.schema.positions import Activity, Position, WorkerPosition

MAX_OTHERS = 3
INNOCENT = (*BUSY, "input", "paused")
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
IN_WORKER = (
    "Look at what this line waits for. A lock, a pool or a connection from before the fork does "
    'not work in a worker: make it there, or pass `multiprocessing_context="spawn"`.'
)
IN_PLACE = (
    "Look at what this line waits for: a lock, a queue, a disk or a server. Give it a timeout."
)
IN_NATIVE = "`py-spy dump --native --pid PID` shows where in the native code it stands."
FROM_DUMPS = (
    "Read the last lines of {}, and check for a GPU fault (`dmesg | grep Xid`). Under "
    "`torchmedic run` the report shows the line where it stands."
)
ON_THE_LINK = "Test the link with a bare all_reduce, under `NCCL_DEBUG=INFO` if it is NCCL's."
IF_MEANT = (
    "If this work can outlast the timeout, share it among the ranks, or raise `timeout=` in "
    "`init_process_group`."
)


class Holdup(Struct, frozen=True):
    lineup: Lineup
    position: Position  # the culprit's if it is known, else a waiter's
    ranks: frozenset[int] = frozenset()  # those that the others wait for
    waiting: tuple[Side, ...] = ()
    is_seen: bool = True  # `position` is the culprit's

    @property
    def workers(self) -> list[WorkerPosition]:
        """Those that hold up the batch that it waits for; the worst first."""
        if not any(frame.function == "_next_data" for frame in self.position.frames):
            return []
        at_work = [each for each in self.position.workers if not _is_idle(each)]
        return sorted(at_work, key=lambda worker: worker.activity in INNOCENT)

    @property
    def activity(self) -> Activity:
        if not self.is_seen:
            return "unknown"
        return self.workers[0].activity if self.workers else self.position.activity

    @property
    def is_innocent(self) -> bool:
        if self.is_seen or not self.ranks:
            return self.activity in INNOCENT
        return self.position.origin.live  # a rank on another node speaks up once it is idle too

    @property
    def gist(self) -> tuple[object, ...]:
        """Equal for as long as it does the same thing, though at another line each time."""
        wait = self.waiting[0].site if self.waiting else None
        return self.activity in BUSY or self.activity, wait

    @property
    def frames(self) -> tuple[Frame, ...]:
        if not self.is_seen:
            return ()
        return self.workers[0].frames if self.workers else self.position.frames

    @property
    def frame(self) -> Frame | None:
        own = deepest_own(self.frames) or (self.position.own_frame if self.is_seen else None)
        return own or (self.waiting[0].site if self.waiting else None)

    @property
    def label(self) -> str:
        if self.is_seen and deepest_own(self.frames):
            return f"{self._subject} is here"
        if self.is_seen and self.position.own_frame:
            return "waits here for a batch"
        return f"{says(self.waiting[0].ranks, 'waits')} here" if self.waiting else ""

    @property
    def confidence(self) -> Confidence:
        if self.activity != "unknown":
            return "confirmed"
        return "likely" if self.is_seen or len(self.ranks) <= 1 else "possible"

    @property
    def related(self) -> list[Place | None]:
        asker = (
            place(self.position.own_frame, "the batch is awaited here") if self.workers else None
        )
        return [*map(where_they_wait, self.waiting[:2]), asker or called_from(self.frames)]

    def title(self, past: bool = False, seconds: float = 0.0) -> str:
        seconds = seconds or max((side.position.idle_seconds for side in self.waiting), default=0)
        idle = wording.duration(seconds or self.position.idle_seconds)
        if not self.waiting:
            return f"no progress for {idle}: {self._state(past)}"
        side = self.waiting[0]
        waited = (
            says(side.ranks, "waited")
            if past or not seconds
            else says(side.ranks, "has waited", "have waited")
        )
        wait = f"{waited}{f' {idle}' * bool(seconds)} in {call_name(side)}"
        if self.activity != "unknown":
            left = self._time_left()
            tail = f" ({wording.duration(left)} to the timeout)" if left and not past else ""
            return f"{wait}{tail} while {self._state(past)}"
        if not self.ranks:
            return f"{wait}, which every rank has started"
        return f"{wait} for {who(self.ranks)}"

    @property
    def explanation(self) -> list[str]:
        inside = library_call(self.frames)
        return [
            self._absence(),
            sentence(f"{self._subject} is inside {inside}") if inside else "",
            self._other_workers(),
            self._other_places(),
            bystanders(self.lineup, self.ranks, self.waiting[0].ranks) if self.waiting else "",
            without_record(self.lineup) if self.is_seen and self.waiting else "",
        ]

    @property
    def fix(self) -> list[str]:
        if self.activity == "unknown":
            if self.is_innocent:
                return [IF_MEANT]
            return [FROM_DUMPS.format(who(self.ranks)) if self.ranks else ON_THE_LINK]
        if self.is_innocent:
            return [IF_MEANT if self.waiting else "Nothing, if it is meant to take this long."]
        return [IN_NATIVE if self.activity == "frozen" else IN_WORKER if self.workers else IN_PLACE]

    @property
    def _subject(self) -> str:
        process = who(self.ranks or self.position.origin.ranks, "")
        if self.workers:
            return f"loader worker {self.workers[0].number}" + f" of {process}" * bool(process)
        return process or "the main thread"

    def _state(self, past: bool) -> str:
        several = not self.workers and len(self.ranks or self.position.origin.ranks) > 1
        verb = ("was", "were") if past else ("is", "are")
        state = _STATES.get(self.activity, "silent")
        if self.activity in BUSY:
            tasks = (
                task for file, task in _TASKS.items() if any(f.within(file) for f in self.frames)
            )
            state = next(tasks, state)
        frame = deepest_own(self.frames)
        named = frame and frame.function != "<module>" and self.activity in (*BUSY, "still")
        inside = f" in `{frame.function}`" if frame and named else ""
        return f"{self._subject} {verb[several]} {state}{inside}"

    def _time_left(self) -> float:
        """The wait began at most this long ago."""
        return max(
            0.0,
            min(
                (
                    side.call.timeout_seconds - side.position.idle_seconds
                    for side in self.waiting
                    if side.call and side.call.timeout_seconds
                ),
                default=0.0,
            ),
        )

    def _absence(self) -> str:
        if not self.waiting:
            return ""
        slot = slot_name(self.lineup, self.waiting[0].call)
        if not self.ranks:
            return f"No rank is absent from {slot}, so suspect the link or a stuck GPU."
        if not self.is_seen:
            doubt = (
                "may be making progress on another node" if self.is_innocent else "left no record"
            )
            return sentence(f"{who(self.ranks)} {doubt}; all the others have started {slot}")
        own = self.position.pending
        behind = (
            f". Its own `{own[0].operation}` is unfinished, though no rank is known to be missing"
            " from it"
            if own and self.activity == "unknown"
            else ""
        )
        return sentence(f"{says(self.ranks, 'has', 'have')} not started {slot}{behind}")

    def _other_workers(self) -> str:
        if not self.is_seen or not any(f.function == "_next_data" for f in self.position.frames):
            return ""
        places: dict[str, list[int]] = {}
        for worker in self.position.workers:
            if worker not in self.workers[:1]:
                place = "idle" if _is_idle(worker) else _at(worker.frames)
                places.setdefault(place, []).append(worker.number)
        told = (f"{wording.listed(numbers)} {place}" for place, numbers in places.items())
        lead = "Other workers" if self.workers else "Workers"
        return f"{lead}: {'; '.join(list(told)[:MAX_OTHERS])}." if places else ""

    def _other_places(self) -> str:
        """Ranks that hold the job up too, or stand idle, somewhere else."""
        at = self.lineup.at
        rest = self.ranks if self.waiting else {r for r in at if at[r].activity not in GONE}
        sides = self.lineup.sides(dict.fromkeys(rest & at.keys()))
        if len(sides) < 2:
            return ""
        told = (f"{who(side.ranks)} {_at(side.frames)}" for side in sides)
        return f"They stand in different places: {wording.listed(told, MAX_OTHERS)}."


@functools.lru_cache(maxsize=1)
def holdup(evidence: Evidence) -> Holdup | None:
    ranks = lineup(evidence)
    present = [each for each in ranks.positions if each.activity not in GONE]
    if not any(each.pending or each.overdue for each in present):
        return None
    # At any moment some rank waits briefly for another.
    has_waited = any(p.pending and (p.overdue or p.activity == "unknown") for p in present)
    free_to_come = {rank for rank in ranks.absent if not is_held_up(ranks.at[rank])}
    awaited = {rank for rank in ranks.awaited | free_to_come if ranks.at[rank].activity not in GONE}
    if awaited and has_waited:
        worst = min((Holdup(ranks, ranks.at[rank]) for rank in sorted(awaited)), key=_mildness)
        alike = {
            r for r in awaited if _mildness(Holdup(ranks, ranks.at[r]))[0] == worst.is_innocent
        }
        return Holdup(ranks, worst.position, frozenset(alike), tuple(ranks.waiting_for(alike)))
    if has_waited and (waiting := ranks.waiting_for(ranks.unheard)):
        return Holdup(ranks, waiting[0].position, frozenset(ranks.unheard), tuple(waiting), False)
    free = [each for each in present if each.activity != "unknown" and not _waits(each)]
    if free:
        worst = min((Holdup(ranks, each) for each in free), key=_mildness)
        # Among ranks, one that works may be what the others stand still for.
        if not worst.position.overdue or len(ranks.at) > 1:
            worst = next((Holdup(ranks, each) for each in free if each.activity in INNOCENT), worst)
        if not worst.position.overdue:
            return None
        return Holdup(ranks, worst.position, frozenset(worst.position.origin.ranks))
    waiting = ranks.sides({rank: at.pending[0] for rank, at in ranks.at.items() if at.pending})
    return (
        Holdup(ranks, waiting[-1].position, waiting=tuple(waiting[::-1]), is_seen=False)
        if waiting and has_waited
        else None
    )


def _waits(position: Position) -> bool:
    return bool(position.pending) and position.activity not in ("working", "input", "paused")


def _mildness(found: Holdup) -> tuple[bool, int]:
    return found.is_innocent, len(found.position.origin.ranks)


def _is_idle(worker: WorkerPosition) -> bool:
    """It waits for indices, with nothing left to load."""
    in_queue = bool(worker.frames) and worker.frames[-1].within("selectors.py", "multiprocessing/")
    return in_queue and not any(frame.function == "fetch" for frame in worker.frames)


def _at(frames: tuple[Frame, ...]) -> str:
    frame = deepest_own(frames) or (frames[-1] if frames else None)
    return f"at {frame.file.rpartition('/')[2]}:{frame.line}" if frame else "in an unknown place"
