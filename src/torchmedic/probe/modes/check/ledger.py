"""Adds up what the readers find in one dataset."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...core.batch_fields import Path
from ...postmortem import Record
from ...postmortem.stack import Stack
from .inspection import MAX_DISTINCT, Event

MAX_NAMED = 100_000  # of each kind; more are only counted
HOPELESS = 256  # samples; if every one of them fails, so will the rest


@dataclass
class Culprits:
    names: dict[Any, Any] = field(default_factory=dict)  # by a hashable form of each
    unnamed: int = 0  # beyond MAX_NAMED
    batches: int = 0  # in which no single sample was to blame
    values: set[Any] = field(default_factory=set)
    record: Record = field(default_factory=dict)

    def add(self, name: Any) -> None:
        if name is None:
            self.batches += 1
        elif len(self.names) < MAX_NAMED:
            self.names[name if type(name) in (int, str) else repr(name)] = name
        else:
            self.unnamed += 1

    def __len__(self) -> int:
        return len(self.names) + self.unnamed


@dataclass
class Misfits:
    forms: list[tuple[Any, str]] = field(default_factory=list)  # of the failing batches' samples
    samples: int = 0  # in those batches
    batches: int = 0
    usual: Counter[str] = field(default_factory=Counter)  # in batches that collated
    record: Record = field(default_factory=dict)


class Ledger:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._began = time.monotonic()
        self.read = self.deaths = 0
        self.cut_short = self.broken = False
        self.tested: list[int] = []
        self.spans: dict[int, tuple[float, float, set[int]]] = {}
        self.offences: dict[int, Culprits] = {}
        self.failures: dict[object, Culprits] = {}
        self.misfits: dict[Path | None, Misfits] = {}
        self.fatal, self.slow = Culprits(), Culprits()
        self.ends_in_one: int | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def all_fail(self) -> bool:
        failed = sum(
            len(each) for each in self.failures.values() if each.record["again"] is not False
        )
        return bool(self.failures) and failed >= self.read

    @property
    def is_hopeless(self) -> bool:
        return self.read >= HOPELESS and self.all_fail

    def take(self, read: int, events: list[Event]) -> None:
        self.read += read
        for name, *details in events:
            getattr(self, name)(*details)
        self._changed()

    def tests(self, numbers: list[int]) -> None:
        self.tested = numbers

    def span(self, number: int, low: float, high: float, values: set[int]) -> None:
        least, most, known = self.spans.get(number, (low, high, values))
        if len(known) < MAX_DISTINCT:
            known |= values
        self.spans[number] = min(low, least), max(high, most), known

    def offence(self, number: int, name: Any, offenders: list[Any]) -> None:
        culprits = self.offences.setdefault(number, Culprits())
        culprits.add(name)
        if len(culprits.values) < MAX_DISTINCT:
            culprits.values.update(offenders)

    def failure(self, kind: object, name: Any, again: bool | None, record: Record | None) -> None:
        culprits = self.failures.setdefault(kind, Culprits(record={"again": again}))
        if record and "error" not in culprits.record:
            culprits.record.update(record, sample=name)
        culprits.add(name)

    def misfit(
        self,
        path: Path | None,
        samples: int,
        forms: list[tuple[Any, str]],
        usual: str | None,
        record: Record | None,
    ) -> None:
        misfits = self.misfits.setdefault(path, Misfits())
        misfits.record = misfits.record or record or {}
        misfits.samples += samples
        misfits.batches += 1
        misfits.usual.update([usual] if usual else [])
        misfits.forms += forms if len(misfits.forms) < MAX_NAMED else []

    def lone(self, samples: int) -> None:
        self.ends_in_one = samples

    def broke_off(self) -> None:
        self.broken = True

    def died(self, name: Any, worker: int, status: int | None, frames: list[Record]) -> None:
        self.fatal.add(name)
        told = {"worker": worker, "exit_status": status, "frames": frames, "worker_died": True}
        self.fatal.record = self.fatal.record or told

    def stuck(self, name: Any, seconds: float, interruption: BaseException | None) -> None:
        self.slow.add(name)
        frames = Stack(interruption).records(with_values=False) if interruption else []
        retrial = {"result": "hangs", "seconds": round(seconds)}
        self.slow.record = self.slow.record or {"frames": frames, "retrial": retrial}
