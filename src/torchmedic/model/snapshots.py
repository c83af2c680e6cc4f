"""What a CUDA memory snapshot shows, besides its timeline."""

from __future__ import annotations

from torchmedic.model.usage import Held
from torchmedic.probe.schema.base import Fact, Frame


class FailedAllocation(Fact):
    """The last request that the allocator could not meet, and its pool at that moment."""

    device: str
    request: int
    device_free: int | None  # what the driver still had
    reserved: int
    allocated: int
    largest_gap: int | None  # None where segments are expandable
    frame: Frame | None = None  # the user's line that asked
    phase: str = ""  # "forward", "backward", "optimizer", "loading", "inputs", or not known
    categories: dict[str, int]
    holders: tuple[Held, ...] = ()  # the largest first
    expandable: bool = False
    steps_after: int = 0  # those that the job still finished


class Accumulation(Fact):
    """A line whose blocks outlived the steps that made them, in step after step."""

    device: str
    held: Held  # all that it had allocated and was still alive at the end
    frame: Frame | None = None
    caller: Frame | None = None  # the line of the training loop that led there
    step_bytes: float
    steps: int  # those that were examined
    steps_kept: int  # those of them that left blocks behind
    total_step_bytes: float  # how fast all the allocated memory rose


class Pool(Fact):
    """How well the allocator's segments served the job."""

    device: str
    most_reserved: int
    most_allocated: int
    reserved: int  # when the snapshot was taken
    split_free: int  # unused then, inside segments that a live block pins
    needless: int = 0  # segments taken after the first step, though enough was unused in all
    frame: Frame | None = None  # the user's line that asked for most of those
    expandable: bool = False
    traced: bool = True
