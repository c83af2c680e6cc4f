"""What a CUDA memory snapshot shows, besides its timeline."""

from __future__ import annotations

from torchmedic.model.usage import MemoryGroup
from torchmedic.probe.schema.base import Fact, Frame


class FailedAllocation(Fact):
    """The last request that the allocator could not meet, and its state at that moment."""

    device: str
    request: int
    device_free: int | None  # what the driver still had
    reserved: int
    allocated: int
    largest_gap: int | None  # None where segments are expandable
    frame: Frame | None = None  # the user's line that asked
    phase: str = ""  # "forward", "backward", "optimizer", "loading", "inputs", or not known
    categories: dict[str, int]
    holders: tuple[MemoryGroup, ...] = ()  # the largest first
    expandable: bool = False
    steps_after: int = 0  # steps that the job finished afterwards


class Accumulation(Fact):
    """A line whose blocks outlived the steps that made them, in step after step."""

    device: str
    held: MemoryGroup  # all that it had allocated and was still alive at the end
    frame: Frame | None = None
    caller: Frame | None = None  # the line of the training loop that led there
    step_bytes: float
    steps: int  # the number of steps examined
    steps_kept: int  # how many of them left blocks allocated
    total_step_bytes: float  # how fast all the allocated memory rose


class Pool(Fact):
    """Describes how fragmented the allocator's reserved memory was."""

    device: str
    peak_reserved: int
    peak_allocated: int
    reserved: int  # when the snapshot was taken
    split_free: int  # free at that time, but inside segments that hold a live block
    needless: int = 0  # segments reserved after the first step, despite enough free memory
    frame: Frame | None = None  # the user's line that asked for most of those
    expandable: bool = False
    traced: bool = True
