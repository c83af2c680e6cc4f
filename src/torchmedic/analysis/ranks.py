"""Collects the ranks that facts are about, and names them in a sentence."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torchmedic.model import wording
from torchmedic.probe.schema.base import Fact


def ranks_of(facts: Iterable[Fact]) -> set[int]:
    return {rank for fact in facts for rank in fact.origin.ranks}


def who(ranks: Collection[int], unknown: str = "a rank") -> str:
    return wording.ranks(ranks) if ranks else unknown


def ranks_with_verb(ranks: Collection[int], one: str, several: str = "") -> str:
    """Name the ranks with a verb that agrees: "rank 0 waits", "ranks 1-3 wait"."""
    verb = one if len(ranks) <= 1 else several or one.removesuffix("s")
    return f"{who(ranks, 'the job')} {verb}"
