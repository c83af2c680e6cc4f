"""The code that runs under one session of the probe, from its start to its diagnosis."""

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

from torchmedic.api.announcing import is_worth_announcing
from torchmedic.api.rank_comparison import RankComparison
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
class SegmentResult:
    """A segment's diagnosis. Nested watches share it, so that each finding is shown once."""

    diagnosis: Diagnosis
    evidence: Evidence
    shown: set[Kind] = field(default_factory=set)


class Segment:
    """Without a probe: it can still read the exception."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shown: set[Kind] = set()
        self.carried_over: object = None

    @property
    def has_trained(self) -> bool:
        return not self.is_idle

    @property
    def is_idle(self) -> bool:
        return True

    def end(self, error: Exception | None) -> SegmentResult:
        evidence = self._gather(error)
        if error and not any(evidence.failures()):  # the probe is off, or the disk is full
            read = read_exception(error, read_options(self.settings))
            evidence = Evidence.joined([read, evidence])
        return SegmentResult(self._judged(evidence), evidence, self.shown)

    def discard(self) -> None:
        """Remove the record of a segment in which nothing happened."""

    def _gather(self, error: Exception | None) -> Evidence:
        return Evidence([_exit(error)], [NO_FOLDER])

    def _judged(self, evidence: Evidence) -> Diagnosis:
        return in_process_words(judge(evidence, self.settings))


class OwnSegment(Segment):
    def __init__(
        self, settings: Settings, record: Path, stop: bool, show: Callable[[Diagnosis], None]
    ) -> None:
        super().__init__(settings)
        self.probe = OwnProbe(record, stop, settings.own_packages)
        self._show = show
        self._thread = threading.get_ident()
        self._monitors: list[Monitor] = [NotificationMonitor(record, self._notified)]
        self._monitors.append(RankComparison(record, settings, self._compared))

    def start(self, carried_over: object) -> None:
        self.probe.start(carried_over, self._poll)

    @property
    def is_idle(self) -> bool:
        return self.probe.is_idle

    @property
    def has_trained(self) -> bool:
        return self.probe.has_trained

    def discard(self) -> None:
        shutil.rmtree(self.probe.record, ignore_errors=True)

    def _poll(self) -> None:
        if threading.get_ident() == self._thread:  # another thread's output may go to any cell
            for monitor in self._monitors:
                monitor(os.getpid())

    def _notified(self) -> bool:
        evidence = Evidence(_facts_so_far(self.probe.record))
        if not any(alert.stopped for alert in evidence.of(NonFinite)):  # else the end is at hand
            self._show_new(self._judged(evidence).findings)
        return False

    def _compared(self, finding: Finding) -> None:
        self._show_new(in_process_words(Diagnosis(outcome="unknown", findings=(finding,))).findings)

    def _show_new(self, findings: Iterable[Finding]) -> None:
        new = [f for f in findings if is_worth_announcing(f) and kind_of(f) not in self.shown]
        if new:
            self.shown.update(map(kind_of, new))
            self._show(Diagnosis(outcome="degraded", findings=tuple(new)))

    def _gather(self, error: Exception | None) -> Evidence:
        self._monitors = []
        end, self.carried_over = self.probe.end(error)
        evidence = read_record(self.probe.record, read_options(self.settings), end)
        instead = NO_PROBE if "torch" in sys.modules else NO_TORCH
        gaps = [instead if gap == NEVER_ATTACHED else gap for gap in evidence.gaps]
        return Evidence(evidence.facts, gaps, evidence.steps)


class SharedSegment(Segment):
    """Under a probe that was there first: the launcher's, or that of the parent of a fork."""

    def __init__(self, settings: Settings, record: Path, probe_name: str, stop: bool) -> None:
        super().__init__(settings)
        self._record, self._name = record, probe_name
        self._steps, self._events, self._passes = self._progress()
        self._old = self._findings()
        self._stopped_before: bool | None = None
        self._finder = boot.TorchFinder(self._start_stopping, probe_name)
        if stop:
            self._finder.start()

    def _session(self) -> Any:
        """None until torch is imported. The launcher loads the probe under another name."""
        module = sys.modules.get(f"{self._name}.core.session")
        return module and module.current_session()

    def _progress(self) -> tuple[int, int, int]:
        progress = self._session() and self._session().progress
        return (progress.steps, progress.events, progress.passes) if progress else (0, 0, 0)

    def _findings(self) -> set[Kind]:
        facts = _facts_so_far(self._record)
        return set(map(kind_of, self._judged(Evidence(facts)).findings)) if facts else set()

    def _start_stopping(self) -> None:
        if session := self._session():
            settings = session.settings
            self._stopped_before, settings.stop = settings.stop, True

    @property
    def is_idle(self) -> bool:
        return self._progress()[1] == self._events

    def end(self, error: Exception | None) -> SegmentResult:
        result = super().end(error)
        old = self._old - {kind for kind in self._old if error and kind[1] == "error"}
        new = tuple(each for each in result.diagnosis.findings if kind_of(each) not in old)
        outcome = result.diagnosis.outcome
        outcome = outcome if new or error or outcome == "unknown" else "healthy"
        result.diagnosis = replace(result.diagnosis, findings=new, outcome=outcome, capsule=None)
        return result

    def _gather(self, error: Exception | None) -> Evidence:
        self._finder.cancel()
        if self._stopped_before is not None:
            self._session().settings.stop = self._stopped_before
        steps, events, passes = self._progress()
        facts = [fact for fact in _facts_so_far(self._record) if not self._is_old_alert(fact)]
        if error and self._session():
            described = importlib.import_module(f"{self._name}.postmortem.report").describe(error)
            origin = Origin(step=steps if events else None, live=True)
            facts.append(
                replace(msgspec.json.decode(to_json(described), type=Raised), origin=origin)
            )
        passes -= self._passes
        if steps > self._steps or passes:
            facts.append(Trained(steps=steps - self._steps, passes=passes))
        return Evidence([*facts, _exit(error)], steps=steps - self._steps)

    def _is_old_alert(self, fact: Fact) -> bool:
        return isinstance(fact, NonFinite) and (fact.origin.step or 0) < self._steps


def _facts_so_far(record: Path) -> list[Fact]:
    """What the watchers have found so far, exceptions apart."""
    return [*read_notes(record, []), *read_fact_files(record)]


def _exit(error: Exception | None) -> Exit:
    return Exit(status=int(error is not None), of="job", origin=Origin(live=True))
