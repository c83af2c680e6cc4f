"""Loads and tests one batch at a time, and narrows a bad one down to its samples.

This runs where the job's own loading would: in a worker process, if its loader has any.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from ...core.batch_fields import Path, fields_of
from ...introspect.tensors import is_tensor
from ...postmortem import Record, fetching, report
from ...postmortem.stack import Stack
from .limits import Limit, Reading

THOROUGH_BATCHES = 16  # their distinct values are gathered, however many there are
MAX_DISTINCT = 4096
Event = tuple[Any, ...]  # its first item names a method of `Ledger`
Reload = Callable[[int], Any]  # a fresh copy of the batch's sample in that row


class Inspector:
    def __init__(
        self,
        limits: list[Limit],
        layout: dict[Path, tuple[torch.dtype, int]],
        collate: Callable[[Any], Any],
    ) -> None:
        self._limits = list(enumerate(limits))
        self._layout = layout
        self._collate = collate
        self._events: list[Event] = []
        self._spans: dict[int, list[Any]] = {}
        self._batches = 0
        self._recorded: set[object] = set()
        self._reference: Any = None  # a sample of a batch that collated

    def drain(self) -> list[Event]:
        spans = [("span", number, *span) for number, span in self._spans.items()]
        events, self._events, self._spans = self._events, [], {}
        return [*spans, *events]

    def note(self, *event: Any) -> None:
        self._events.append(event)

    def failed(self, name: Any, error: Exception, again: bool | None) -> None:
        """`again`: whether a second try failed too, where there can be one."""
        stack = Stack(error)
        kind = type(error).__name__, stack.own and stack.own.site, again is False
        self.note("failure", kind, name, again, self._record(kind, error, stack))

    def _record(self, kind: object, error: Exception, stack: Stack) -> Record | None:
        if kind in self._recorded:
            return None
        self._recorded.add(kind)
        return {
            "error": report.outline(error, stack, with_values=False),
            **fetching.file_read(error, stack.levels),
        }

    def samples(self, names: list[Any], samples: list[Any], reload: Reload) -> None:
        reference = copy.copy(samples[0]) if self._batches < THOROUGH_BATCHES else self._reference
        try:
            batch = self._collate(samples)
        except Exception as error:
            return self._would_not_collate(names, reload, error)
        self._reference = reference
        by_row = self._collate is default_collate
        return self.batch(names, batch, None if by_row else reload)

    def batch(self, names: list[Any], batch: Any, reload: Reload | None = None) -> None:
        """Without `reload`, row i of each field is the i-th name's."""
        fields = dict(fields_of(batch))
        if not self._batches:
            self._limits = [pair for pair in self._limits if self._applies(pair[1], fields)]
            self.note("tests", [number for number, _ in self._limits])
        self._batches += 1
        broken = []
        for number, limit in self._limits:
            if reading := limit.read(fields, self._batches <= THOROUGH_BATCHES):
                self._widen(number, reading)
                if reading.offenders:
                    broken.append((number, limit, reading.offenders))
        if broken:
            self._narrow(names, fields, broken, reload)

    def _applies(self, limit: Limit, fields: dict[Path, Any]) -> bool:
        if not limit.assumed:
            return True
        forms = {p: (t.dtype, t.dim()) for p, t in fields.items() if is_tensor(t)}
        # A field that has no name is only the same one in a batch of the same make.
        unnamed = any(not isinstance(key, str) for path in limit.recipe.paths for key in path[-1:])
        paths = self._layout if unnamed else limit.recipe.paths
        return all(forms.get(path) == self._layout[path] for path in paths)

    def _widen(self, number: int, reading: Reading) -> None:
        span = self._spans.get(number)
        if span is None:
            span = self._spans[number] = [reading.low, reading.high, set()]
        if reading.low < span[0] or reading.high > span[1]:
            span[:2] = min(span[0], reading.low), max(span[1], reading.high)
        if len(span[2]) < MAX_DISTINCT:
            span[2].update(reading.values)

    def _narrow(
        self,
        names: list[Any],
        fields: dict[Path, Any],
        broken: list[tuple[int, Limit, list[Any]]],
        reload: Reload | None,
    ) -> None:
        blamed = set()
        for row, name in enumerate(names):
            if reload:
                # A collator may draw tokens at random. What a sample holds shows both times.
                found = self._offences(self._alone(reload, row))
                again = self._offences(self._alone(reload, row)) if found else {}
                found = again | found if again else {}
            else:
                found = self._offences(fields if len(names) == 1 else _row(fields, row, len(names)))
            for number, offenders in found.items():
                blamed.add(number)
                self.note("offence", number, name, offenders)
        for number, _, offenders in broken:
            if number not in blamed:
                self.note("offence", number, None, offenders)

    def _offences(self, fields: dict[Path, Any]) -> dict[int, list[Any]]:
        readings = ((number, limit.read(fields)) for number, limit in self._limits)
        return {number: found.offenders for number, found in readings if found and found.offenders}

    def _alone(self, reload: Reload, row: int) -> dict[Path, Any]:
        try:
            return dict(fields_of(self._collate([reload(row)])))
        except Exception:  # some collate functions need more than one sample
            return {}

    def _would_not_collate(self, names: list[Any], reload: Reload, error: Exception) -> None:
        try:
            samples = [reload(row) for row in range(len(names))]
        except Exception:  # it is the loading that is at fault, and only now and then
            return
        rest = self._without_refused(names, samples, reload)
        if rest is None:
            odd = fetching.difference(samples, repr(error.args))
            path = None if odd.get("path") is None else tuple(odd["path"])
            forms = odd.get("forms", [])
            sound = self._reference
            usual = None if sound is None or not odd else fetching.form_at(sound, path)
            record = self._record(path, error, Stack(error))
            self.note(
                "misfit", path, len(names), list(zip(names, forms, strict=False)), usual, record
            )
            common = usual or max(forms, key=forms.count, default=None)
            rest = [row for row, form in enumerate(forms) if form == common]
        try:
            batch = self._collate([samples[row] for row in rest])
        except Exception:
            return
        kept = rest
        self.batch([names[row] for row in kept], batch, lambda row: reload(kept[row]))

    def _without_refused(
        self, names: list[Any], samples: list[Any], reload: Reload
    ) -> list[int] | None:
        """The other rows, if the job's collate function raises on some samples even alone."""
        if self._collate is default_collate or any(sample is None for sample in samples):
            return None
        refused = {}
        for row in range(len(names)):
            try:
                self._collate([reload(row)])
            except Exception as error:
                refused[row] = error
        if len(refused) in (0, len(names)):
            return None
        for row, raised in refused.items():
            self.failed(names[row], raised, again=True)
        return [row for row in range(len(names)) if row not in refused]


def _row(fields: dict[Path, Any], row: int, rows: int) -> dict[Path, Any]:
    stacked = ((path, t) for path, t in fields.items() if is_tensor(t) and t.shape[:1] == (rows,))
    return {path: tensor[row : row + 1] for path, tensor in stacked}
