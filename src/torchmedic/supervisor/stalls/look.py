"""One look: asks every process where it stands, and turns the answers into positions."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

import psutil

from torchmedic import probe
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.positions import Position, WorkerPosition
from torchmedic.sources.ownership import brief
from torchmedic.sources.run_folder.files import decoded
from torchmedic.sources.run_folder.positions import Answer
from torchmedic.supervisor.stalls import frozen
from torchmedic.supervisor.stalls.pulses import FROZEN_SECONDS, Process, Pulses, is_alive

ANSWER_SECONDS = FROZEN_SECONDS + probe.TICK_SECONDS
BUSY_SHARE = 0.25  # of one core, for a helper such as a compiler
MAX_WORKERS = 64


class Look:
    def __init__(self, folder: Path, pulses: Pulses, own_packages: tuple[str, ...]) -> None:
        self._folder = folder
        self._pulses = pulses
        self._own_packages = own_packages
        self._began = time.monotonic()
        self._answers: dict[Path, Answer] = {}
        self._of_ranks = any(each.is_in_group for each in pulses.ranks)
        self._asked = pulses.ranks if self._of_ranks else pulses.living
        self._cpu = {process: _childrens_cpu(process) for process in self._asked}
        with (folder / probe.QUESTION).open("ab", buffering=0) as question:
            question.write(b"?")
            self._number = question.tell()

    def is_complete(self) -> bool:
        return time.monotonic() - self._began > ANSWER_SECONDS or all(
            process.ended or process.is_frozen or self._has_answered(process)
            for process in self._asked
        )

    def positions(self) -> list[Position]:
        found = {each: place for each in self._asked if (place := self._position(each))}
        if self._of_ranks:
            return list(found.values())
        # Launchers and pools import torch too, and wait for ever as a matter of course.
        users = [each for each in found if found[each].own_frame or each.pulse.events]
        users = [each for each in users if found[each].activity not in ("left", "failed", "died")]
        pids = {each.pid for each in users}
        return [found[each] for each in users if pids.isdisjoint(self._cpu[each])]

    def _has_answered(self, process: Process) -> bool:
        answer = self._answer(process, process.pid)
        return answer is not None and all(
            self._answer(process, pid) or not is_alive(pid) for pid in answer.workers[:MAX_WORKERS]
        )

    def _answer(self, process: Process, pid: int) -> Answer | None:
        file = process.sibling(probe.ANSWER, pid)
        if file not in self._answers:
            answer = decoded(file, Answer)
            if answer and answer.question == self._number:
                self._answers[file] = answer
        return self._answers.get(file)

    def _position(self, process: Process) -> Position | None:
        answer = self._answer(process, process.pid)
        if process.pulse.left and (self._of_ranks or process.ended):
            answer = decoded(process.sibling(probe.FAREWELL), Answer)
        if answer:
            position = self._with_children(process, answer)
        elif process.ended or process.is_frozen:
            position = self._of_the_silent(process)
        else:
            return None
        return replace(
            position,
            idle_seconds=round(process.idle, 1),
            overdue=process.idle >= self._pulses.patience(process) / 2,
            origin=replace(
                position.origin, host=process.host if self._pulses.spans_nodes else None
            ),
        )

    def _of_the_silent(self, process: Process) -> Position:
        rank = process.pulse.rank
        origin = Origin(ranks=() if rank is None else (rank,), live=True)
        if process.ended or not process.is_reachable:
            return Position(activity="died" if process.ended else "unknown", origin=origin)
        activity, frames = frozen.examine(process.pid, self._folder, self._own_packages)
        return Position(activity=activity, frames=frames, origin=origin)

    def _with_children(self, process: Process, answer: Answer) -> Position:
        position = answer.position(self._own_packages)
        workers = []
        for number, pid in enumerate(answer.workers[:MAX_WORKERS]):
            if told := self._answer(process, pid):
                workers.append(
                    WorkerPosition(number=number, activity=told.activity, frames=brief(told.frames))
                )
            elif process.is_reachable and is_alive(pid):
                activity, frames = frozen.examine(pid, self._folder, self._own_packages)
                workers.append(WorkerPosition(number=number, activity=activity, frames=frames))
        if (
            position.activity == "still"
            and not position.pending
            and self._helpers_work(process, answer)
        ):
            position = replace(position, activity="working")
        return replace(position, workers=tuple(workers))

    def _helpers_work(self, process: Process, answer: Answer) -> bool:
        """Children other than a loader's workers: a compiler, a download, a pool."""
        before, now = self._cpu[process], _childrens_cpu(process)
        used = sum(now[pid] - before.get(pid, 0.0) for pid in now.keys() - set(answer.workers))
        return used > BUSY_SHARE * (time.monotonic() - self._began)


def _childrens_cpu(process: Process) -> dict[int, float]:
    used = {}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(True) if process.is_reachable else ():
            with contextlib.suppress(psutil.Error):
                used[child.pid] = sum(child.cpu_times()[:2])
    return used
