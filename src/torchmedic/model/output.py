"""What became of the job's own output."""

from __future__ import annotations

from typing import Literal

from torchmedic.probe.schema.base import Fact, Origin

Stream = Literal["stdout", "stderr", "output"]  # the last: both went to one place


class LostOutput(Fact):
    """The job printed something, and the place where it was going refused it."""

    origin: Origin = Origin(live=True)  # so it counts for the job's last attempt
    stream: Stream
    reason: str
    bytes: int
