"""The watches that are open in this process, and the one probe that serves them.

Whenever a watch opens or closes, the probe starts a new session. So each starts from step 0
with nothing already found, and an outer watch is the sum of the segments that it spans.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from torchmedic import probe
from torchmedic.api.watching import showing
from torchmedic.api.watching.naming import shell
from torchmedic.api.watching.segments import OwnSegment, Segment, SegmentResult, SharedSegment
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import NO_RESULT, Diagnosis
from torchmedic.model.settings import Settings
from torchmedic.probe.boot import sitecustomize as boot
from torchmedic.supervisor.inprocess import launchers_record


class Member(Protocol):
    settings: Settings
    stop: bool
    results: list[SegmentResult]

    def new_record(self) -> Path | None: ...
    def abandon(self, error: BaseException | None) -> None: ...


class OpenWatches:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.members: list[Member] = []  # the innermost last
        self.segment: Segment | None = None
        self.lock = threading.RLock()
        self._carried_over: object = None
        self._diagnosed: tuple[int, ...] = ()
        self._parents: tuple[Path, str] | None = None

    def outer_probe(self) -> tuple[Path, str] | None:
        """The record and the name of a probe that was here first."""
        record = launchers_record()
        return (record, boot.PROBE) if record else self._parents

    def open(self, member: Member, outermost: bool = False) -> None:
        if self.pid != os.getpid():
            self._forget_parent()
        with self.lock:
            self._end_segment(None, keep=False)
            self._diagnosed = ()
            if not self.members:
                atexit.register(self._exiting)
            self.members.insert(0 if outermost else len(self.members), member)
            self._start_segment()

    def close(
        self, member: Member, error: Exception | None, successor: Member | None = None
    ) -> None:
        """`successor` takes the member's place at once."""
        with self.lock:
            is_new = error is not None and _fingerprint(error) != self._diagnosed
            try:
                self._end_segment(error if is_new else None, keep=not member.results)
            finally:
                self._diagnosed = _fingerprint(error) if error and not successor else ()
                at = self.members.index(member)
                self.members[at : at + 1] = [successor] if successor else []
                if self.members:
                    self._start_segment()
                else:
                    self._carried_over, self._diagnosed = None, ()
                    atexit.unregister(self._exiting)

    def _start_segment(self) -> None:
        inner = self.members[-1]
        ignore = tuple(code for member in self.members for code in member.settings.ignore)
        settings = replace(inner.settings, ignore=ignore)
        stop = any(member.stop for member in self.members)
        if outer_probe := self.outer_probe():
            # The launcher ends a job that goes on after a stop, and a kernel does go on.
            self.segment = SharedSegment(settings, *outer_probe, stop and not shell())
        elif record := inner.new_record():
            self.segment = OwnSegment(settings, record, stop, showing.show)
            self.segment.start(self._carried_over)
        else:
            self.segment = Segment(settings)

    def _end_segment(self, error: Exception | None, keep: bool) -> None:
        """`keep`: even if nothing happened."""
        segment, self.segment = self.segment, None
        if segment is None:
            return
        is_empty = segment.is_idle and not (error or keep)
        try:
            result = segment.end(error)
        except Exception as failure:
            if os.environ.get("TORCHMEDIC_STRICT"):
                raise
            gap = f"{NO_RESULT}torchmedic could not finish its diagnosis: {failure!r}"
            result = SegmentResult(Diagnosis(outcome="unknown", gaps=(gap,)), Evidence())
        self._carried_over = segment.carried_over
        if is_empty:
            segment.discard()
        for member in () if is_empty else self.members:
            member.results.append(result)

    def _forget_parent(self) -> None:
        """A forked child has its parent's probe, and the parent reads what that records."""
        segment, parents = self.segment, self._parents
        atexit.unregister(self._exiting)
        OpenWatches.__init__(self)
        probed = isinstance(segment, OwnSegment) and segment.probe
        self._parents = (probed.record, probe.__name__) if probed else parents

    def _exiting(self) -> None:
        """A watch that was entered and never left, as the extension's is."""
        error = None if shell() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        while self.members and self.pid == os.getpid():
            self.members[-1].abandon(error)


def _fingerprint(error: Exception) -> tuple[int, ...]:
    """Keeping the exception would keep its tensors."""
    frames = [id(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return id(error), id(type(error)), *frames[-1:]


open_watches = OpenWatches()
