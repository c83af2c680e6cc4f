"""Facts from NCCL's watchdog about a collective that did not finish."""

from __future__ import annotations

from torchmedic.probe.schema.base import Fact, Frame


class Collective(Fact):
    """A collective timed out. `origin.ranks` are all the ranks that waited in it."""

    operation: str  # as NCCL names it: "ALLREDUCE"; empty if the log does not say
    sequence: int | None = None  # its number within the group
    group: str = ""  # its name on all ranks; empty if the text does not say
    in_subgroup: bool = False  # a rank's number in the group is not its global one
    elements_in: int | None = None
    elements_out: int | None = None
    timeout_seconds: float | None = None
    frames: tuple[Frame, ...] = ()  # of the call, outermost first
    text: str = ""


class CollectiveCounters(Fact):
    """A rank's collective counts at the moment another rank notified it of a timeout."""

    enqueued: int
    completed: int
    notified_by: int | None = None
    text: str = ""


class ProgressBarAdvanced(Fact):
    """A progress bar moved on at its usual pace while a collective timed out."""

    before: int
    after: int
    total: int
