"""The attempts within one record, and the processes that belong to each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field
from pathlib import Path

from torchmedic import probe
from torchmedic.model.facts import Attempt
from torchmedic.model.run_folder import PROBE_FOLDER, TASKS_FOLDER
from torchmedic.probe.schema.base import Fact, Origin, with_origin
from torchmedic.probe.schema.record import Record
from torchmedic.sources import own_json
from torchmedic.sources.run_folder.files import content


class Start(Record):
    restarts: int = 0  # torchrun's count; 0 for a new command
    script: str = ""
    output: dict[str, int] = field(default_factory=dict)  # how long each log was


class Attempts:
    def __init__(self, record: Path) -> None:
        self.starts = [Start()]
        self._numbers: dict[str, int] = {}
        # Under srun each task has a list of its own, and their copies replace one another.
        is_srun = (record / TASKS_FOLDER).exists()
        listed = b"" if is_srun else content(record / PROBE_FOLDER / probe.PROCESSES)
        lines = [line.partition(b" ") for line in listed.splitlines()]
        starts = {name: own_json.decode(start, Start) for name, _, start in lines if start}
        for name in dict.fromkeys(name for name, _, _ in lines):
            start = starts.get(name)
            if start and not self._numbers:  # what was printed before it is its own
                self.starts = [Start(restarts=start.restarts, script=start.script)]
            elif start and not 0 < start.restarts <= self.starts[-1].restarts:
                self.starts.append(start)
            self._numbers[name.decode(errors="replace")] = self.last

    @property
    def last(self) -> int:
        return len(self.starts) - 1

    def of(self, process: str) -> int:
        return self._numbers.get(process, self.last)

    def numbered(self, facts: Iterable[Fact]) -> list[Fact]:
        """Puts each fact that the probe saw in the attempt of its process, or else in the last."""
        return [
            with_origin(fact, attempt=self.of(fact.origin.process)) if fact.origin.live else fact
            for fact in facts
        ]

    def facts(self) -> list[Attempt]:
        return [
            Attempt(restarts=start.restarts, script=start.script, origin=Origin(attempt=number))
            for number, start in enumerate(self.starts if self.last else ())
        ]
