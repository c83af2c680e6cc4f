"""Where a job's time and memory go. `Time` and `Memory` are part of report.json."""

from __future__ import annotations

from dataclasses import field

from torchmedic.probe.schema.base import Fact, Frame
from torchmedic.probe.schema.record import Record

PHASES = ("data", "forward", "backward", "optimizer", "communication", "other")
CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "inputs", "other")


class Site(Record):
    """A line of the user's own code."""

    file: str
    line: int
    function: str = ""
    code: str = ""


class Spent(Record):
    """The time that a line, a module or a kernel takes in one step."""

    seconds: float
    name: str = ""  # a module's dotted path, a kernel, or what a line calls
    operator: str = ""  # the one that launched a kernel
    module: str | None = None  # where a kernel was launched
    calls: float = 0.0  # in one step
    stack: tuple[Site, ...] = ()  # outermost first


class Time(Record):
    step_seconds: float
    shares: dict[str, float]  # they add up to 1, and "data" is always among them
    steps: int | None = None  # how many were measured; None if a trace marks none
    rank: int | None = None
    device: str = ""
    gpu: dict[str, float] = field(default_factory=dict)  # idle, compute, non_compute, overlap
    lines: tuple[Spent, ...] = ()  # none includes another's time; the dearest first
    modules: tuple[Spent, ...] = ()  # each includes its children's time
    kernels: tuple[Spent, ...] = ()
    ranks: tuple[Time, ...] = ()  # each rank's own, where there are several


class Held(Record):
    """The blocks that one line, in one module, allocated."""

    bytes: int
    blocks: int = 1
    category: str = "other"
    name: str = ""  # a parameter's, or the operator that allocated
    module: str | None = None
    site: Site | None = None


class Memory(Record):
    peak_bytes: int
    at_peak: dict[str, int]  # by category; they add up to `peak_bytes`
    device: str = ""
    rank: int | None = None
    largest: tuple[Held, ...] = ()  # alive at the peak, the largest first
    allocator_peak_bytes: int | None = None  # the allocator's own count, where it gives one
    reserved_bytes: int | None = None  # of a snapshot: when it was taken
    allocated_bytes: int | None = None
    ranks: tuple[Memory, ...] = ()


class Timing(Fact):
    """One rank's steps, from `profile` or from a trace."""

    time: Time
    by_step: tuple[dict[str, float], ...] = ()  # seconds, under the names of `time.shares`


class MemoryTimeline(Fact):
    """One device's memory, thinned to a few thousand points that include the peak."""

    memory: Memory
    moments: tuple[float, ...] = ()  # seconds from the start
    timed: bool = True  # else the moments only count events
    sizes: dict[str, tuple[int, ...]]  # by category: the bytes at each moment
    step_starts: tuple[float, ...] = ()


def site_of(frame: Frame) -> Site:
    return Site(file=frame.file, line=frame.line, function=frame.function, code=frame.code)
