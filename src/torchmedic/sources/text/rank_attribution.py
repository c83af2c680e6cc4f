"""Gives an unprefixed traceback the rank that its launcher reported as failed."""

from __future__ import annotations

from dataclasses import replace

from torchmedic.model.facts import Exit
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised

_LAUNCHERS = ("distributed/launcher/", "distributed/elastic/", "distributed/launch.py")


def attributed(facts: list[Fact]) -> list[Fact]:
    """Assigns the rank only if exactly one rank failed and one traceback was printed."""
    failed = [
        fact
        for fact in facts
        if isinstance(fact, Exit) and fact.status and not fact.requested
        if fact.origin.ranks or fact.origin.local_ranks
    ]
    errors = [fact for fact in facts if isinstance(fact, Raised) and _is_rank_error(fact)]
    if len(failed) != 1 or len(errors) != 1:
        return facts
    (ended,), (raised,) = failed, errors
    if ended.status < 0 or ended.origin.rank is None or raised.origin.count > 1:
        return facts
    if raised.origin.ranks not in ((), ended.origin.ranks):
        return facts
    host = raised.origin.host or ended.origin.host
    origin = replace(raised.origin, ranks=ended.origin.ranks, host=host)
    return [raised.settled(origin, fatal=True) if fact is raised else fact for fact in facts]


def _is_rank_error(raised: Raised) -> bool:
    if not raised.fatal or raised.is_launchers:
        return False
    return raised.own_frame is not None or not raised.passes(*_LAUNCHERS)
