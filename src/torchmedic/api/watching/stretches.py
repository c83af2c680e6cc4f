"""A stretch of code under one probe, from its start to its diagnosis."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from torchmedic.api.comparing import RankComparison
from torchmedic.api.watching.naming import in_process_words
from torchmedic.diagnosis.judge import judge, read_options
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Trained
from torchmedic.model.findings import Diagnosis, Finding
from torchmedic.model.settings import Settings
from torchmedic.probe.boot import sitecustomize as boot
from torchmedic.probe.schema.base import Fact, Origin
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.numerics import NonFinite
from torchmedic.probe.schema.record import to_json
from torchmedic.sources.exception import read_exception
from torchmedic.sources.run_folder import NEVER_ATTACHED, read_record
from torchmedic.sources.run_folder.fact_files import read_fact_files
from torchmedic.sources.run_folder.numerics import read_notes
from torchmedic.supervisor.inprocess import OwnProbe
from torchmedic.supervisor.monitors import Monitor, NotificationMonitor

NO_TORCH = "torch was not imported, so there was nothing to watch"
NO_PROBE = "the probe could not attach to this torch, so only the exception was read"
NO_FOLDER = "no run folder could be made, so only the exception was read"

Kind = tuple[str, str]


def kind_of(finding: Finding) -> Kind:
    """Its figures may change while the job runs."""
    return finding.code, finding.severity


@dataclass(eq=False)
class Chapter:
    """What a stretch came to. Nested watches share it, so that each finding is shown once."""

    diagnosis: Diagnosis
    evidence: Evidence
    shown: set[Kind] = field(default_factory=set)


class Stretch:
    """Without a probe: it can still read the exception."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shown: set[Kind] = set()
        self.heirlooms: object = None

    @property
    def has_trained(self) -> bool:
        return not self.is_idle

    @property
    def is_idle(self) -> bool:
        return True

    def end(self, error: Exception | None) -> Chapter:
        evidence = self._gather(error)
        if error and not any(evidence.failures()):  # the probe is off, or the disk is full
            read = read_exception(error, read_options(self.settings))
            evidence = Evidence.joined([read, evidence])
        return Chapter(self._judged(evidence), evidence, self.shown)

    def discard(self) -> None:
        """Remove the record of a stretch in which nothing happened."""

    def _gather(self, error: Exception | None) -> Evidence:
        return Evidence([_exit(error)], [NO_FOLDER])

    def _judged(self, evidence: Evidence) -> Diagnosis:
        return in_process_words(judge(evidence, self.settings))


class Probed(Stretch):
    def __init__(
        self, settings: Settings, record: Path, stop: bool, show: Callable[[Diagnosis], None]
    ) -> None:
        super().__init__(settings)
        self.probe = OwnProbe(record, stop, settings.own_packages)
        self._show = show
        self._thread = threading.get_ident()
        self._monitors: list[Monitor] = [NotificationMonitor(record, self._answer)]
        self._monitors.append(RankComparison(record, settings, self._compared))

    def start(self, heirlooms: object) -> None:
        self.probe.start(heirlooms, self._look)

    @property
    def is_idle(self) -> bool:
        return self.probe.is_idle

    @property
    def has_trained(self) -> bool:
        return self.probe.has_trained

    def discard(self) -> None:
        shutil.rmtree(self.probe.record, ignore_errors=True)

    def _look(self) -> None:
        if threading.get_ident() == self._thread:  # another thread's output may go to any cell
            for monitor in self._monitors:
                monitor(os.getpid())

    def _answer(self) -> bool:
        evidence = Evidence(_standing(self.probe.record))
        if not any(alert.stopped for alert in evidence.of(NonFinite)):  # else the end is at hand
            self._tell(self._judged(evidence).findings)
        return False

    def _compared(self, finding: Finding) -> None:
        self._tell(in_process_words(Diagnosis(outcome="unknown", findings=(finding,))).findings)

    def _tell(self, findings: Iterable[Finding]) -> None:
        news = [f for f in findings if f.severity != "note" and kind_of(f) not in self.shown]
        if news:
            self.shown.update(map(kind_of, news))
            self._show(Diagnosis(outcome="degraded", findings=tuple(news)))

    def _gather(self, error: Exception | None) -> Evidence:
        self._monitors = []
        end, self.heirlooms = self.probe.end(error)
        evidence = read_record(self.probe.record, read_options(self.settings), end)
        instead = NO_PROBE if "torch" in sys.modules else NO_TORCH
        gaps = [instead if gap == NEVER_ATTACHED else gap for gap in evidence.gaps]
        return Evidence(evidence.facts, gaps, evidence.steps)


