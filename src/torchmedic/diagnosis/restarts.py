"""A job whose ranks failed and were started again by their launcher."""

from __future__ import annotations

from msgspec.structs import replace

from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.findings import Diagnosis
from torchmedic.model.replicas import Restarted


def with_restarts(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    restarts = max((each.restarts for each in evidence.of(Restarted)), default=0)
    if not restarts or diagnosis.outcome not in ("failed", "hung"):
        return diagnosis
    recovered = [ended.status for ended in evidence.of(Exit) if ended.of == "job"] == [0]
    if restarts > 1 or not recovered:  # else only one attempt failed
        mixed = (
            f"torchrun made {restarts + 1:,} attempts, which are not told apart: each finding, "
            "rank and consequence may be from any of them"
        )
        diagnosis = replace(diagnosis, gaps=(*diagnosis.gaps, mixed))
    if not recovered:
        return diagnosis
    told = f"torchrun restarted the ranks, and after {wording.count(restarts, 'restart')} the job "
    first = [
        replace(finding, explanation=f"{finding.explanation}\n{told}ended with status 0.".strip())
        for finding in diagnosis.findings[:1]
    ]
    return replace(diagnosis, outcome="degraded", findings=(*first, *diagnosis.findings[1:]))
