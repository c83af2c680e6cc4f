"""What `profile` records. The probe writes these as plain JSON, one file for each process."""

from __future__ import annotations

from dataclasses import field

from msgspec import Struct

from torchmedic.model.facts import Rank
from torchmedic.model.usage import Site, Timing
from torchmedic.probe.schema.record import Record

STAGE, PROFILE, TRACE = "stage", "profile", "trace.gz"  # the endings of the probe's files
PLAN_FILE = "plan.json"  # what a trial was launched for
TRACE_FILE = "trace.json.gz"


class Label(Struct, frozen=True):
    """What a block is for, and who allocated it. Blocks that are alike may share one."""

    category: str = "other"
    name: str = ""
    module: str | None = None
    site: Site | None = None


class Allocations(Record):
    """One device's blocks. The last number of each row is a position in `labels`."""

    device: str
    labels: list[Label]
    before: list[tuple[int, int, int]]  # address, bytes
    events: list[tuple[float, int, int, int]]  # seconds, address, bytes or 0 for a free
    step_starts: list[float] = field(default_factory=list)
    allocator_peak_bytes: int | None = None


class Profile(Record):
    rank: Rank | None = None
    wanted: int = 0  # steps
    taken: int = 0  # in all, with the warm-up
    recorded: int = 0  # of which there is a trace and a timeline
    slowed: bool = False  # the job ended early, so the times are those under the profiler
    timing: Timing | None = None
    memory: list[Allocations] = field(default_factory=list)
