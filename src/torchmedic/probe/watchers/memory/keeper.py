"""Decides when to read the meters and when to survey the variables, and writes both down.

A reading takes microseconds and a survey milliseconds, so surveys come ever more rarely, unless
the readings rise.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from ...core.backward_passes import BackwardPasses
from ...core.scheduler import TimeBudget
from ...core.session import current_session
from ...core.sheet import Sheet
from . import meters
from .meters import HOST

if TYPE_CHECKING:
    from .tracks import Tracks

FIRST_SURVEY, SPACING = 8, 1.5  # each survey comes at this many times the step of the last
ALWAYS_SURVEYED = 160  # steps; so that a busy machine does not change what a short job is told
READING_SECONDS = 2.0  # a kill leaves figures that are no older than this, or than one step
RISE_BYTES, RISE_SHARE = 48 << 20, 0.1  # a rise of both brings a survey forward
LARGE_BYTES = 768 << 20  # a smaller process that does not grow is not worth a census
GLANCE, THOROUGH, FINAL = 1_200, 30_000, 300_000  # objects in one survey
ALARMING_BYTES = 256 << 20
MAX_READINGS = 24


class Keeper:
    def __init__(self) -> None:
        self._footprints, self._growths = Sheet("footprints"), Sheet("growths")
        self._allowance = TimeBudget(free_seconds=0.05, share=0.0005)
        self._tracks: Tracks | None = None
        self._grown: list[dict[str, Any]] = []
        self._census: dict[str, dict[str, Any]] = {}
        self._history: dict[str, list[tuple[int, int]]] = {}
        self._surveyed: dict[str, int] = {}  # the readings at the last thorough survey
        self._next_survey = FIRST_SURVEY
        self._read = (0, current_session().progress.seconds())
        self._written_at = 0.0
        self._rang = False

    def look(self) -> int:
        """Returns the number of steps until the next look."""
        started, step, used = perf_counter(), current_session().progress.steps, meters.in_use()
        for census in self._census.values():
            census["at_failure"] = False  # the job has gone on
        if not self._surveyed:
            self._surveyed = {device: size * (size < LARGE_BYTES) for device, size in used.items()}
        rose = any(_has_risen(self._surveyed.get(device, 0), size) for device, size in used.items())
        affordable = step <= ALWAYS_SURVEYED or started >= self._allowance.due_at
        if rose or (step >= self._next_survey and affordable):
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            self._survey(stack, THOROUGH if rose else GLANCE)
            for device, size in used.items() if rose else ():
                self._surveyed[device] = max(size, self._surveyed.get(device, 0))
            self._next_survey = max(int(step * SPACING), FIRST_SURVEY)
            self._allowance.spend(started)
        if rose or started > self._written_at + READING_SECONDS:
            self._write(used)
        now = current_session().progress.seconds()
        (earlier, then), self._read = self._read, (step, now)
        in_time = (step - earlier) * READING_SECONDS / max(now - then, 1e-9)
        until_survey = self._next_survey - step if self._next_survey > step else step
        return max(1, int(min(step / 4, in_time, until_survey)))

    def ran_out(self, error: BaseException) -> None:
        """The exception's frames still hold what the job held."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        callers = [frame for frame, _ in traceback.walk_stack(frames[0].f_back)] if frames else []
        used = meters.in_use()
        self._survey([*reversed(frames), *callers], FINAL)
        self._write(used)

    def end(self) -> None:
        if self._grown:
            self._growths.write([{**fact, "final": True} for fact in self._grown])

    def _survey(self, frames: Iterable[FrameType], most: int) -> None:
        from . import growth
        from .tracks import Moment, Tracks
        from .walk import Walk

        self._tracks = self._tracks or Tracks()
        epoch = (
            BackwardPasses.current().epochs[0].ordinal if BackwardPasses.current().epochs else None
        )
        with torch._C.DisableTorchFunction():
            walk = Walk(frames, most)
            now = Moment(
                current_session().progress.steps, current_session().progress.seconds(), epoch
            )
            self._tracks.update(walk, now, thorough=most > GLANCE)
            if most > GLANCE:
                from . import census

                taken = {"step": current_session().progress.steps, "at_failure": most == FINAL}
                self._census = {d: {**c, **taken} for d, c in census.take(walk, most).items()}
        grown = growth.facts(self._tracks, walk.files)
        if grown or self._grown:
            self._grown = grown
            self._write(meters.in_use())
            self._growths.write(grown)
        urgent = any(fact["bytes"] > ALARMING_BYTES and fact["step_nodes"] for fact in grown)
        if urgent and not self._rang and most < FINAL:
            self._rang = True
            current_session().writer.notify_supervisor()

    def _write(self, used: dict[str, int]) -> None:
        self._written_at = perf_counter()
        devices = {**dict.fromkeys(self._census, 0), **used}
        self._footprints.write([self._footprint(*pair) for pair in devices.items()])

    def _footprint(self, device: str, used: int) -> dict[str, Any]:
        history = self._history.setdefault(device, [])
        if len(history) > 1 and history[-1][0] < history[-2][0] * 1.2:
            history.pop()  # so that they are spaced ever more widely
        history.append((current_session().progress.steps, used))
        fact: dict[str, Any] = {
            "origin": {"step": current_session().progress.steps},
            "device": device,
            "used": used,
            "history": history[-MAX_READINGS:],
            "census": self._census.get(device),
        }
        if used and (room := meters.room(device, used)):
            ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
            shared = room.kind in ("ram", "cgroup") and ranks.isdecimal()
            fact["room"] = {**room._asdict(), "sharers": int(ranks) if shared else 1}
        if device == HOST:
            sizes = [
                meters.resident(pid)
                for lane in BackwardPasses.current().epochs
                for pid in lane.loader.pids
            ]
            fact["workers"] = [size for size in sizes if size]
        return fact


def _has_risen(before: int, now: int) -> bool:
    return now - before > max(RISE_BYTES, RISE_SHARE * before)
