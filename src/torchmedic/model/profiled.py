"""The names of a relaunch's files, and the label of a block of memory."""

from __future__ import annotations

from msgspec import Struct

from torchmedic.probe.schema.profile import SourceLine

PLAN_FILE = "plan.json"  # what a trial was launched for
TRACE_FILE = "trace.json.gz"


class Label(Struct, frozen=True):
    """A `BlockLabel` that is quick to make: a reader of traces needs one for each allocation."""

    category: str = "other"
    name: str = ""
    module: str | None = None
    site: SourceLine | None = None
