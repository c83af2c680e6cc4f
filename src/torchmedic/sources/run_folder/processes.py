"""How far each of the job's processes came, and what it wrote down about its end."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchmedic import probe
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.record import Record
from torchmedic.sources.run_folder.files import content, decoded, process_of


class Process(Record):
    born: float
    argv: tuple[str, ...] = ()
    forked: bool = False
    restarted: bool = False  # by torchrun


class Progress(NamedTuple):
    steps: int = 0
    events: int = 0
    rank: int = -1
    passes: int = 0  # backward passes before the first step; a lower bound

    @property
    def has_trained(self) -> bool:
        return bool(self.steps or self.passes)


class Called(Record):
    """A call that exits."""

    status: int
    events: int
    call: str = ""
    at: Frame | None = None


class Processes:
    def __init__(self, folder: Path, command: tuple[str, ...], unread: list[Path]) -> None:
        self._folder, self._command = folder, command
        self.progress = {
            process_of(path): _progress(path, unread) for path in folder.glob("*.progress")
        }
        self.steps = max((each.steps for each in self.progress.values()), default=0)
        self.running = self._read(probe.RUNNING)
        self.ended = self._read(probe.ENDED)
        self.calls = {
            process_of(path): called
            for path in folder.glob("*.exit.json")
            if (called := decoded(path, Called))
        }
        self.statuses = {
            process_of(path): status[0]
            for path in folder.glob("*.status")
            if (status := content(path))
        }
        self.signals = {
            f"{process_of(path).rpartition('-')[0]}-{path.stem.rpartition('-')[2]}": number
            for path in folder.glob("*.child-*.json")
            if (number := decoded(path, int))
        }

    def _read(self, kind: str) -> dict[str, Process]:
        paths = self._folder.glob(f"*.{kind}")
        return {process_of(path): told for path in paths if (told := decoded(path, Process))}

    def get(self, name: str) -> Process | None:
        return self.running.get(name) or self.ended.get(name)

    def progress_of(self, name: str) -> Progress:
        return self.progress.get(name, Progress())

    def origin(self, name: str) -> Origin:
        at = self.progress_of(name)
        step = at.steps if at.events else None
        return Origin(ranks=(at.rank,) * (at.rank >= 0), step=step, live=True, process=name)

    @property
    def are_tests(self) -> bool:
        """A test that passes has checked how its processes and threads ended."""
        return any(re.search(r"\b(pytest|unittest)\b(?![-/.])", word) for word in self._command)

    @property
    def has_fallback(self) -> bool:
        """Whether `||` leads to another command, and not just past the failure."""
        return bool(re.search(r"\|\|(?!\s*(true|echo|exit|:))", " ".join(self._command)))

    @property
    def were_restarted(self) -> bool:
        return any(each.restarted for each in (*self.running.values(), *self.ended.values()))

    def killed(self) -> Iterator[str]:
        for name, process in self.running.items():
            if name in self.signals or not (self._is_the_command(process) or _is_alive(name)):
                yield name

    def last_sign_of(self, name: str) -> float:
        """When it last wrote down a step."""
        try:
            return (self._folder / f"{name}.progress").stat().st_mtime
        except OSError:
            return process.born if (process := self.get(name)) else 0.0

    def _is_the_command(self, process: Process) -> bool:
        """Then its status is known."""
        program, *words = self._command or ("",)
        is_python = os.path.basename(program).startswith("python")
        return is_python and not process.forked and tuple(words[:1]) == process.argv


def _progress(path: Path, unread: list[Path]) -> Progress:
    try:
        return Progress(*map(int, content(path).split()[:4]))
    except ValueError:
        unread.append(path)
        return Progress()


def _is_alive(name: str) -> bool:
    """The command may have left it running in the background."""
    host, _, pid = name.rpartition("-")
    if host != probe.host_name() or not pid.isdecimal():
        return False
    state = content(Path("/proc", pid, "stat")).rpartition(b")")[2].split()[:1]
    return state not in ([], [b"Z"])
