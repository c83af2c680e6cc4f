"""The facts that logs and the supervisor give. Those that the probe writes are in its schema."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta

from torchmedic.probe.schema.base import RANK_LIMIT, Fact, Frame, deepest_own

Rank = Annotated[int, Meta(lt=RANK_LIMIT)]


class Line(Fact):
    """A line that holds a rule's anchor or follows a log's last steps, without its prefixes."""

    text: str
    outlived: bool = False  # training steps follow its last appearance
    anchored: bool = True


class ErrorLine(Fact):
    """A line that may state an error, in a log that shows no fatal exception."""

    text: str
    traceback: bool = False  # it ends one
    at: Frame | None = None
    after_steps: bool = False  # no step follows it, only a word that training is complete


class Stack(Fact):
    """Where a thread stood, without an exception: what faulthandler prints."""

    frames: tuple[Frame, ...]  # outermost first
    reason: str = ""  # "Segmentation fault"

    @property
    def own_frame(self) -> Frame | None:
        return deepest_own(self.frames)


class Exit(Fact):
    """A process ended."""

    status: int  # negative for a signal, as in `subprocess`
    # job: the whole command. rank: one process of it, as its launcher or shell reported.
    of: Literal["job", "rank"] = "rank"
    text: str = ""  # the line that said so
    first: bool = False  # the launcher saw this exit before the others
    # The signal came from outside the job's own code and is accounted for: the launcher sent it
    # to clean up, or torchmedic saw it arrive for the whole job.
    requested: bool = False


class Attempt(Fact):
    """The probe saw one of a job's several attempts begin."""

    restarts: int = 0  # torchrun's count; 0 for a new command
    script: str = ""


class RunStart(Fact):
    """One of the runs of a log begins, even if it goes on to show nothing but steps."""


class Trained(Fact):
    """A process took optimizer steps, or ran backward passes."""

    steps: int
    passes: int = 0  # backward passes before its first step; a lower bound


class Unread(Fact):
    """A file of the run folder could not be read, so what it held is unknown."""


class Setting(Fact):
    """A version or a switch: ("torch", "1.11.0"), ("CUDA_LAUNCH_BLOCKING", "1")."""

    name: str
    value: str
