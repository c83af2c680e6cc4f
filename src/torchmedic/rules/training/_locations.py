"""Chooses the source lines that the findings about training point at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torchmedic.analysis.claims import Claim, place
from torchmedic.model.findings import Place
from torchmedic.probe.schema.training import OptimizerInfo


def optimizer_place(optimizer: OptimizerInfo) -> Place | None:
    return place(optimizer.built, f"the {optimizer.kind} optimizer is built here")


def distinct_places(claims: Iterable[Claim]) -> list[Claim]:
    """Move claims that share a line to related lines, so that ranking does not merge them."""

    def key(each: Claim, at: Place | None) -> object:
        origin = each.cites[0].origin
        return at and (origin.process, origin.ranks, at.file, at.line)

    found = list(claims)
    located = Counter(key(each, each.finding.location) for each in found)
    related = Counter(key(each, at) for each in found for at in each.finding.related)
    for number, each in enumerate(found):
        shared, others = each.finding.location, each.finding.related
        keys = ((at, key(each, at)) for at in others)
        own = next((at for at, its in keys if related[its] + located[its] == 1), None)
        if shared and own and located[key(each, shared)] > 1:
            rest = (shared, *(at for at in others if at is not own))
            found[number] = each.amended(location=own, related=rest)
    return found
