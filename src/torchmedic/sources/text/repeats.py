"""Merges the repeats of a fact, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Generic

from torchmedic.probe.schema.base import F, with_origin
from torchmedic.probe.schema.positions import MAX_RANKS


class Repeated(Generic[F]):
    """A fact as it was first seen, with its count and the ranks that have printed it since."""

    __slots__ = ("count", "fact", "host", "last_line", "ranks")

    def __init__(self, fact: F) -> None:
        self.fact = fact
        self.count = fact.origin.count
        self.host = fact.origin.host
        self.last_line = fact.origin.line or 0
        self.ranks = set(fact.origin.ranks)

    def add_repeat(self, ranks: tuple[int, ...], host: str | None, count: int = 1) -> None:
        self.count += count
        if len(self.ranks) < MAX_RANKS:
            self.ranks.update(ranks)
        if host is not None and host != self.host:
            self.host = host if self.host is None else ""  # "" stands for several hosts

    def merged(self) -> F:
        ranks = tuple(sorted(self.ranks))
        return with_origin(self.fact, ranks=ranks, host=self.host or None, count=self.count)


class Repeats(Generic[F]):
    """Keeps the first and the last distinct facts: causes come early, and the end comes late."""

    def __init__(self, first: int, last: int) -> None:
        self.dropped = 0
        self._limits = first, last
        self._first: dict[Hashable, Repeated[F]] = {}
        self._last: dict[Hashable, Repeated[F]] = {}

    def get(self, key: Hashable) -> Repeated[F] | None:
        return self._first.get(key) or self._last.get(key)

    def add(self, key: Hashable, fact: F, *, expendable: bool = False) -> None:
        """Adds a fact or counts its repeat. An expendable one is never among the first kept."""
        if known := self.get(key):
            known.add_repeat(fact.origin.ranks, fact.origin.host, fact.origin.count)
        elif len(self._first) < self._limits[0] and not expendable:
            self._first[key] = Repeated(fact)
        else:
            self._last[key] = Repeated(fact)
            if len(self._last) > self._limits[1]:
                del self._last[next(iter(self._last))]
                self.dropped += 1

    def __iter__(self) -> Iterator[F]:
        return (each.merged() for each in self.entries())

    def entries(self) -> Iterator[Repeated[F]]:
        return (each for kept in (self._first, self._last) for each in kept.values())
