"""Time that a live job wastes."""

from __future__ import annotations

import math

from .base import Fact, Frame
from .record import Record

MAX_WORKERS = 16  # past this, a cheaper dataset helps more than further processes


class TrainingSpan(Record):
    """One process's training, from its first step to its latest."""

    seconds: float
    steps: int
    batches: int = 0
    stack_samples: int = 0  # samples of its stack
    ran: float = 0.0  # seconds on a core, where the system tells
    queued: float = 0.0  # seconds ready to run and without a core
    cores: int = 1
    world: int = 1
    on_device: bool = False
    cut_short: bool = False  # torchmedic ended it after a few steps


class Waste(Fact):
    span: TrainingSpan
    seconds: float = 0.0


class LineCost(Record):
    """A line of the user's, and what it took."""

    frame: Frame | None = None
    seconds: float
    calls: int = 0
    name: str = ""  # what it calls
    entry: Frame | None = None  # the user's outermost line below the loader, if that is another


class AnomalyMode(Waste, file="anomaly"):
    """`seconds` went to recording stacks."""

    on_seconds: float = 0.0
    switched: Frame | None = None
    library: str = ""  # the module that switched it on, if the user's line did not


class Printing(Waste, file="printing"):
    calls: int
    cpu_seconds: float
    lines: tuple[LineCost, ...] = ()  # the slowest first


class HostReads(Waste, file="syncs"):
    """Reads from a device, counted in a few steps. Each step's longest wait is left out."""

    steps: int
    step_seconds: float  # of those steps together
    calls: int
    lines: tuple[LineCost, ...] = ()


class LoaderTiming(Record):
    """A DataLoader. The times are those of its first worker, if it has any."""

    built: Frame | None = None
    workers: int = 0
    iterable: bool = False
    batches: int = 0
    seconds: float = 0.0
    ran: float = 0.0
    queued: float = 0.0
    lines: tuple[LineCost, ...] = ()  # from samples; the slowest first


class DataWait(Waste, file="waits"):
    """The wait for loaders with workers, or for those without. Starting workers is left out."""

    longest: float = 0.0  # in one step
    loop: Frame | None = None
    loaders: tuple[LoaderTiming, ...] = ()  # the slowest first

    def computing(self) -> float:
        """The share of the loading time that needs a core. The rest waits, as for a disk."""
        loader, span = self.loaders[0], self.span
        if loader.workers:
            return loader.ran / max(loader.seconds - loader.queued, 1e-9)
        asleep = span.seconds - span.ran - span.queued
        return 1 - asleep / max(self.seconds, 1e-9) if span.ran else 1.0

    def workers_needed(self) -> int:
        """How many would hide the wait. Those that compute need a core each, sleepers do not."""
        loader, span = self.loaders[0], self.span
        work = max(span.seconds - self.seconds, span.seconds / 100)
        if loader.workers:
            needed = math.ceil(loader.workers * span.seconds / work)
        else:
            needed = math.ceil(self.seconds / work)
        room = span.cores / max(self.computing(), 0.1)
        return max(2, min(needed, round(max(room, span.cores)), MAX_WORKERS))


class Respawns(Waste, file="respawns"):
    """`seconds` went to ending and restarting all workers. The rest is of the slowest loader."""

    quiet_seconds: float = 0.0  # without the time in which a core was lacking
    built: Frame | None = None
    loop: Frame | None = None
    workers: int
    method: str = ""  # "fork", "spawn"
    starts: int
    rebuilt: bool = False  # each start was of a new DataLoader
    persistent: bool = False
    first_seconds: float = 0.0  # the first start, without the time in which a core was lacking
    epoch_batches: int | None = None
    other_loaders: tuple[Frame, ...] = ()


class Recompiles(Waste, file="recompiles"):
    """One function that torch.compile compiled again after the first step."""

    function: Frame
    times: int
    reasons: tuple[str, ...] = ()  # the guards that failed, the latest first
    limit: int | None = None  # set once it has given up
    called: Frame | None = None


WASTE_FACTS = (AnomalyMode, Printing, HostReads, DataWait, Respawns, Recompiles)
