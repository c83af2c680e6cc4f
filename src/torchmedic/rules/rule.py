"""How a rule is declared."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from msgspec import Struct

from torchmedic.analysis.claims import Claim, Effect
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Outcome

Diagnose = Callable[[Evidence], Iterable[Claim]]


class Rule(Struct, frozen=True):
    code: str
    group: str
    manual: str
    find: Diagnose
    anchors: tuple[str, ...]
    refines: tuple[str, ...]
    leads_to: tuple[Effect, ...]
    follows: tuple[Effect, ...]
    outcome: Outcome
    last_resort: bool


def rule(
    code: str,
    *,
    anchors: tuple[str, ...] = (),
    refines: tuple[str, ...] = (),
    leads_to: tuple[Effect, ...] = (),
    follows: tuple[Effect, ...] = (),
    outcome: Outcome = "failed",
    last_resort: bool = False,
) -> Callable[[Diagnose], Rule]:
    """Declare a file's `diagnose` function as a rule. The file's docstring is its manual page.

    anchors: literals that make a log line a `Line` fact. Exceptions are read without any.
    refines: codes that this rule says more exactly; theirs is dropped where both cite a fact.
    leads_to, follows: a finding that follows an effect is folded into one that leads to it.
    outcome: what an error from this rule means for the job.
    last_resort: dropped where any other rule cites the same fact.
    """

    def declare(find: Diagnose) -> Rule:
        manual = (sys.modules[find.__module__].__doc__ or code).strip()
        group = find.__module__.split(".")[-2]
        return Rule(
            code, group, manual, find, anchors, refines, leads_to, follows, outcome, last_resort
        )

    return declare
