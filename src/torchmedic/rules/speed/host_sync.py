"""The Python loop keeps stopping to wait for the GPU.

GPU work is queued, and Python runs ahead of it. `.item()`, `.cpu()`, `.tolist()`, `nonzero`,
`if tensor:` and copies from unpinned memory must wait until the queue is empty, and the GPU then
idles until Python has queued more.

A profile charges the whole wait to the call that waits. With one such call in a step, nearly all
of its time is the model's own work, and removing the call moves that time to the next wait. With
many in a step the calls themselves are the cost. Keep running sums on the device, as in
`total += loss.detach()`, and read them once in many steps.

`torchmedic run` counts the reads of a job on a device, and warns of ten or more in a step that
take 15% of it. The longest wait of each step is not counted, and of the others only the first
millisecond. A profiler trace is read for the same waits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.analysis.timing.profile_rows import BACKWARD, Cost, Timings, duration, timings
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.waste import HostReads
from torchmedic.rules.rule import rule
from torchmedic.rules.speed import _waste
from torchmedic.rules.speed._traces import host_sync_in_trace

MIN_CALLS = 20  # the first copy pays for starting CUDA, and the profiler itself waits once
MIN_SHARE_OF_MANY = 0.15
MIN_SHARE_OF_FEW = 0.4  # higher, since a few long waits are mostly the model's own work
MANY_PER_STEP = 10
SHORT_WAIT = 0.001  # seconds; too short to be a forward or backward pass draining
BAR = _waste.Bar(seconds=0.3, short_share=0.3, long_share=MIN_SHARE_OF_MANY)
READS = (
    r"'(?:item|cpu|tolist|nonzero)' of 'torch|method (?:torch\.)?nonzero\}|_cuda_synchronize"
    r"|^:(?:aten::)?(?:item|_local_scalar_dense|is_nonzero|nonzero)$"
    r"|^:(?:cuda|hip)(?:Stream|Device|Event)Synchronize$"
)
COPIES = r"'(?:to|cuda)' of 'torch|^:(?:cudaMemcpyAsync|hipMemcpyWithStream)$"


@rule("host-sync", refines=("stalled",), outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    sources = _live(evidence), host_sync_in_trace(evidence), _profiled(evidence)
    yield from _waste.first_of(evidence, "host-sync", *sources)


def _live(evidence: Evidence) -> Iterator[Claim]:
    facts = [fact for fact in evidence.of(HostReads) if _matters(fact)]
    if not facts:
        return
    fact = max(facts, key=_share)
    line, *others = fact.lines
    yield claim(
        *facts,
        title=f"{_share(fact):.0%} of a step goes to {fact.calls / fact.steps:,.0f} reads from "
        f"the device, most of it in `{line.name}`",
        explanation=[
            f"They take {duration(fact.seconds / fact.steps)} of a "
            f"{duration(fact.step_seconds / fact.steps)} step, in the {fact.steps} steps that were "
            "counted. Each step's longest wait, and all but 1 ms of any other, is left out as the "
            "model's own work.",
            "Each read waits for all queued work, and the device then waits for Python.",
        ],
        fix=[
            _waste.FEWER_READS,
            "To read many values, stack them and call `.tolist()` once.",
        ],
        severity="warning",
        confidence="likely",
        at=line.frame,
        label=f"{line.calls / fact.steps:,.0f} reads a step",
        related=[
            place(other.frame, f"{other.calls / fact.steps:,.0f} more, by `{other.name}`")
            for other in others[:2]
            if other.seconds >= fact.seconds / 10
        ],
        share=_share(fact),
        ranks=_waste.at_fault(facts),
    )


def _share(fact: HostReads) -> float:
    return min(fact.seconds / fact.step_seconds, 1.0)


def _matters(fact: HostReads) -> bool:
    span = fact.span
    if not (span.on_device and fact.lines and fact.steps > 0 and fact.step_seconds > 0):
        return False
    seconds = _share(fact) * span.seconds * _waste.unqueued(span)
    return fact.calls >= MANY_PER_STEP * fact.steps and BAR.is_met(span, seconds, _share(fact))


def _profiled(evidence: Evidence) -> Iterator[Claim]:
    dear = [
        (table, cost, pattern)
        for table in timings(evidence, "functions", "operators")
        for pattern in (READS, COPIES)
        if (cost := table.outermost(pattern)).calls >= MIN_CALLS
        and cost.share >= (MIN_SHARE_OF_MANY if _are_many(table, cost) else MIN_SHARE_OF_FEW)
    ]
    if dear:
        table, cost, pattern = max(dear, key=lambda found: (found[2] == READS, found[1].share))
        yield _waiting(table, cost, copies=pattern == COPIES)


def _per_step(table: Timings, cost: Cost) -> float | None:
    steps = table.outermost(rf"{BACKWARD}|^:ProfilerStep|^:Optimizer\.step").calls
    return cost.calls / steps if steps else None


def _are_many(table: Timings, cost: Cost) -> bool:
    per_step = _per_step(table, cost)
    return per_step >= MANY_PER_STEP if per_step else cost.seconds / cost.calls < SHORT_WAIT


def _waiting(table: Timings, cost: Cost, copies: bool) -> Claim:
    printed = cost.rows[0].name
    method = re.search(r"'(\w+)' of|method (?:\w+\.)*(\w+)", printed)
    name = f".{method[1]}()" if method and method[1] else method[2] if method else printed
    per_step, many = _per_step(table, cost), _are_many(table, cost)
    return claim(
        *cost.rows,
        title=f"{cost.share:.0%} of {table.whole} is spent waiting in `{name}`",
        explanation=[
            f"{cost.calls:,} calls{f', about {per_step:,.0f} a step,' if per_step else ''} take "
            f"{table.of_total(cost)}: {duration(cost.seconds / cost.calls)} each.",
            "On a GPU each one waits for all queued work, and the GPU then waits for Python.",
            ""
            if many
            else "Most of this is probably the model's own work, charged to the call that waits "
            "for it. Expect to save far less than that.",
        ],
        fix=[
            _waste.FEWER_UPLOADS if copies else _waste.FEWER_READS,
            _waste.FIND_WAITS,
        ],
        severity="warning",
        confidence="likely" if many and not copies else "possible",
        at=cost.caller,
        label="this function waits",
        share=cost.share,
        quotes=cost.quotes,
    )