class Borrowed(Stretch):
    """Under a probe that is another's: the launcher's, or that of the parent of a fork."""

    def __init__(self, settings: Settings, record: Path, probe_name: str, stop: bool) -> None:
        super().__init__(settings)
        self._record, self._name = record, probe_name
        self._steps, self._events = self._progress()
        self._passes_before = self._passes()
        self._old = self._findings()
        self._stopped_before: bool | None = None
        self._finder = boot.TorchFinder(self._start_stopping, probe_name)
        if stop:
            self._finder.start()

    def _part(self, module: str, name: str) -> Any:
        return getattr(sys.modules.get(f"{self._name}.{module}"), name, None)

    def _launchers_progress(self) -> Any:
        current = self._part("core.session", "current_session")
        return current and current().progress

    def _progress(self) -> tuple[int, int]:
        progress = self._launchers_progress()
        return (progress.steps, progress.events) if progress else (0, 0)

    def _passes(self) -> int:
        progress = self._launchers_progress()
        return int(progress.passes) if progress else 0

    def _findings(self) -> set[Kind]:
        facts = _standing(self._record)
        return set(map(kind_of, self._judged(Evidence(facts)).findings)) if facts else set()

    def _start_stopping(self) -> None:
        if current := self._part("core.session", "current_session"):
            settings = current().settings
            self._stopped_before, settings.stop = settings.stop, True

    @property
    def is_idle(self) -> bool:
        return self._progress()[1] == self._events

    def end(self, error: Exception | None) -> Chapter:
        chapter = super().end(error)
        old = self._old - {kind for kind in self._old if error and kind[1] == "error"}
        news = tuple(each for each in chapter.diagnosis.findings if kind_of(each) not in old)
        outcome = chapter.diagnosis.outcome
        outcome = outcome if news or error or outcome == "unknown" else "healthy"
        chapter.diagnosis = replace(chapter.diagnosis, findings=news, outcome=outcome, capsule=None)
        return chapter

    def _gather(self, error: Exception | None) -> Evidence:
        self._finder.cancel()
        if self._stopped_before is not None:
            self._part("core.session", "current_session")().settings.stop = self._stopped_before
        steps, events = self._progress()
        facts = [fact for fact in _standing(self._record) if not self._is_old_alert(fact)]
        if error and self._name in sys.modules:
            described = importlib.import_module(f"{self._name}.postmortem.report").describe(error)
            origin = Origin(step=steps if events else None, live=True)
            facts.append(
                replace(msgspec.json.decode(to_json(described), type=Raised), origin=origin)
            )
        passes = self._passes() - self._passes_before
        if steps > self._steps or passes:
            facts.append(Trained(steps=steps - self._steps, passes=passes))
        return Evidence([*facts, _exit(error)], steps=steps - self._steps)

    def _is_old_alert(self, fact: Fact) -> bool:
        return isinstance(fact, NonFinite) and (fact.origin.step or 0) < self._steps


def _standing(record: Path) -> list[Fact]:
    """What the watchers have found so far, exceptions apart."""
    return [*read_notes(record, []), *read_fact_files(record)]


def _exit(error: Exception | None) -> Exit:
    return Exit(status=int(error is not None), of="job", origin=Origin(live=True))
