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
from statistics import fmean

from torchmedic.analysis.timing.rank_traces import (
    MIN_TRACE_SECONDS,
    TraceWaste,
    caller_frame,
    trace_wastes,
)
from torchmedic.model import wording
from torchmedic.model.traces import GpuWait, ProfilerTrace
from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import HostReads
from torchmedic.rules import Claim, Evidence, claim, place, rule
from torchmedic.rules.speed import _waste
from torchmedic.rules.speed._profile_rows import BACKWARD, Cost, ProfileRows, profiles_of
from torchmedic.rules.speed._traces import count_text, in_function, median_share, sync_saving

MIN_PROFILE_CALLS = 20  # the first copy pays for starting CUDA, and the profiler itself waits once
MIN_SHARE_OF_MANY = 0.15
MIN_PROFILE_SHARE_OF_FEW = 0.4  # a few long waits are mostly the model's own work
MANY_PER_STEP = 10  # copying a batch and reading the loss take a few
SHORT_WAIT = 0.001  # seconds; a wait for a whole forward or backward pass is longer
THRESHOLD = _waste.Threshold(seconds=0.3, short_share=0.3, long_share=MIN_SHARE_OF_MANY)
READS = (
    r"'(?:item|cpu|tolist|nonzero)' of 'torch|method (?:torch\.)?nonzero\}|_cuda_synchronize"
    r"|^:(?:aten::)?(?:item|_local_scalar_dense|is_nonzero|nonzero)$"
    r"|^:(?:cuda|hip)(?:Stream|Device|Event)Synchronize$"
)
COPIES = r"'(?:to|cuda)' of 'torch|^:(?:cudaMemcpyAsync|hipMemcpyWithStream)$"
MIN_TRACE_SHARE_OF_MANY, MIN_TRACE_SHARE_OF_FEW = 0.1, 0.25
MIN_WAITS_WITHOUT_STEPS = 20  # without steps, fewer are set-up or a benchmark's own timing
WRITTEN_AS = {
    "aten::item": "`.item()` or `float(tensor)`",
    "aten::is_nonzero": "`if tensor:`",
    "aten::index": "indexing with a mask",
}
FEWER_READS = (
    "Keep sums and tests on the device (`total += loss.detach()`, `torch.where`), and read them "
    "once in many steps."
)
FEWER_UPLOADS = (
    "Move whole batches, with `pin_memory=True` in the loader and `non_blocking=True` in the "
    "copy. Create constants on the device once."
)
FIND_WAITS = '`torch.cuda.set_sync_debug_mode("warn")` names the lines that wait.'
WAIT_FIXES = {
    "read": FEWER_READS,
    "upload": FEWER_UPLOADS,
    "explicit": "Remove `synchronize()` from the loop. To time the GPU, record `torch.cuda.Event`s "
    "and read them later.",
    "free": "Remove `torch.cuda.empty_cache()` from the loop. If it is not there, the allocator is "
    "freeing its cache because memory is nearly full: use less of it.",
}


@rule("host-sync", refines=("stalled",), outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    return _waste.best_source(evidence, "host-sync", _from_live_run, _from_traces, _from_profiles)


def _from_live_run(evidence: Evidence) -> Iterator[Claim]:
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
            "counted. The longest wait of each step is not counted, nor more than "
            "1 ms of any other, since that is the model's own work.",
            "Each read waits for all queued work, and the device then waits for Python.",
        ],
        fix=[FEWER_READS, "To read many values, stack them and call `.tolist()` once."],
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
        ranks=_waste.ranks_at_fault(facts),
    )


def _share(fact: HostReads) -> float:
    return min(fact.seconds / fact.step_seconds, 1.0)


def _matters(fact: HostReads) -> bool:
    span = fact.span
    if not (span.on_device and fact.lines and fact.steps > 0 and fact.step_seconds > 0):
        return False
    seconds = _share(fact) * span.seconds * _waste.share_with_core(span)
    many = fact.calls >= MANY_PER_STEP * fact.steps
    return many and THRESHOLD.is_met(span, seconds, _share(fact))


