"""Holds all the facts about one job, with the queries that rules make on them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from torchmedic.model.facts import Exit, Line, Setting, Trained, Unread
from torchmedic.model.grouping import grouped
from torchmedic.probe.schema.base import F, Fact
from torchmedic.probe.schema.errors import Raised


class Evidence:
    def __init__(
        self,
        facts: Iterable[Fact] = (),
        gaps: Iterable[str] = (),
        steps: int | None = None,
        name: str = "",
    ) -> None:
        self.facts = tuple(facts)  # each source's in the order in which they happened
        self.gaps = tuple(gaps)
        self.steps = steps
        self.name = name  # the run folder or the files that it was read from
        self.last_attempt = max((fact.origin.attempt for fact in self.facts), default=0)
        self._by_kind = grouped(self.facts, type)

    @classmethod
    def joined(cls, parts: Iterable[Evidence]) -> Evidence:
        parts = list(parts)
        return cls(
            (fact for part in parts for fact in part.facts),
            dict.fromkeys(gap for part in parts for gap in part.gaps),
            max((part.steps for part in parts if part.steps is not None), default=None),
        )

    def of(self, kind: type[F]) -> list[F]:
        return self._by_kind.get(kind, [])  # type: ignore[return-value]

    @property
    def shows_health(self) -> bool:
        """Whether training was seen, the job exited with 0, and every recorded file was read."""
        statuses = {ended.status for ended in self.of(Exit) if ended.of == "job"}
        return statuses == {0} and bool(self.of(Trained)) and not self.of(Unread)

    def failures(self) -> Iterator[Raised]:
        """Yields every fatal exception and each of its causes."""
        for raised in self.of(Raised):
            if raised.fatal:
                yield from raised.chain()

    def errors(self, pattern: str) -> Iterator[tuple[Raised, re.Match[str]]]:
        """Yields the failures whose "Type: message" matches the pattern."""
        for raised in self.failures():
            if match := re.search(pattern, raised.text):
                yield raised, match

    def lines(self, pattern: str) -> Iterator[tuple[Line, re.Match[str]]]:
        """Yields the kept log lines that match. An exception's own text is never among them."""
        for line in self.of(Line):
            if match := re.search(pattern, line.text):
                yield line, match

    def mentions(self, pattern: str) -> Iterator[tuple[Raised | Line, re.Match[str]]]:
        """Yields the matching failures, or else the matching lines: a paste may be a fragment."""
        errors = list(self.errors(pattern))
        yield from errors or self.lines(pattern)

    def setting(self, name: str) -> str | None:
        return next((fact.value for fact in self.of(Setting) if fact.name == name), None)
