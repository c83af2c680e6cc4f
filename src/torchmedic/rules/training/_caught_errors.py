"""Tells whether a job took no steps because it caught an error in each of them."""

from __future__ import annotations

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Swallowed


def errors_cost_every_step(evidence: Evidence, fact: Fact) -> bool:
    """Whether this fact's process lost every step to an error, which is then the finding."""
    caught = (each for each in evidence.of(Swallowed) if each.cost == "all steps")
    return any(each.origin.process == fact.origin.process for each in caught)
