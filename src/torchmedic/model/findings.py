"""The findings and the diagnosis. These classes are report.json, field for field."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from torchmedic.model.comparison import Comparison
from torchmedic.model.preflight import Scan
from torchmedic.model.usage import Memory
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.error_context import SampleId
from torchmedic.probe.schema.profile import Time
from torchmedic.probe.schema.record import Record

Severity = Literal["error", "warning", "note"]
Confidence = Literal["confirmed", "likely", "possible"]
Outcome = Literal["failed", "hung", "degraded", "healthy", "unknown"]
Action = Literal[
    "none",
    "requeue",
    "exclude-node",
    "more-resources",
    "fix-code",
    "fix-data",
    "fix-environment",
    "unknown",
]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CONFIDENCES: tuple[Confidence, ...] = ("confirmed", "likely", "possible")
OUTCOMES: tuple[Outcome, ...] = ("failed", "hung", "degraded", "unknown", "healthy")
RETRIES: tuple[Action, ...] = ("requeue", "exclude-node")  # the same job may then succeed
# `profile --prove` can apply the fix of these from outside.
PROVABLE = ("anomaly-mode-on", "tensor-printing", "worker-respawn", "input-bound")
NO_RESULT = "no result: "  # the prefix of a gap that says why the job could not be judged at all
SHOWN_OF_A_QUOTE = 190  # characters, in a terminal


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=OUTCOMES.index)


class Place(Record):
    """A line of the user's own code."""

    file: str
    line: int
    label: str = ""
    function: str = ""
    code: str = ""
    span: tuple[int, int] | None = None


class Quote(Record):
    """A line of the job's output that supports a finding."""

    text: str
    source: str = ""
    line: int | None = None


class Consequence(Record):
    code: str
    title: str
    location: Place | None = None
    ranks: tuple[int, ...] = ()


class Proof(Record):
    before: float
    after: float
    spread: float
    unit: str
    same_weights: bool | None
    proven: bool = False  # the gain is larger than the spread
    change: str = ""  # what was tried: "persistent_workers=True"
    summary: str = ""  # "2.9x faster, same weights"


class Finding(Record):
    code: str
    severity: Severity
    confidence: Confidence
    title: str
    explanation: str  # one point to a line
    fix: str  # one point to a line
    location: Place | None = None
    related: tuple[Place, ...] = ()
    module: str | None = None
    step: int | None = None
    rank: int | None = None  # the one rank at fault
    ranks: tuple[int, ...] = ()  # every rank known to be at fault
    host: str | None = None  # the one host at fault
    hosts: tuple[str, ...] = ()  # those of `ranks`, as far as they are known
    action: Action = "unknown"
    # Replaces `requeue` and `exclude-node` if the attempt before met this fault at the same step.
    if_repeated: Action = "unknown"
    samples: tuple[SampleId, ...] = ()
    share: float | None = None  # of the run's time, for waste
    evidence: tuple[Quote, ...] = ()
    consequences: tuple[Consequence, ...] = ()
    proof: Proof | None = None
    source: str | None = None  # the run, attempt or file that it is about, if there are several


class SavedCapsule(Record):
    path: str
    bytes: int
    batches: int
    weights: bool
    no_weights: str = ""  # why the weights were not saved
    no_replay: str = ""  # why `replay` would refuse it, or could not help


class ReplayResult(Record):
    verdict: Literal["reproduced", "gone", "unknown"]
    summary: str
    repro: str | None = None  # the path of repro.py


class Loss(Record):
    """Where one loss began and ended. Each is a median of several values, if there are many."""

    first: float
    last: float
    first_step: int
    last_step: int
    unit: Literal["step", "epoch", "value"] = "step"  # what those two count
    name: str = ""  # as logged; empty for the loss that `backward` was called on
    passes: int = 1  # how often that was in one step
    evaluation: bool = False
    model: int | None = None
    run: str = ""  # the run or the file that it is of, if there are several


class Verdict(Record):
    """The outcome of one of several runs, jobs or attempts."""

    source: str
    outcome: Outcome
    steps: int | None = None
    codes: tuple[str, ...] = ()  # of its findings
    # Of an attempt: where its first fault was met.
    step: int | None = None
    host: str | None = None

    @classmethod
    def of(cls, source: str, diagnosis: Diagnosis) -> Verdict:
        codes = tuple(dict.fromkeys(finding.code for finding in diagnosis.findings))
        return cls(source=source, outcome=diagnosis.outcome, steps=diagnosis.steps, codes=codes)


class Since(Record):
    """What has changed since the last healthy run of the same command."""

    healthy: str  # that run's folder
    run: str  # and this one's
    changes: tuple[str, ...] = ()  # the first few
    worse: str = ""  # how the loss compares, where no finding says that the run went badly


class ChangedSince(Fact, file="since"):
    since: Since


class SlurmJob(Record):
    id: str
    array: str | None = None  # "4711_3": the array's id, and the job's index in it
    step: str | None = None
    restarts: int = 0
    nodes: tuple[str, ...] = ()  # empty where a log does not list them


class Requeued(Fact, file="requeued"):
    """Slurm has run this job before."""

    earlier: tuple[tuple[int, Verdict], ...]  # with Slurm's restart count, the latest first


class Diagnosis(Record):
    schema: int = 1
    outcome: Outcome
    action: Action = "unknown"
    steps: int | None = None
    losses: tuple[Loss, ...] = ()  # empty for a job that failed or hung
    findings: tuple[Finding, ...] = ()
    sources: tuple[Verdict, ...] = ()  # empty where there is only one
    job: SlurmJob | None = None
    since: Since | None = None
    gaps: tuple[str, ...] = ()
    capsule: SavedCapsule | None = None
    replay: ReplayResult | None = None
    time: Time | None = None
    memory: Memory | None = None
    scan: Scan | None = None
    comparison: Comparison | None = None

    def reaches(self, severity: Severity) -> bool:
        """Whether any finding is at least this severe."""
        threshold = SEVERITIES.index(severity)
        return any(SEVERITIES.index(finding.severity) <= threshold for finding in self.findings)


class Proved(Fact, file="proofs"):
    """What `--prove` measured for a finding's fix."""

    code: str
    proof: Proof
