"""Decides when the waste in a live run is worth a warning, and puts it into words."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torchmedic.analysis.ranks import ranks_of
from torchmedic.model.findings import Proof, Proved
from torchmedic.model.units import duration
from torchmedic.probe.schema.base import Frame
from torchmedic.probe.schema.waste import TrainingSpan, Waste
from torchmedic.rules import Claim, Evidence

MIN_STEPS = 3
LONG_SECONDS = 10.0  # a run that wastes this much counts as long
TRIAL_SECONDS = 0.03  # replaces `Threshold.seconds` in a run that torchmedic cut short


class Threshold(NamedTuple):
    """The share of a run that waste must take to be reported.

    Less than `seconds` of waste is never reported. From there to `LONG_SECONDS`, the share falls
    from `short_share` to `long_share` with the logarithm of the waste.
    """

    seconds: float
    short_share: float
    long_share: float

    def is_met(self, span: TrainingSpan, seconds: float, share: float) -> bool:
        if span.steps < MIN_STEPS or seconds < (TRIAL_SECONDS if span.cut_short else self.seconds):
            return False
        progress = math.log(max(seconds / self.seconds, 1)) / math.log(LONG_SECONDS / self.seconds)
        progress = max(progress, 0.5) if span.cut_short else progress
        return share >= self.short_share - min(progress, 1) * (self.short_share - self.long_share)


def share_of(fact: Waste, seconds: float | None = None) -> float:
    part = fact.seconds if seconds is None else seconds
    return min(part / fact.span.seconds, 1.0) if fact.span.seconds > 0 else 0.0


def share_with_core(span: TrainingSpan) -> float:
    """Return the share of the run in which the thread was not waiting for a core."""
    return max(1 - span.queued / span.seconds, 0.0) if span.seconds > 0 else 0.0


def other_seconds(fact: Waste) -> float:
    """Return the run's time outside this waste, without what was spent waiting for a core."""
    span = fact.span
    rest = span.seconds - fact.seconds
    return max(rest - span.queued, min(span.ran, rest))


def run_name(span: TrainingSpan) -> str:
    return "the profiled steps" if span.cut_short else "the run"


def seconds_of_run(fact: Waste) -> str:
    return f"{duration(min(fact.seconds, fact.span.seconds))} of {duration(fact.span.seconds)}"


def ranks_at_fault(facts: Sequence[Waste]) -> set[int]:
    """Return the ranks that these facts are about, or none if that is all of them."""
    ranks = ranks_of(facts)
    return ranks if len(ranks) < max(fact.span.world for fact in facts) else set()


def option(name: str, built: Frame | None) -> str:
    """Name a loader's option as the user sets it, which differs under a Hugging Face Trainer."""
    by_trainer = built and "DataLoader" not in built.code and ".train(" in built.code
    return f"`dataloader_{name}` in `TrainingArguments`" if by_trainer else f"`{name}`"


def proof_of(evidence: Evidence, code: str) -> Proof | None:
    return next((fact.proof for fact in evidence.of(Proved) if fact.code == code), None)


def best_source(
    evidence: Evidence, code: str, *sources: Callable[[Evidence], Iterable[Claim]]
) -> list[Claim]:
    """Return the claims of the first source that has any, with what `--prove` measured."""
    claims = next(filter(None, (list(source(evidence)) for source in sources)), [])
    return [each.amended(proof=proof_of(evidence, code)) for each in claims]
