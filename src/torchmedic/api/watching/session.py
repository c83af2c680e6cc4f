"""The watches that are open in this process, and the one probe that serves them.

Whenever a watch opens or closes, the probe is replaced by a fresh one. So each starts from step 0
with nothing already found, and an outer watch is the sum of the stretches that it spans.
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

from torchmedic.api.watching import showing
from torchmedic.api.watching.naming import shell
from torchmedic.api.watching.stretches import Borrowed, Chapter, Probed, Stretch
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import NO_RESULT, Diagnosis
from torchmedic.model.settings import Settings
from torchmedic.probe.boot import sitecustomize as boot
from torchmedic.supervisor.inprocess import launchers_record


class Member(Protocol):
    settings: Settings
    stop: bool
    chapters: list[Chapter]

    def new_record(self) -> Path | None: ...
    def abandon(self, error: BaseException | None) -> None: ...


class Session:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.members: list[Member] = []  # the innermost last
        self.stretch: Stretch | None = None
        self.lock = threading.RLock()
        self._heirlooms: object = None
        self._diagnosed: tuple[int, ...] = ()
        self._parents: tuple[Path, str] | None = None

    def lender(self) -> tuple[Path, str] | None:
        """The record and the name of a probe that was here first."""
        record = launchers_record()
        return (record, boot.PROBE) if record else self._parents

    def open(self, member: Member, outermost: bool = False) -> None:
        if self.pid != os.getpid():
            self._forget_parent()
        with self.lock:
            self._end_stretch(None, keep=False)
            self._diagnosed = ()
            if not self.members:
                atexit.register(self._exiting)
            self.members.insert(0 if outermost else len(self.members), member)
            self._start_stretch()

    def close(self, member: Member, error: Exception | None, heir: Member | None = None) -> None:
        """`heir` takes the member's place at once."""
        with self.lock:
            is_news = error is not None and _fingerprint(error) != self._diagnosed
            try:
                self._end_stretch(error if is_news else None, keep=not member.chapters)
            finally:
                self._diagnosed = _fingerprint(error) if error and not heir else ()
                at = self.members.index(member)
                self.members[at : at + 1] = [heir] if heir else []
                if self.members:
                    self._start_stretch()
                else:
                    self._heirlooms, self._diagnosed = None, ()
                    atexit.unregister(self._exiting)

    def _start_stretch(self) -> None:
        inner = self.members[-1]
        ignore = tuple(code for member in self.members for code in member.settings.ignore)
        settings = replace(inner.settings, ignore=ignore)
        stop = any(member.stop for member in self.members)
        if lender := self.lender():
            # The launcher ends a job that goes on after a stop, and a kernel does go on.
            self.stretch = Borrowed(settings, *lender, stop and not shell())
        elif record := inner.new_record():
            self.stretch = Probed(settings, record, stop, showing.show)
            self.stretch.start(self._heirlooms)
        else:
            self.stretch = Stretch(settings)

    def _end_stretch(self, error: Exception | None, keep: bool) -> None:
        """`keep`: even if nothing happened."""
        stretch, self.stretch = self.stretch, None
        if stretch is None:
            return
        is_empty = stretch.is_idle and not (error or keep)
        try:
            chapter = stretch.end(error)
        except Exception as failure:
            if os.environ.get("TORCHMEDIC_STRICT"):
                raise
            gap = f"{NO_RESULT}torchmedic could not finish its diagnosis: {failure!r}"
            chapter = Chapter(Diagnosis(outcome="unknown", gaps=(gap,)), Evidence())
        self._heirlooms = stretch.heirlooms
        if is_empty:
            stretch.discard()
        for member in () if is_empty else self.members:
            member.chapters.append(chapter)

    def _forget_parent(self) -> None:
        """A forked child has its parent's probe, and the parent reads what that records."""
        stretch, parents = self.stretch, self._parents
        atexit.unregister(self._exiting)
        Session.__init__(self)
        probed = isinstance(stretch, Probed) and stretch.probe
        self._parents = (probed.record, probed.name) if probed else parents

    def _exiting(self) -> None:
        """A watch that was entered and never left, as the extension's is."""
        error = None if shell() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        while self.members and self.pid == os.getpid():
            self.members[-1].abandon(error)


def _fingerprint(error: Exception) -> tuple[int, ...]:
    """Keeping the exception would keep its tensors."""
    frames = [id(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return id(error), id(type(error)), *frames[-1:]


session = Session()
