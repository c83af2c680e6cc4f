"""The files that the probe wrote, a few for each process."""

from __future__ import annotations

import io
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchmedic.model.facts import Exit, Fact, Origin, Rank, Stack, Trained, as_ranks
from torchmedic.model.raised import Died, Handling, Raised, Swallowed
from torchmedic.model.record import End
from torchmedic.model.replicas import Reached
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder.files import content, decoded, process_of
from torchmedic.sources.run_folder.processes import Processes
from torchmedic.sources.run_folder.swallowed import cost_of
from torchmedic.sources.text import read_log

MOST_GAPS = 5


class _Progress(NamedTuple):
    steps: int = 0
    events: int = 0
    rank: int = -1
    passes: int = 0  # backward passes before the first step; a lower bound


class _Error(Struct, frozen=True, kw_only=True):
    time: float
    raised: Raised
    rank: Rank | None = None
    step: int | None = None
    events: int = 0
    handling: Handling | None = None


class ProbeFiles:
    def __init__(self, folder: Path, options: ReadOptions, command: tuple[str, ...] = ()) -> None:
        self._folder = folder
        self._options = options
        self._processes = Processes(folder, command)
        self._survivors: list[str] = []
        self.unread: list[Path] = []
        self.versions = decoded(folder / "attached.json", dict[str, str]) or {}
        self._progress = {
            process_of(path): _progress(path, self.unread) for path in folder.glob("*.progress")
        }
        self.steps = max((each.steps for each in self._progress.values()), default=0)
        notes = (content(path).decode(errors="replace") for path in sorted(folder.glob("*.gaps")))
        self.gaps = list(dict.fromkeys("".join(notes).splitlines()))[:MOST_GAPS]

    @property
    def is_first_node(self) -> bool:
        """Whether all its processes were on the node of rank 0, where local ranks are global."""
        hosts = {process.rpartition("-")[0] for process in self._progress}
        return len(hosts) == 1 and any(each.rank == 0 for each in self._progress.values())

    def failures(self, end: End | None) -> tuple[list[Raised], list[Fact]]:
        """The errors in the order in which they were raised, and all else that went wrong."""
        status = end.status if end else None
        found = []
        for path in self._folder.glob("*.error*.json"):
            if error := decoded(path, _Error, self.unread):
                found.append((error, process_of(path)))
        found.sort(key=lambda pair: pair[0].time)
        died = {process: error for error, process in found if error.raised.fatal}
        crashes = self._crashes()
        # A signal from outside reaches every process of the job.
        deaths = self._deaths(died, crashes) if end and not (status or end.signals) else {}
        in_tests = status == 0 and self._processes.are_tests
        excused = {process for process, death in deaths.items() if death.replaced or in_tests}
        last = {process: error for error, process in found}
        asked = {
            text
            for path in self._folder.glob("*.asked.json")
            for text in decoded(path, list[str]) or ()
        }
        errors: list[Raised] = []
        facts: list[Fact] = [stack for process, stack in crashes.items() if process not in excused]
        for error, process in found:
            origin = Origin(ranks=as_ranks(error.rank), step=error.step, live=True, process=process)
            raised = error.raised.settled(origin, error.raised.fatal and process not in excused)
            cost = None if in_tests or status is None else self._cost(error, raised, asked)
            # A process that died later may have printed this very error on its way out.
            if cost and process in died and cost.cost != "batches" and cost.lost < 2:
                cost = None
            final = last[process] is error and not died
            own_status = deaths[process].status if process in deaths.keys() - excused else status
            ended = final and self._ended(error, process, own_status)
            if ended or (cost and cost.severity == "error"):
                raised = raised.settled(origin, fatal=True)
            if cost and not (own_status and cost.handling.exits):
                facts.append(cost)
            errors.append(raised)
        for process, death in {} if in_tests else deaths.items():
            if death.replaced or not (process in died or process in crashes):
                facts.append(death)
            if death.status and death.status < 0 and not death.replaced:
                facts.append(Exit(status=death.status, origin=death.origin))
        return errors, facts

    def _cost(self, error: _Error, raised: Raised, asked: set[str]) -> Swallowed | None:
        if (handling := error.handling) is None:
            return None
        process = raised.origin.process
        at = self._progress.get(process, _Progress())
        steps = at.steps or at.passes * (not handling.has_optimizer)
        others = any(each.steps for name, each in self._progress.items() if name != process)
        unasked = handling.by == "future" and not any(
            f"{raised.name}: {raised.message}".startswith(text) for text in asked
        )
        if unasked or handling.by == "thread":
            # Other threads' steps do not make up for this one's.
            handling = replace(handling, last_step=steps, trial=False)
        elif handling.by == "future" and (others or steps > handling.last_step):
            handling = replace(handling, trial=True)
        batches = at.events - at.steps
        cost = cost_of(raised, handling, steps, batches, at.events > error.events + 1, others)
        if cost and cost.severity == "error" and self._is_replaced(process, error.time):
            cost = replace(cost, cost="survived", severity="note")
        return cost and replace(cost, unasked=unasked, handling=error.handling)

    def _ended(self, error: _Error, process: str, status: int | None) -> bool:
        """A handled error after which nothing more was done, as under Hydra."""
        if self._progress.get(process, _Progress()).events > error.events + bool(error.handling):
            return False
        if handling := error.handling:
            told = handling.exits or handling.shown == "traceback"
            return told and status is not None and status > 0
        return bool(status) or any(link.scene and link.scene.batch for link in error.raised.chain())

    def _deaths(self, died: dict[str, _Error], crashes: dict[str, Stack]) -> dict[str, Died]:
        """For a job that exited with 0. After a restart, torchrun's own words say more."""
        processes = self._processes
        if processes.were_restarted:
            return {}
        deaths = {}
        for name in processes.killed():
            at, number = self._progress.get(name, _Progress()), processes.signals.get(name)
            # One that never trained may be a helper, which a shell has ended.
            if at.steps or at.passes or number or not (processes.ended or self.steps):
                deaths[name] = Died(status=number and -number)
        deaths |= {name: Died(status=code) for name, code in processes.statuses.items() if code}
        for name, called in processes.calls.items():
            went_on = self._progress.get(name, _Progress()).events > called.events + 1
            if not went_on and processes.statuses.get(name) != 0:
                deaths[name] = Died(status=called.status, call=called.call, at=called.at)
        for name, stack in crashes.items():
            deaths[name] = Died(error=stack.reason, at=stack.own_frame)
        for name, error in died.items():
            deaths[name] = Died(error=error.raised.text, at=error.raised.own_frame)
        self._survivors = [name for name in processes.ended if name not in deaths]
        return {
            name: replace(
                death,
                origin=self._origin(name),
                replaced=self._is_replaced(
                    name, died[name].time if name in died else processes.last_sign_of(name)
                ),
            )
            for name, death in deaths.items()
        }

    def _is_replaced(self, name: str, since: float) -> bool:
        """Whether a process that began later did its work: a retry, a trial or a fallback."""
        processes = self._processes
        if (dead := processes.get(name)) is None:
            return False
        stepped, events, *_ = self._progress.get(name, _Progress())
        is_a_check = (processes.has_fallback or dead.argv == ("-c",)) and not dead.forked
        if is_a_check and not events and self.steps:
            return True
        for other in self._survivors:
            later, at = processes.ended[other], self._progress.get(other, _Progress())
            if later.born > since and (at.steps or at.passes):
                if not stepped or later.argv == dead.argv or processes.has_fallback:
                    return True
            elif later.born > since and not stepped and processes.has_fallback:
                return True
        return False

    def _origin(self, process: str) -> Origin:
        at = self._progress.get(process, _Progress())
        step = at.steps if at.events else None
        return Origin(ranks=(at.rank,) * (at.rank >= 0), step=step, live=True, process=process)

    def reached(self) -> list[Reached]:
        return [
            Reached(origin=Origin(ranks=(at.rank,), step=at.steps, live=True, process=process))
            for process, at in self._progress.items()
            if at.rank >= 0 and at.events
        ]

    def trained(self) -> list[Trained]:
        return [
            Trained(steps=at.steps, passes=at.passes, origin=Origin(live=True, process=process))
            for process, at in self._progress.items()
            if at.steps or at.passes
        ]

    def _crashes(self) -> dict[str, Stack]:
        stacks = {}
        for path in sorted(self._folder.glob("*.crash")):
            dump = content(path)
            if not dump or b" in _worker_loop\n" in dump:  # a worker's is in its parent's error
                continue
            # Where no Python thread crashed, all are listed, and the main one comes last.
            for stack in read_log(io.BytesIO(dump), str(path), self._options).of(Stack)[-1:]:
                stacks[process_of(path)] = replace(stack, origin=self._origin(process_of(path)))
        return stacks


def _progress(path: Path, unread: list[Path]) -> _Progress:
    try:
        return _Progress(*map(int, content(path).split()[:4]))
    except ValueError:
        unread.append(path)
        return _Progress()
