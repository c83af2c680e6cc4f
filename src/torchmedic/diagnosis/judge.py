"""Evidence to a diagnosis."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from torchmedic.diagnosis.ranking import Fault, rank
from torchmedic.diagnosis.restarts import with_restarts
from torchmedic.diagnosis.source_lines import (
    is_ignored_in_source,
    mistyped_ignores,
    with_source_lines,
)
from torchmedic.diagnosis.usage import memory_of, time_of
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.findings import Diagnosis, Outcome, SavedCapsule
from torchmedic.model.numerics import Capsule
from torchmedic.model.preflight import Scanned, scan_of
from torchmedic.model.settings import Settings
from torchmedic.reports.redaction import redacted
from torchmedic.rules import all_rules
from torchmedic.rules.kit.rule import Claim, Rule
from torchmedic.sources.options import ReadOptions


def read_options(settings: Settings) -> ReadOptions:
    anchors = sorted({anchor for rule in all_rules() for anchor in rule.anchors})
    return ReadOptions(anchors=tuple(anchors), own_packages=settings.own_packages)


def judge(evidence: Evidence, settings: Settings, rules: Iterable[Rule] | None = None) -> Diagnosis:
    gaps = list(evidence.gaps)
    faults = rank(evidence, _claims(evidence, all_rules() if rules is None else rules, gaps))
    for fault in faults:
        fault.finding = with_source_lines(fault.finding)
        gaps += mistyped_ignores(fault.finding)
    shown = [
        fault
        for fault in faults
        if fault.rule.code not in settings.ignore and not is_ignored_in_source(fault.finding)
    ]
    diagnosis = Diagnosis(
        outcome=_outcome(evidence, faults, shown),
        steps=evidence.steps,
        findings=tuple(fault.finding for fault in shown),
        gaps=tuple(gaps),
        capsule=_capsule(evidence.of(Capsule)),
        time=time_of(evidence),
        memory=memory_of(evidence),
        scan=scan_of(evidence.of(Scanned)),
    )
    return redacted(with_restarts(diagnosis, evidence), evidence)


def _capsule(parts: list[Capsule]) -> SavedCapsule | None:
    """Each rank describes its own part of one folder."""
    if not parts:
        return None
    weights = any(part.weights for part in parts)
    return SavedCapsule(
        path=parts[0].folder,
        bytes=parts[0].size,
        batches=sum(part.batches for part in parts),
        weights=weights,
        no_weights="" if weights else parts[0].no_weights,
    )


def _claims(
    evidence: Evidence, rules: Iterable[Rule], gaps: list[str]
) -> Iterator[tuple[Rule, Claim]]:
    for rule in rules:
        try:
            claims = list(rule.find(evidence))
        except Exception as error:
            if os.environ.get("TORCHMEDIC_STRICT"):
                raise
            gaps.append(f"the rule {rule.code} failed, which is a bug in torchmedic: {error!r}")
        else:
            yield from ((rule, claim) for claim in claims)


def _is_a_stall(fault: Fault) -> bool:
    return fault.outcome == "hung" and fault.finding.severity == "warning"


def _outcome(evidence: Evidence, faults: list[Fault], shown: list[Fault]) -> Outcome:
    """Ignoring a finding hides it, but never turns a crash into a healthy run."""
    ends = {
        each.outcome
        for fault in faults
        for each in (fault, *fault.echoes)
        if each.finding.severity == "error"
    }
    statuses = [fact.status for fact in evidence.of(Exit) if fact.of == "job"]
    first = next((fault.outcome for fault in faults if fault.finding.severity == "error"), None)
    # A stall is only a warning, yet a job that ends in one has hung.
    if first == "hung" or (not first and any(map(_is_a_stall, faults))):
        return "hung"
    if ends & {"failed", "hung"} or any(statuses):
        return "failed"
    if any(fault.finding.severity != "note" for fault in shown):
        return "degraded"
    return "healthy" if statuses else "unknown"
