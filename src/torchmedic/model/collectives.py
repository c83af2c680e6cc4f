"""Where the ranks stood when a collective did not finish."""

from __future__ import annotations

from torchmedic.probe.schema.base import Fact, Frame


class Collective(Fact):
    """An operation that timed out. `origin.ranks` are all that waited in this same one."""

    operation: str  # as NCCL names it: "ALLREDUCE"; empty in old wordings
    sequence: int | None = None  # its number within the group
    group: str = ""  # its name on all ranks; empty if the text does not say
    in_subgroup: bool = False  # a rank's number in the group is not its global one
    elements_in: int | None = None
    elements_out: int | None = None
    timeout_seconds: float | None = None
    frames: tuple[Frame, ...] = ()  # of the call, outermost first
    text: str = ""


class CollectiveCounters(Fact):
    """How far ranks had come when another one told them of its timeout."""

    enqueued: int
    completed: int
    told_by: int | None = None
    text: str = ""


class ProgressBarAdvanced(Fact):
    """A progress bar moved on at its usual pace while a collective timed out."""

    before: int
    after: int
    total: int
