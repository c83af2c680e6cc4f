"""Which of the job's processes are alive and moving, by the pulse that each one writes."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchmedic import probe
from torchmedic.probe.schema.record import Record
from torchmedic.sources.run_folder.files import decoded

LONGEST_GAP = 2.0  # a longer one between two readings means that we were suspended too
FROZEN_SECONDS = 4 * probe.TICK_SECONDS
CALM_GAP, CALM_SECONDS = 1.5, 10.0  # between readings, while no process is this near its limit
TIMEOUT_SHARE = 0.4  # look before a short timeout has ended the job


class Pulse(Record):
    beats: int
    moves: int
    events: int
    idle: float
    namespace: str = ""  # of its process id
    left: str = ""  # how it left its process group
    stopped: bool = False  # its interpreter is shutting down
    rank: int | None = None
    size: int = 0
    joined_ns: int = 0
    store: tuple[str, int] | None = None
    timeout: float | None = None


@dataclass(eq=False)
class Process:
    file: Path
    pulse: Pulse
    silent: float = 0.0  # seconds since its pulse last changed
    ended: bool = False

    @property
    def host(self) -> str:
        return self.file.stem.rpartition("-")[0]

    @property
    def pid(self) -> int:
        return int(self.file.stem.rpartition("-")[2])

    @property
    def idle(self) -> float:
        return self.pulse.idle + self.silent

    @property
    def is_rank(self) -> bool:
        return self.pulse.size > 1

    @property
    def is_in_group(self) -> bool:
        return self.is_rank and not (self.ended or self.pulse.left)

    @property
    def is_frozen(self) -> bool:
        return self.silent > FROZEN_SECONDS

    @property
    def is_reachable(self) -> bool:
        """In a container the same process id is another process."""
        namespace = ""
        with contextlib.suppress(OSError):
            namespace = os.readlink("/proc/self/ns/pid")
        return namespace == self.pulse.namespace and self.host == probe.host_name()

    def sibling(self, kind: str, pid: int | None = None) -> Path:
        return self.file.with_name(f"{self.host}-{pid or self.pid}.{kind}")


class Pulses:
    def __init__(self, folder: Path, hang_after: float) -> None:
        self._folder = folder
        self._hang_after = hang_after
        self._known: dict[Path, Process] = {}
        self._read_at = time.monotonic()

    def read(self) -> None:
        now = time.monotonic()
        passed, self._read_at = min(now - self._read_at, LONGEST_GAP), now
        files = set(self._folder.glob(f"*.{probe.PULSE}"))
        for file in self._known.keys() - files:
            self._known.pop(file).ended = True
        for file in files:
            process, pulse = self._known.get(file), decoded(file, Pulse)
            if process is None:
                if pulse:
                    self._known[file] = Process(file, pulse)
            elif pulse and pulse != process.pulse:
                process.pulse, process.silent = pulse, 0.0
            else:
                process.silent += passed
                process.ended = process.ended or (
                    process.is_reachable and not is_alive(process.pid)
                )
                if process.ended and not process.is_rank:
                    file.unlink(missing_ok=True)

    def excuse_silence(self) -> None:
        """A process that cannot write its pulse is not frozen."""
        for process in self.living:
            process.silent = 0.0

    @property
    def living(self) -> list[Process]:
        return [each for each in self._known.values() if not (each.ended or each.pulse.stopped)]

    @property
    def ranks(self) -> list[Process]:
        """Those of the process group that was made last, whether they live or not."""
        members = sorted(
            (process for process in self._known.values() if process.is_rank),
            key=lambda process: process.pulse.joined_ns,
        )
        store = members[-1].pulse.store if members else None
        return list(
            {each.pulse.rank: each for each in members if each.pulse.store == store}.values()
        )

    @property
    def spans_nodes(self) -> bool:
        """Whether some ranks are watched by another `torchmedic run`, or by none."""
        ranks = self.ranks
        return bool(ranks) and len(ranks) < ranks[0].pulse.size

    def patience(self, process: Process) -> float:
        timeout = process.pulse.timeout if process.is_rank else None
        return min(self._hang_after, timeout * TIMEOUT_SHARE) if timeout else self._hang_after

    def interval(self) -> float:
        """Until the next reading. Where the ranks fill the cores, each one delays them all."""
        slack = min((self.patience(each) - each.idle for each in self.living), default=0.0)
        return CALM_GAP if slack > CALM_SECONDS and not self.spans_nodes else probe.TICK_SECONDS

    def overdue(self) -> set[Process]:
        """Any rank without progress; or, since a parent may wait for its child, everyone."""
        ranks = [each for each in self.ranks if each.is_in_group]
        candidates = ranks or self.living
        late = {process for process in candidates if process.idle >= self.patience(process)}
        return late if ranks or len(late) == len(candidates) else set()


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
