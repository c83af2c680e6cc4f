"""A probe in this very process, with a record laid out like that of a launched job."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchmedic import probe
from torchmedic.model.run_folder import PROBE_FOLDER, End
from torchmedic.probe.boot import sitecustomize as boot
from torchmedic.supervisor import environment, forks, secret_fingerprints
from torchmedic.supervisor.folder import RunFolder
from torchmedic.supervisor.record import begin, finish

LOG_FILE = "stderr.0.log"  # Python's warnings, and the traceback
MAX_WARNINGS = 200
_LAUNCHERS_ONLY = (probe.WATCH_STALLS, probe.CAPSULE_BYTES, probe.REPLAY, probe.TRIAL)

_numbers = itertools.count(1)


class OwnProbe:
    """A fresh copy of the probe's package: its watchers keep their state in their modules."""

    def __init__(self, record: Path, stop: bool, own_packages: tuple[str, ...]) -> None:
        self.record = record
        self.name = f"{boot.PROBE}_{next(_numbers)}"
        given = environment.with_probe(os.environ, record / PROBE_FOLDER, own_packages)
        names = ("PYTHONPATH", probe.FOLDER, probe.OWN_PACKAGES)
        self._variables = {name: given.get(name, "") for name in names}
        self._variables |= {**dict.fromkeys(_LAUNCHERS_ONLY, ""), probe.STOP: "1" * stop}
        self._hosted: Any = None
        self._finder: boot.TorchFinder | None = None
        self._heirlooms: object = None
        self._files_at_rest: set[str] = set()
        self._attached = contextlib.ExitStack()
        self._warnings = 0
        self._log = ""

    def start(self, heirlooms: object, look: Callable[[], object]) -> None:
        """It attaches now, or once torch is imported: a script may first set its variables."""
        begin(self.record, os.environ)
        secret_fingerprints.save(self.record, os.environ)
        self._heirlooms = heirlooms
        if not probe.disabled(os.environ) >= set(probe.PARTS):
            self._finder = boot.TorchFinder(lambda: self._attach(look), self.name)
            self._finder.start()

    def _attach(self, look: Callable[[], object]) -> None:
        self._attached.enter_context(forks.held_for(self.name))
        with _exported(self._variables):
            boot.load(self.name)
            hosted = importlib.import_module(f"{self.name}.modes.watch")
            self._hosted = hosted.Hosted(self._variables, self._heirlooms)
        self._hosted.report_to(look, self._warned)
        self._files_at_rest = self._files()

    def _warned(self, text: str) -> None:
        self._warnings += 1
        if self._warnings <= MAX_WARNINGS:
            self._log += text

    @property
    def has_trained(self) -> bool:
        return bool(self._hosted and self._hosted.has_trained)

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
        """Returns how it ended, and what the next probe should be told of the job's objects."""
        heirlooms = None
        try:
            if self._finder:
                self._finder.cancel()
            if self._hosted:
                heirlooms = self._hosted.detach(error)
        finally:
            self._hosted = self._finder = None
            self._attached.close()
            for name in [name for name in list(sys.modules) if name.split(".")[0] == self.name]:
                del sys.modules[name]
        end = End(status=int(error is not None))
        log = self._log + ("".join(traceback.format_exception(error)) if error else "")
        logs = {LOG_FILE: log.encode(errors="replace")} if log else {}
        finish(RunFolder(self.record, self.record), end, logs)
        return end, heirlooms


def launchers_record() -> Path | None:
    """Where this process already reports to: under `torchmedic run`, or a parent's `watch`."""
    awaited = (getattr(finder, "torchmedic_probe", None) for finder in sys.meta_path)
    if (boot.PROBE in sys.modules or boot.PROBE in awaited) and os.environ.get(probe.FOLDER):
        return Path(os.environ[probe.FOLDER]).parent
    return None


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """The probe reads its settings from the environment while it is imported."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
