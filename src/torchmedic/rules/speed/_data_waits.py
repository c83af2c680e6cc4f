"""Finds the live runs that wait for their data, and would on an idle machine too."""

from __future__ import annotations

from torchmedic.analysis.timing import stragglers
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.waste import DataWait
from torchmedic.rules.speed._waste import Bar, unqueued

BAR = Bar(seconds=0.5, short_share=0.6, long_share=0.3)
FEWEST_LOOKS = 8
# Indexing and stacking a batch that is in memory takes less than this, and is much of a tiny step.
MIN_BATCH_SECONDS = 0.004
VERY_LONG_SECONDS, MIN_BATCH_SECONDS_IF_VERY_LONG = 120.0, 0.001


def starved(evidence: Evidence) -> list[DataWait]:
    """The longest wait first. A rank that holds up the others is the straggler rule's."""
    waits = [wait for wait in evidence.of(DataWait) if wait.loaders and _matters(wait)]
    lagging = {pace.origin.ranks for lag in stragglers.lags(evidence) for pace in lag.slow}
    waits = [wait for wait in waits if wait.origin.ranks not in lagging]
    return sorted(waits, key=lambda wait: -wait.seconds)


def _matters(wait: DataWait) -> bool:
    span = wait.span
    if span.looks < FEWEST_LOOKS or span.batches <= 0:
        return False
    if wait.loaders[0].workers:
        rest = span.seconds - wait.seconds
        rest = max(rest - span.queued, min(span.ran, rest))
        seconds = _wait_for_idle_workers(wait, rest)
    else:
        seconds = wait.seconds * unqueued(span)
        rest = (span.seconds - wait.seconds) * unqueued(span)
    seconds = min(seconds, wait.seconds - wait.longest)  # one stall, or a suspended job
    very_long = seconds >= VERY_LONG_SECONDS
    least = MIN_BATCH_SECONDS_IF_VERY_LONG if very_long else MIN_BATCH_SECONDS
    if seconds < least * span.batches:
        return False
    return BAR.is_met(span, seconds, seconds / (seconds + max(rest, 0.0)))


def _wait_for_idle_workers(wait: DataWait, rest: float) -> float:
    """The part of the wait that the workers' own work explains. Each does what the first does."""
    supply = sum(
        max(loader.seconds - loader.queued, loader.ran * loader.workers / max(wait.span.cores, 1))
        for loader in wait.loaders
    )
    without_queue = wait.seconds - sum(loader.queued for loader in wait.loaders)
    return min(wait.seconds, supply, max(without_queue, supply - rest))
