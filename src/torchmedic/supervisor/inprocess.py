"""A probe in this very process, with a record laid out like that of a launched job."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchmedic import probe
from torchmedic.model.run_folder import PROBE_FOLDER, End
from torchmedic.probe.boot import sitecustomize as boot
from torchmedic.supervisor import environment, secret_fingerprints
from torchmedic.supervisor.folder import RunFolder
from torchmedic.supervisor.record import begin, finish

LOG_FILE = "stderr.0.log"  # Python's warnings, and the traceback
MAX_WARNINGS = 200
_LAUNCHERS_ONLY = (probe.WATCH_STALLS, probe.CAPSULE_BYTES, probe.REPLAY, probe.TRIAL)


class OwnProbe:
    """One session of the probe, and its record."""

    def __init__(self, record: Path, stop: bool, own_packages: tuple[str, ...]) -> None:
        self.record = record
        given = environment.with_probe(os.environ, record / PROBE_FOLDER, own_packages)
        names = ("PYTHONPATH", probe.FOLDER, probe.OWN_PACKAGES)
        self._variables = {name: given.get(name, "") for name in names}
        self._variables |= {**dict.fromkeys(_LAUNCHERS_ONLY, ""), probe.STOP: "1" * stop}
        self._session: Any = None
        self._finder: boot.TorchFinder | None = None
        self._carried_over: Any = None
        self._files_at_rest: set[str] = set()
        self._warnings = 0
        self._log = ""

    def start(self, carried_over: object, poll: Callable[[], object]) -> None:
        """It attaches now, or once torch is imported: a script may first set its variables."""
        begin(self.record, os.environ)
        secret_fingerprints.save(self.record, os.environ)
        self._carried_over = carried_over
        if not probe.disabled(os.environ) >= set(probe.PARTS):
            self._finder = boot.TorchFinder(lambda: self._attach(poll), probe.__name__)
            self._finder.start()

    def _attach(self, poll: Callable[[], object]) -> None:
        from torchmedic.probe.modes.watch import WatchSession

        self._session = WatchSession(self._variables, self._carried_over)
        self._session.report_to(poll, self._warned)
        self._files_at_rest = self._files()

    def _warned(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= MAX_WARNINGS:
            self._log += text

    @property
    def has_trained(self) -> bool:
        return bool(self._session and self._session.session.progress.events)

    @property
    def is_idle(self) -> bool:
        """Nothing has happened that a rule could judge."""
        return not (self.has_trained or self._log or self._files() != self._files_at_rest)

    def _files(self) -> set[str]:
        try:
            return set(os.listdir(self.record / PROBE_FOLDER))
        except OSError:
            return set()

    def end(self, error: Exception | None) -> tuple[End, object]:
        """Returns how it ended, and what the next session should know of the job's objects."""
        carried_over = None
        try:
            if self._finder:
                self._finder.cancel()
            if self._session:
                carried_over = self._session.close(error)
        finally:
            self._session = self._finder = None
        end = End(status=int(error is not None))
        log = self._log + ("".join(traceback.format_exception(error)) if error else "")
        logs = {LOG_FILE: log.encode(errors="replace")} if log else {}
        finish(RunFolder(self.record, self.record), end, logs)
        return end, carried_over


def launchers_record() -> Path | None:
    """Where this process already reports to: under `torchmedic run`, or a parent's `watch`."""
    awaited = (getattr(finder, "torchmedic_probe", None) for finder in sys.meta_path)
    if (boot.PROBE in sys.modules or boot.PROBE in awaited) and os.environ.get(probe.FOLDER):
        return Path(os.environ[probe.FOLDER]).parent
    return None