def _from_profiles(evidence: Evidence) -> Iterator[Claim]:
    costly = [
        (table, cost, pattern)
        for table in profiles_of(evidence, "functions", "operators")
        for pattern in (READS, COPIES)
        if (cost := table.outermost(pattern)).calls >= MIN_PROFILE_CALLS
        and cost.share
        >= (MIN_SHARE_OF_MANY if _are_many(table, cost) else MIN_PROFILE_SHARE_OF_FEW)
    ]
    if costly:
        table, cost, pattern = max(costly, key=lambda found: (found[2] == READS, found[1].share))
        yield _profile_claim(table, cost, copies=pattern == COPIES)


def _per_step(table: ProfileRows, cost: Cost) -> float | None:
    steps = table.outermost(rf"{BACKWARD}|^:ProfilerStep|^:Optimizer\.step").calls
    return cost.calls / steps if steps else None


def _are_many(table: ProfileRows, cost: Cost) -> bool:
    per_step = _per_step(table, cost)
    return per_step >= MANY_PER_STEP if per_step else cost.seconds / cost.calls < SHORT_WAIT


def _profile_claim(table: ProfileRows, cost: Cost, copies: bool) -> Claim:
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
        fix=[FEWER_UPLOADS if copies else FEWER_READS, FIND_WAITS],
        severity="warning",
        confidence="likely" if many and not copies else "possible",
        at=cost.caller,
        label="this function waits",
        share=cost.share,
        quotes=cost.quotes,
    )


def _from_traces(evidence: Evidence) -> Iterator[Claim]:
    return map(_trace_claim, trace_wastes(evidence, _trace_cost))


def _trace_cost(trace: ProfilerTrace) -> float:
    calls = sum(wait.calls for wait in trace.waits)
    if not (trace.complete and calls) or (not trace.marked and calls < MIN_WAITS_WITHOUT_STEPS):
        return 0.0
    least = MIN_TRACE_SHARE_OF_MANY if calls >= MANY_PER_STEP else MIN_TRACE_SHARE_OF_FEW
    if median_share(trace.steps, lambda step: sync_saving(trace, step, trace.overhead)) < least:
        return 0.0
    saving = fmean(sync_saving(trace, step) for step in trace.steps)
    return saving if saving >= MIN_TRACE_SECONDS else 0.0


def _trace_claim(waste: TraceWaste) -> Claim:
    trace = waste.trace
    # The first wait after a long pass is charged for all of it, so the frequent one is at fault.
    frequent = max(trace.waits, key=lambda wait: wait.calls)
    main = frequent if frequent.calls >= MANY_PER_STEP else trace.waits[0]
    others = [wait for wait in trace.waits if wait is not main][:2]
    blocked = fmean(step.blocked for step in trace.steps)
    where = in_function(main.caller) or (f" in `{main.within}`" if main.within else "")
    knows_line = main.caller is not None and main.caller.line_is == "call"
    written = WRITTEN_AS.get(main.name, "")
    return claim(
        trace,
        title=f"`{main.name}` waits for the GPU {_times(main)}{waste.per_step}, which costs up to "
        f"{waste.share:.0%} of the time",
        explanation=[
            f"The host is blocked for {duration(blocked)}{waste.per_step}, and cannot queue work "
            f"ahead. The GPU is idle for {duration(trace.part('idle'))}"
            + (f" and copies for {duration(trace.part('copies'))}" * (main.kind == "upload"))
            + ".",
            f"It is called{where}." if where else "",
            f"In Python, that is {written}." if written else "",
            f"Other waits: {wording.listed(f'`{w.name}` {_times(w)}' for w in others)}."
            if others
            else "",
            waste.source_sentence,
            waste.saving,
        ],
        fix=[
            WAIT_FIXES[main.kind],
            FIND_WAITS if main.kind in ("read", "upload") and not knows_line else "",
        ],
        severity="warning",
        confidence="likely",
        at=caller_frame(main.caller),
        label="waits here" if knows_line else "waits within",
        related=[place(caller_frame(wait.caller), f"`{wait.name}` waits too") for wait in others],
        share=waste.share,
        ranks=waste.ranks,
        quotes=waste.quotes(main.name),
    )


def _times(wait: GpuWait) -> str:
    return "once" if count_text(wait.calls) == "1" else f"{count_text(wait.calls)} times"
