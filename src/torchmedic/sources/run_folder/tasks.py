"""How each task of a Slurm step ended, and the last output of those that failed first."""

from __future__ import annotations

import io
from pathlib import Path

from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.run_folder import TASKS_FOLDER, TaskEnd
from torchmedic.probe.schema.base import Fact, Origin, with_origin
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder.files import content, decoded
from torchmedic.sources.text import read_log

MAX_OUTPUTS = 32  # the others' errors are in the probe's files


def read_tasks(record: Path, options: ReadOptions, unread: list[Path]) -> Evidence:
    folder = record / TASKS_FOLDER
    ends = {
        int(path.stem): ended
        for path in folder.glob("*.json")
        if path.stem.isdecimal() and (ended := decoded(path, TaskEnd, unread))
    }
    facts: list[Fact] = []
    for position, task in enumerate(sorted(ends, key=lambda task: _interest(task, ends[task]))):
        ended, path = ends[task], folder / f"{task}.log"
        ranks = (ended.ranks or (task,)) if len(ended.ranks) < 2 else ()
        text = content(path) if position < MAX_OUTPUTS else b""
        printed = read_log(io.BytesIO(text), str(path), options).facts if text else ()
        facts += (with_origin(f, ranks=f.origin.ranks or ranks, attempt=0) for f in printed)
        # A task that is a launcher tells its ranks' ends itself.
        if ended.end.status and ranks and not any(isinstance(fact, Exit) for fact in printed):
            status, requested = ended.end.status, ended.end.requested
            first, origin = ended.first and not requested, Origin(ranks=ranks, live=True)
            facts.append(Exit(status=status, first=first, requested=requested, origin=origin))
    return Evidence(facts)


def _interest(task: int, ended: TaskEnd) -> tuple[bool, bool, bool, bool, float, int]:
    """Clocks differ between hosts, so they only choose among tasks that ended alike."""
    end = ended.end
    return not ended.first, not end.status, end.requested, not end.signal, ended.time, task
