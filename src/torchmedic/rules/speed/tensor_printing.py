"""Much of the run is spent turning tensors into text.

`print(tensor)`, `str(tensor)` and f-strings read a tensor's elements one by one, and on a GPU
each read waits for the device. The text need not show anywhere: `log.debug(f"{x}")` builds it
even when the level hides it, and so does a message prepared for an error that is never raised.

A profile shows this as `torch/_tensor_str.py`, with many calls of `item` beside it. Log a shape
or one number instead, and pass tensors to a logger as arguments: `log.debug("%s", x)`.

`torchmedic run` times each call, and names the line. It warns if printing takes 10% of a long
run, or about 30% of one that loses less than a second.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import Printing
from torchmedic.rules import Claim, Evidence, claim, place, rule
from torchmedic.rules.speed import _waste
from torchmedic.rules.speed._profile_rows import profiles_of

MIN_SHARE = 0.05
MIN_TENSORS = 20  # a few printed at the start or the end do not grow with the run
THRESHOLD = _waste.Threshold(seconds=0.3, short_share=0.3, long_share=0.1)
MIN_LIVE_CALLS = 3
LOGS = r"\.(?:debug|info|log|trace|warning)\("
PRINTING = r"(?:^|/)_tensor_str\.py:|(?:^|torch/)_?tensor\.py:__repr__$"
PER_TENSOR = r"_tensor_str\.py:(?:_str|_str_intern|_tensor_str|__init__)$|tensor\.py:__repr__$"


@rule("tensor-printing", refines=("host-sync",), outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    return _waste.best_source(evidence, "tensor-printing", _from_live_run, _from_profiles)


def _from_live_run(evidence: Evidence) -> Iterator[Claim]:
    facts = [
        fact
        for fact in evidence.of(Printing)
        if fact.lines
        and fact.calls >= MIN_LIVE_CALLS
        and THRESHOLD.is_met(fact.span, fact.cpu_seconds, _waste.share_of(fact))
    ]
    if not facts:
        return
    fact = max(facts, key=_waste.share_of)
    span, (line, *others) = fact.span, fact.lines
    logs = line.frame and re.search(LOGS, line.frame.code)
    yield claim(
        *facts,
        title=f"{_waste.share_of(fact):.0%} of {_waste.run_name(span)} goes to formatting tensors "
        "as text",
        explanation=[
            f"{fact.calls:,} tensors in {span.steps:,} steps take {_waste.seconds_of_run(fact)}.",
            "An f-string is built before the logger looks at its level, so this is paid even "
            "if nothing is shown."
            if logs and line.frame and re.search(r"\bf[\"']", line.frame.code)
            else "",
            "On a device each also waits for queued work, so this figure is an estimate."
            if span.on_device
            else "",
        ],
        fix=[
            'Pass the tensors as arguments, as in `log.debug("%s", x)`: they are then formatted '
            "only if the message is shown."
            if logs
            else "",
            "Show a shape or one number in place of the tensor, and only once in many steps.",
        ],
        severity="warning",
        confidence="likely" if span.on_device else "confirmed",
        at=line.frame,
        label=f"{line.calls:,} tensors, {duration(line.seconds / max(line.calls, 1))} each",
        related=[
            place(other.frame, f"{other.calls:,} more, {duration(other.seconds)} in all")
            for other in others[:2]
            if other.seconds >= fact.seconds / 10
        ],
        share=_waste.share_of(fact),
        ranks=_waste.ranks_at_fault(facts),
    )


def _from_profiles(evidence: Evidence) -> Iterator[Claim]:
    costs = [(table, table.outermost(PRINTING)) for table in profiles_of(evidence, "functions")]
    for table, cost in sorted(costs, key=lambda pair: -pair[1].share):
        tensors = table.outermost(PER_TENSOR).calls
        if cost.share < MIN_SHARE or (tensors or cost.calls) < MIN_TENSORS:
            continue
        reads = table.outermost(r"'item' of 'torch")
        explains_reads = bool(reads) and reads.seconds <= cost.seconds
        what = f"{tensors:,} tensors" if tensors else "tensors"
        yield claim(
            *cost.rows,
            *(reads.rows if explains_reads else ()),
            title=f"{cost.share:.0%} of {table.whole} goes to formatting {what} as text",
            explanation=[
                f"That takes {table.of_total(cost)}, even if the text is never shown.",
                f"It reads elements one by one, which can explain the {reads.calls:,} calls of "
                f"`item` ({duration(reads.seconds)})."
                if explains_reads
                else "",
            ],
            fix="Look in the loop for a `print`, `str` or f-string of a tensor, also in log calls "
            "that are switched off. Log a shape or one number instead.",
            severity="warning",
            at=cost.caller,
            label="this function formats them",
            share=cost.share,
            quotes=cost.quotes,
        )
        return
