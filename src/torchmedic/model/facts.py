"""What happened, whether a log showed it or the probe saw it."""

from __future__ import annotations

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

# Checked where a file is decoded: rules and reports count from 0 up to the highest rank.
Rank = Annotated[int, Meta(lt=1_000_000)]


class Origin(Struct, frozen=True, kw_only=True):
    """Where a fact was read, and whom it is about."""

    source: str = ""
    line: int | None = None  # in `source`, from 1; None when the probe saw it
    # From 0: a launcher's restart, a script's next command, or the next run in the same log.
    attempt: int = 0
    process: str = ""  # "HOST-PID", where the probe saw it
    model: int | None = None  # among the models that its process trained, from 0
    host: str | None = None
    ranks: tuple[Rank, ...] = ()  # every global rank that showed this same fact, in rising order
    local_ranks: tuple[int, ...] = ()  # in their place, where a log does not show the global ones
    step: int | None = None
    count: int = 1  # how often it was repeated, over all ranks
    live: bool = False  # seen inside the job, not read from text

    @property
    def rank(self) -> int | None:
        return self.ranks[0] if len(self.ranks) == 1 else None


def as_ranks(rank: int | None) -> tuple[int, ...]:
    return () if rank is None else (rank,)


class Fact(Struct, frozen=True, kw_only=True):
    origin: Origin = Origin()


F = TypeVar("F", bound=Fact)


def with_origin(fact: F, **changes: object) -> F:
    """The fact with these fields of its origin changed."""
    return replace(fact, origin=replace(fact.origin, **changes))


class Value(Struct, frozen=True, kw_only=True):
    """A tensor or array, under the name that the code gave it."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""  # "float32"
    device: str = ""  # "cpu", "cuda:0"; empty for a NumPy array
    requires_grad: bool = False
    made_by: str | None = None  # its autograd node: "AddmmBackward0"
    reshaped_from: tuple[int, ...] = ()  # its shape before the view that made it


class Frame(Struct, frozen=True, kw_only=True):
    file: str
    line: int
    function: str = ""
    code: str = ""  # the source line without its indentation, if known
    span: tuple[int, int] | None = None  # the failing expression's columns in `code`
    own: bool = False  # the user's code, not a library's
    values: tuple[Value, ...] = ()  # the tensors that the statement names; live only

    def within(self, *fragments: str) -> bool:
        """Whether the path, with forward slashes, holds one of the fragments."""
        path = self.file.replace("\\", "/")
        return any(fragment in path for fragment in fragments)


def deepest_own(frames: tuple[Frame, ...]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.own), None)


class Line(Fact, frozen=True, kw_only=True):
    """A line that holds a rule's anchor or follows a log's last steps, without its prefixes."""

    text: str
    outlived: bool = False  # training steps follow its last appearance
    anchored: bool = True


class Passed(Fact, frozen=True, kw_only=True):
    """A line that may state an error, in a log that shows no fatal exception."""

    text: str
    traceback: bool = False  # it ends one
    at: Frame | None = None
    after_steps: bool = False  # no step follows it, only a word that training is complete


class Layer(Fact, frozen=True, kw_only=True):
    """A module, from a printed model or from the job."""

    path: str  # dotted, as in `named_modules()`; empty for the outermost module
    kind: str  # "Linear"
    arguments: str = ""  # "in_features=153, out_features=0, bias=False"
    built: Frame | None = None
    parameters: tuple[Value, ...] = ()
    inputs: tuple[Value, ...] = ()


class Stack(Fact, frozen=True, kw_only=True):
    """Where a thread stood, without an exception: what faulthandler prints."""

    frames: tuple[Frame, ...]  # outermost first
    reason: str = ""  # "Segmentation fault"

    @property
    def own_frame(self) -> Frame | None:
        return deepest_own(self.frames)


class Exit(Fact, frozen=True, kw_only=True):
    """A process ended."""

    status: int  # negative for a signal, as in `subprocess`
    # job: the whole command. rank: one process of it, as its launcher or shell reported.
    of: Literal["job", "rank"] = "rank"
    text: str = ""  # the line that said so
    first: bool = False  # the launcher saw this exit before the others
    # The signal came from outside the job's own code and is accounted for: the launcher sent it
    # to clean up, or torchmedic saw it arrive for the whole job.
    requested: bool = False


class Attempt(Fact, frozen=True, kw_only=True):
    """The probe saw one of a job's several attempts begin."""

    restarts: int = 0  # torchrun's count; 0 for a new command
    script: str = ""


class RunStart(Fact, frozen=True, kw_only=True):
    """One of the runs of a log begins, even if it goes on to show nothing but steps."""


class Trained(Fact, frozen=True, kw_only=True):
    """A process took optimizer steps, or ran backward passes."""

    steps: int
    passes: int = 0  # backward passes before its first step; a lower bound


class Unread(Fact, frozen=True, kw_only=True):
    """A file of the run folder could not be read, so what it held is unknown."""


class Setting(Fact, frozen=True, kw_only=True):
    """A version or a switch: ("torch", "1.11.0"), ("CUDA_LAUNCH_BLOCKING", "1")."""

    name: str
    value: str
