"""The files that the probe wrote, a few for each process."""

from __future__ import annotations

import io
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchmedic.model.facts import Origin, Rank, Stack, Trained, as_ranks
from torchmedic.model.raised import Raised
from torchmedic.model.replicas import Reached
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder.files import content, decoded, process_of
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


class ProbeFiles:
    def __init__(self, folder: Path, options: ReadOptions) -> None:
        self._folder = folder
        self._options = options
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

    def errors(self, failed: bool) -> list[Raised]:
        """In the order in which they were raised. `failed`: the job's status was not 0."""
        found = []
        for path in self._folder.glob("*.error*.json"):
            if error := decoded(path, _Error, self.unread):
                found.append((error, process_of(path)))
        found.sort(key=lambda pair: pair[0].time)
        someone_died = any(error.raised.fatal for error, _ in found)
        last = {process: error for error, process in found}
        errors = []
        for error, process in found:
            final = last[process] is error and not someone_died
            fatal = error.raised.fatal or (final and self._ended_training(error, process, failed))
            origin = Origin(ranks=as_ranks(error.rank), step=error.step, live=True, process=process)
            errors.append(error.raised.settled(origin, fatal))
        return errors

    def _ended_training(self, error: _Error, process: str, failed: bool) -> bool:
        """A handled error after which nothing more was done, as under Hydra or a bare `except`."""
        if self._progress.get(process, _Progress()).events > error.events:
            return False
        return failed or any(link.scene and link.scene.batch for link in error.raised.chain())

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

    def crashes(self) -> list[Stack]:
        stacks = []
        for path in sorted(self._folder.glob("*.crash")):
            dump = content(path)
            if not dump or b" in _worker_loop\n" in dump:  # a worker's is in its parent's error
                continue
            steps, events, rank, _ = self._progress.get(process_of(path), _Progress())
            origin = Origin(
                ranks=(rank,) * (rank >= 0),
                step=steps if events else None,
                live=True,
                process=process_of(path),
            )
            read = read_log(io.BytesIO(dump), str(path), self._options)
            # Where no Python thread crashed, all are listed, and the main one comes last.
            stacks += [replace(stack, origin=origin) for stack in read.of(Stack)[-1:]]
        return stacks


def _progress(path: Path, unread: list[Path]) -> _Progress:
    try:
        return _Progress(*map(int, content(path).split()[:4]))
    except ValueError:
        unread.append(path)
        return _Progress()
