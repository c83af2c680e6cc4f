"""Names and places for the layers and optimizers of a job that trains wrongly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from torchmedic.analysis import error_context
from torchmedic.analysis.claims import Claim, place
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Place
from torchmedic.probe.schema.base import Fact, Layer
from torchmedic.probe.schema.errors import Swallowed
from torchmedic.probe.schema.training import OptimizerInfo


def names(layers: Sequence[Layer], otherwise: str = "some parameters") -> str:
    return wording.listed(dict.fromkeys(map(error_context.name_of, layers)), 3) or otherwise


def agreeing(layers: Sequence[Layer], one: str, several: str) -> str:
    """The word that agrees with `names(layers)`."""
    return one if len(set(map(error_context.name_of, layers))) == 1 else several


def path_of(layers: Sequence[Layer]) -> str | None:
    return layers[0].path if layers else None


def optimizer_place(optimizer: OptimizerInfo) -> Place | None:
    return place(optimizer.built, f"the {optimizer.kind} optimizer is built here")


def distinct_places(claims: Iterable[Claim]) -> list[Claim]:
    """Where two faults of one process meet on a line, each moves to a related line of its own."""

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


def errors_cost_every_step(evidence: Evidence, fact: Fact) -> bool:
    """Then the error that this fact's process caught is the fault, and not the lack of steps."""
    caught = (each for each in evidence.of(Swallowed) if each.cost == "all steps")
    return any(each.origin.process == fact.origin.process for each in caught)
