"""What the speed rules share in judging a live run: when waste matters, and how to tell it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchmedic.analysis.claims import Claim
from torchmedic.analysis.ranks import ranks_of
from torchmedic.analysis.timing.profile_rows import duration
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Proof, Proved
from torchmedic.probe.schema.base import Frame
from torchmedic.probe.schema.waste import MAX_WORKERS, TrainingSpan, Waste

FEWEST_STEPS = 3
LONG_SECONDS = 10.0  # waste from which a run counts as long
TRIAL_SECONDS = 0.03  # a trial is short by design, so little waste says nothing there

# The same advice, whether a live run, a trace or a profile showed the waste.
CHEAPER_SAMPLES = "Make a sample cheaper: decode and resize once, ahead of time, onto a local disk."
MORE_WORKERS = "The workers do not keep up. Raise `num_workers` if cores are free."
FEWER_READS = (
    "Keep sums and tests on the device (`total += loss.detach()`, `torch.where`), and read them "
    "once in many steps."
)
FEWER_UPLOADS = (
    "Move whole batches, with `pin_memory=True` in the loader and `non_blocking=True` in the "
    "copy. Create constants on the device once."
)
FIND_WAITS = '`torch.cuda.set_sync_debug_mode("warn")` names the lines that wait.'


class Bar(NamedTuple):
    """Waste of only `seconds` must be `short_share` of the run; from 10 s on, `long_share`."""

    seconds: float
    short_share: float
    long_share: float

    def is_met(self, span: TrainingSpan, seconds: float, share: float) -> bool:
        if span.steps < FEWEST_STEPS or seconds < (
            TRIAL_SECONDS if span.cut_short else self.seconds
        ):
            return False
        along = math.log(max(seconds / self.seconds, 1)) / math.log(LONG_SECONDS / self.seconds)
        along = max(along, 0.5) if span.cut_short else along
        return share >= self.short_share - min(along, 1) * (self.short_share - self.long_share)


def share_of(fact: Waste, seconds: float | None = None) -> float:
    part = fact.seconds if seconds is None else seconds
    return min(part / fact.span.seconds, 1.0) if fact.span.seconds > 0 else 0.0


def unqueued(span: TrainingSpan) -> float:
    """The share of the run in which the thread did not lack a core."""
    return max(1 - span.queued / span.seconds, 0.0) if span.seconds > 0 else 0.0


def whole(span: TrainingSpan) -> str:
    return "the profiled steps" if span.cut_short else "the run"


def of_run(fact: Waste) -> str:
    return f"{duration(min(fact.seconds, fact.span.seconds))} of {duration(fact.span.seconds)}"


def at_fault(facts: Sequence[Waste]) -> set[int]:
    """No rank is named if all are."""
    ranks = ranks_of(facts)
    return ranks if len(ranks) < max(fact.span.world for fact in facts) else set()


def option(name: str, built: Frame | None) -> str:
    """A loader's option, under the name that it has where the user can set it."""
    by_trainer = built and "DataLoader" not in built.code and ".train(" in built.code
    return f"`dataloader_{name}` in `TrainingArguments`" if by_trainer else f"`{name}`"


def first_workers(needed: float) -> str:
    """For a loader that has none."""
    workers = min(max(math.ceil(needed), 2), MAX_WORKERS)
    return (
        f"The loader has no workers, so loading and training take turns. Try "
        f"`num_workers={workers}`, if you have the cores."
    )


def proof_of(evidence: Evidence, code: str) -> Proof | None:
    return next((fact.proof for fact in evidence.of(Proved) if fact.code == code), None)


def first_of(evidence: Evidence, code: str, *sources: Iterable[Claim]) -> Iterator[Claim]:
    """The claims of the first source that has any, with what `--prove` measured."""
    proof = proof_of(evidence, code)
    for each in next((claims for claims in map(list, sources) if claims), []):
        yield each.amended(proof=proof)
