"""Turns evidence into a diagnosis: runs the rules, ranks their claims and decides the outcome."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchmedic.analysis.claims import Claim
from torchmedic.analysis.failing_line import with_failing_line
from torchmedic.diagnosis import attempts, source_lines
from torchmedic.diagnosis.lone_rank import lone_rank
from torchmedic.diagnosis.losses import losses_of
from torchmedic.diagnosis.ranking import Fault, rank
from torchmedic.diagnosis.rule_loading import all_anchors, all_rules, check_claims, load_rules
from torchmedic.diagnosis.slurm_job import slurm_job
from torchmedic.diagnosis.usage import memory_of, time_of
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.findings import (
    OUTCOMES,
    SEVERITIES,
    ChangedSince,
    Diagnosis,
    Outcome,
    SavedCapsule,
    Verdict,
)
from torchmedic.model.preflight import scan_of
from torchmedic.model.run_folder import Secrets
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import with_origin
from torchmedic.probe.schema.numerics import Capsule
from torchmedic.probe.schema.preflight import ScannedLoader
from torchmedic.probe.schema.processes import JoinedRay
from torchmedic.probe.schema.tokens import DecodedSample
from torchmedic.reports.redaction import redacted
from torchmedic.rules.declaration import Rule
from torchmedic.sources.api_history import with_api_changes
from torchmedic.sources.options import ReadOptions

ON_RAY = "it ran on a Ray cluster that it did not start, which no sandbox can hold"
OUTSIDE_THE_STEP = "the cause is in a file, the environment or the machine, and not in the step"


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions(anchors=all_anchors(), own_packages=settings.own_packages)


def judge_jobs(jobs: Sequence[Evidence], settings: Settings) -> tuple[Diagnosis, Evidence]:
    """Diagnose several jobs, and also return the evidence of the one whose figures are shown."""
    judged = [(judge(job, settings), job) for job in jobs]
    if len(judged) == 1:
        return judged[0]
    judged.sort(key=lambda pair: OUTCOMES.index(pair[0].outcome))
    measured = [pair for pair in judged if pair[0].time or pair[0].memory or pair[0].scan]
    shown, evidence = (measured or judged)[0]
    findings = (
        replace(finding, source=finding.source or job.name)
        for diagnosis, job in judged
        for finding in diagnosis.findings
    )
    gaps = [gap for diagnosis, _ in judged for gap in diagnosis.gaps]
    if measured:
        gaps.append(f"the figures of time, memory and data are only those of {evidence.name}")
    whole = replace(
        shown,
        outcome=judged[0][0].outcome,
        action=judged[0][0].action,
        job=judged[0][0].job,
        since=None,
        steps=None,
        losses=tuple(
            replace(loss, run=", ".join(filter(None, [job.name, loss.run])))
            for diagnosis, job in judged
            for loss in diagnosis.losses
        ),
        findings=tuple(sorted(findings, key=lambda each: SEVERITIES.index(each.severity))),
        sources=tuple(Verdict.of(job.name, diagnosis) for diagnosis, job in judged),
        gaps=tuple(dict.fromkeys(gaps)),
        capsule=judged[0][0].capsule,
    )
    secrets = (with_origin(known, attempt=0) for job in jobs for known in job.of(Secrets))
    evidence = Evidence([*evidence.facts, *secrets], evidence.gaps, evidence.steps, evidence.name)
    return redacted(whole, evidence), evidence


def judge(evidence: Evidence, settings: Settings, rules: Sequence[Rule] | None = None) -> Diagnosis:
    parts = {
        number: _judge_attempt(part, settings, all_rules() if rules is None else rules)
        for number, part in attempts.split(evidence).items()
    }
    whole = attempts.combined(evidence, parts)
    whole = replace(
        whole,
        job=slurm_job(evidence),
        since=next((fact.since for fact in evidence.of(ChangedSince)), None),
        steps=evidence.steps,
        losses=() if whole.outcome in ("failed", "hung") else losses_of(evidence),
        gaps=tuple(dict.fromkeys([*evidence.gaps, *whole.gaps])),
        capsule=_capsule(evidence.of(Capsule)),
        time=time_of(evidence),
        memory=memory_of(evidence),
        scan=scan_of(evidence.of(ScannedLoader), evidence.of(DecodedSample)),
    )
    if whole.findings and (lone := lone_rank(evidence)) and lone.refusal:
        whole = _without_replay(whole, lone.refusal)
    elif evidence.of(JoinedRay):
        whole = _without_replay(whole, ON_RAY)
    elif whole.capsule and _is_outside_the_step(whole, evidence):
        whole = replace(whole, capsule=replace(whole.capsule, no_replay=OUTSIDE_THE_STEP))
    return redacted(whole, evidence)


def _is_outside_the_step(diagnosis: Diagnosis, evidence: Evidence) -> bool:
    """Whether the cure is no edit to the code or the samples, so that no replay could test it."""
    first = next(iter(diagnosis.findings), None)
    if first is None or any(each.reason == "non-finite" for each in evidence.of(Capsule)):
        return False
    is_a_file = first.code == "checkpoint-corrupt"
    return is_a_file or first.action not in ("fix-code", "fix-data", "unknown")


def _without_replay(diagnosis: Diagnosis, why: str) -> Diagnosis:
    findings = []
    for finding in diagnosis.findings:
        points = [each for each in finding.fix.splitlines() if "`torchmedic replay" not in each]
        findings.append(replace(finding, fix="\n".join(points) or finding.fix))
    capsule = diagnosis.capsule and replace(diagnosis.capsule, no_replay=why)
    return replace(diagnosis, findings=tuple(findings), capsule=capsule)


def _judge_attempt(evidence: Evidence, settings: Settings, rules: Iterable[Rule]) -> Diagnosis:
    gaps = list(load_rules().gaps)
    evidence = with_api_changes(evidence)
    faults = rank(evidence, _claims(evidence, rules, gaps))
    a_rule_failed = bool(gaps)
    for fault in faults:
        fault.finding = source_lines.with_source_lines(fault.finding)
        gaps += source_lines.mistyped_ignores(fault.finding)
    wanted = (fault for fault in faults if fault.rule.code not in settings.ignore)
    shown = [fault for fault in wanted if not source_lines.is_ignored_in_source(fault.finding)]
    outcome = _outcome(evidence, faults, shown)
    return Diagnosis(
        outcome="unknown" if a_rule_failed and outcome == "healthy" else outcome,
        steps=evidence.steps,
        findings=tuple(fault.finding for fault in shown),
        gaps=tuple(gaps),
    )


def _capsule(parts: list[Capsule]) -> SavedCapsule | None:
    """Summarise the capsule, of which each rank describes its own part."""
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
            if rule.plugin:
                check_claims(claims, evidence)
        except (Exception, SystemExit) as error:
            if os.environ.get("TORCHMEDIC_STRICT"):
                raise
            owner = f"the plug-in {rule.plugin}" if rule.plugin else "torchmedic"
            gaps.append(f"the rule {rule.code} failed, which is a bug in {owner}: {error!r}")
        else:
            yield from ((rule, with_failing_line(claim, rule.code)) for claim in claims)


def _outcome(evidence: Evidence, faults: list[Fault], shown: list[Fault]) -> Outcome:
    """Decide the outcome. An ignored finding is hidden, but a crash still counts as one."""
    every = (each for fault in faults for each in (fault, *fault.consequences))
    ends = {each.outcome for each in every if each.finding.severity == "error"}
    statuses = [fact.status for fact in evidence.of(Exit) if fact.of == "job"]
    first = next((fault.outcome for fault in faults if fault.finding.severity == "error"), None)
    # A stall is only a warning, yet a job that ends in one has hung.
    stalled = any(each.outcome == "hung" and each.finding.severity == "warning" for each in faults)
    if first == "hung" or (stalled and not first):
        return "hung"
    if ends & {"failed", "hung"} or any(statuses):
        return "failed"
    if any(fault.finding.severity != "note" for fault in shown):
        return "degraded"
    return "healthy" if evidence.shows_health else "unknown"
