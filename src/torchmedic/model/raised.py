"""An exception, parsed from a traceback or caught in the job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from torchmedic.model.facts import Fact, Frame, Origin, deepest_own
from torchmedic.model.scene import Scene


class Raised(Fact, frozen=True, kw_only=True):
    """One exception. An error that a loader worker or a replica handed to its parent is one
    fact: the original's type and message, and the parent's frames followed by the original's.
    """

    type: str  # as printed: "RuntimeError", "torch.OutOfMemoryError"; empty if cut off
    message: str
    frames: tuple[Frame, ...] = ()  # outermost first
    cause: Raised | None = None  # the exception before it in the chain
    explicit_cause: bool = False  # `raise ... from`, not merely raised while handling it
    via: Literal["worker", "replica"] | None = None
    via_id: int | None = None  # that worker's or replica's number
    # False when the job is known to have gone on: "Exception ignored in", retried, logged.
    fatal: bool = True
    scene: Scene | None = None

    @property
    def name(self) -> str:
        """The type without its module."""
        return self.type.rpartition(".")[2]

    @property
    def text(self) -> str:
        return ": ".join(part for part in (self.type, self.message) if part)

    @property
    def own_frame(self) -> Frame | None:
        return deepest_own(self.frames)

    @property
    def is_launchers(self) -> bool:
        """Whether it only reports that a child process failed."""
        return self.name in ("ChildFailedError", "CalledProcessError", "ProcessExitedException")

    def passes(self, *fragments: str) -> bool:
        """Whether any frame's path holds one of the fragments."""
        return any(frame.within(*fragments) for frame in self.frames)

    def calls(self, *functions: str) -> bool:
        return any(frame.function in functions for frame in self.frames)

    def chain(self) -> Iterator[Raised]:
        """This exception, then its causes, back to the first one raised."""
        link: Raised | None = self
        while link is not None:
            yield link
            link = link.cause

    def settled(self, origin: Origin, fatal: bool) -> Raised:
        """The whole chain with one origin and fate. Each link keeps its own line."""
        cause = self.cause and self.cause.settled(origin, fatal)
        own_line = replace(origin, line=self.origin.line)
        return replace(self, origin=own_line, fatal=fatal, cause=cause)
