"""What a profiler trace shows beyond its `Timing`. Times are seconds."""

from __future__ import annotations

from typing import Literal

from torchmedic.probe.schema.base import Fact, Frame
from torchmedic.probe.schema.profile import TimeSpent
from torchmedic.probe.schema.record import Record

WaitKind = Literal["read", "upload", "explicit", "free"]


class TraceStep(Record):
    number: int
    seconds: float
    parts: dict[str, float]  # under the names of `Time.shares`
    fetching: float = 0.0  # in the loader, whether or not the GPU had work meanwhile
    blocked: float = 0.0  # the host waited for the GPU
    starved: float = 0.0  # the GPU was idle, briefly each time, until the next launch
    compiling: float = 0.0


class Caller(Record):
    """The deepest of the user's own frames. Most traces know its function but not its line."""

    frame: Frame
    line_is: Literal["call", "definition", "unrelated"]


class GpuWait(Record):
    """The calls of one operator, from one place, that made the host wait for the GPU."""

    name: str  # "aten::item", or "cudaDeviceSynchronize" outside any operator
    kind: WaitKind
    calls: float  # in one step
    seconds: float  # in one step
    caller: Caller | None = None
    within: str = ""  # the annotation or module around it


class Compile(Record):
    seconds: float
    step: int | None = None
    frame: int | None = None  # torch.compile's number for the function
    earlier: int | None = None  # how often that function had been compiled before
    function: Frame | None = None


class Launches(Record):
    """Summarises the launches of compute kernels."""

    count: float = 0.0  # in one step
    median_seconds: float = 0.0
    in_optimizer: float = 0.0  # the share of them that the optimizer launches
    commonest: tuple[TimeSpent, ...] = ()  # by operator


class ProfilerTrace(Fact):
    """The measurements from one process's trace."""

    steps: tuple[TraceStep, ...]
    marked: bool = True  # if not, the whole trace counts as one step
    world: int | None = None
    on_gpu: bool = False  # the times are the GPU's
    gpu_unseen: bool = False  # the job seems to have used a GPU, of which the trace holds nothing
    complete: bool = True  # if not, events are missing, so idle time is unreliable
    paused: bool = False  # the GPU was idle for much of it, in long unexplained pauses
    overhead: float = 0.0  # a generous estimate of what profiling added to the host's step
    loader_overhead: float = 0.0  # the part of it that falls in the loader
    loader: str = ""  # the name of the slowest span that fetches batches
    loader_caller: Caller | None = None
    waits: tuple[GpuWait, ...] = ()  # the slowest first
    launches: Launches = Launches()
    collectives: tuple[TimeSpent, ...] = ()  # by operator, the slowest first
    compiles: tuple[Compile, ...] = ()

    @property
    def step_seconds(self) -> float:
        return sum(step.seconds for step in self.steps) / len(self.steps)

    def part(self, name: str) -> float:
        """Returns the mean seconds that a step spends in this part."""
        return sum(step.parts.get(name, 0.0) for step in self.steps) / len(self.steps)
