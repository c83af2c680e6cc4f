"""The run folder's files, as the supervisor writes them and `explain` reads them.

docs/run-folder.md describes the format. Old folders must stay readable: a new field has a default,
and a new name needs a new format and a migration.
"""

from __future__ import annotations

import contextlib
from dataclasses import field
from pathlib import Path

from torchmedic.model.output import LostOutput
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.record import Record

FORMAT = 2
HOME = ".torchmedic"  # holds the runs that were given no folder
RECORD_PREFIX = "record-"
LAUNCH_FILE = "run.json"
END_FILE = "exit.json"
POSITIONS_SUFFIX = ".positions.json"  # where each process stood at the latest stall
PROBE_FOLDER = "probe"
# In it while the job runs: the supervisor's sign of life, and each finding that it has told.
ALIVE_SUFFIX, ANNOUNCED_SUFFIX = ".alive", ".announced"
CAPSULE_FOLDER = "capsule"
TASKS_FOLDER = "tasks"  # under `srun`: how each task ended
REPLAY_PREFIX = "replay-"  # inside a record, and laid out like one
REPRODUCED_FILE = "reproduced"
OBSTRUCTED_FILE = "obstructed"  # says how the sandbox kept a relaunch from getting anywhere
PLAN_FILE = "plan.json"  # what a relaunch is for
TRACE_FILE = "trace.json.gz"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
SHELL_OFFSET = 128  # a shell reports signal n as status 128 + n


class Launch(Record):
    format: int
    torchmedic: str  # its version
    command: tuple[str, ...] = ()
    directory: str = ""
    started: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    withheld: str = ""  # the whole command, encrypted, where `command` is redacted


class Secrets(Fact):
    """What the reports need to recognise the job's secrets. No rule reads it."""

    command: tuple[str, ...] = ()
    fingerprints: tuple[str, ...] = ()  # "LENGTH:DIGEST"


class End(Record):
    status: int  # negative for a signal
    signals: tuple[int, ...] = ()  # those sent to the job from outside while it ran
    terminated: float = 0.0  # when SIGTERM came, if the job ended soon after
    stopped: str = ""  # why torchmedic ended it, if it did
    lost_output: tuple[LostOutput, ...] = ()

    @property
    def signal(self) -> int:
        """The one that ended it, or 0."""
        return -self.status if self.status < 0 else max(self.status - SHELL_OFFSET, 0)

    @property
    def requested(self) -> bool:
        return bool(self.stopped) or self.signal in self.signals


class TaskEnd(Record):
    end: End
    ranks: tuple[int, ...] = ()  # those that ran in the task
    first: bool = False  # no other task had failed yet
    time: float = 0.0
    host: str | None = None


def numbered(parent: Path, prefix: str) -> list[tuple[int, Path]]:
    """The runs, records or replays in a folder, the oldest first."""
    named = ((path.name.removeprefix(prefix), path) for path in parent.glob(f"{prefix}*"))
    return sorted((int(number), path) for number, path in named if number.isdecimal())


def task_log(task: int, restarts: int) -> str:
    """The name of a Slurm task's output in one of torchrun's attempts."""
    return f"{task}.{restarts}.log" if restarts else f"{task}.log"


def segments(record: Path, stream: str) -> list[tuple[int, Path]]:
    """A stream's log files with their numbers, the oldest first."""
    with contextlib.suppress(OSError):
        named = ((path.name.split(".")[1], path) for path in record.glob(f"{stream}.*.log"))
        return sorted((int(number), path) for number, path in named if number.isdecimal())
    return []
