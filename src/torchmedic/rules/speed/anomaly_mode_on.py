"""Anomaly detection is on, and slows every operation.

While `torch.autograd.set_detect_anomaly(True)` or `torch.autograd.detect_anomaly()` is in force,
autograd records a Python stack for each operation of the forward pass and checks each gradient
for NaN. A profile then shows `traceback.py`, `linecache.py` and `stat` on top, which looks like
a slow disk or a slow loader and is neither.

Turn it on to find one fault, then turn it off. It is a switch for the whole process, so a library
that you import may have set it: `torch.is_anomaly_enabled()` tells.

`torchmedic run` names the line that set it. It warns unless the mode was on only briefly, or
recording is shown to take under 5% of a CPU run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import AnomalyMode
from torchmedic.rules import Claim, Evidence, Raised, claim, rule
from torchmedic.rules.speed import _waste
from torchmedic.rules.speed._profile_rows import TORCH, Cost, ProfileRows, profiles_of

MIN_SHARE = 0.1
MIN_SECONDS_ON, MIN_SHARE_ON = 0.2, 0.25  # less is deliberate, for a few steps
SMALL_SHARE = 0.05
MIN_STACKS = 200  # logging and warnings take a few stacks; one for each op makes thousands
WHOLE = r"(?:^|/)traceback\.py:format_stack$"
RECORDING = r"(?:^|/)traceback\.py:(?:extract_stack|extract|_extract_from_extended_frame_gen)$"
FORMATTING = r"(?:^|/)traceback\.py:(?:format_list|format|format_frame_summary)$"
FILE_CHECKS = r"method (?:nt|posix)\.stat\}"
# These take a stack for each op that they trace, and for each message.
OTHER_RECORDERS = r"/_dynamo/|/fx/proxy\.py|:findCaller$|:format_exc(?:eption)?$|:print_stack$"
ANNOUNCED = ("Anomaly Detection has been enabled", "Trainer(detect_anomaly=True)`")
FIX = (
    "Remove `set_detect_anomaly(True)`, `detect_anomaly()` or `detect_anomaly=True`. If your "
    "code has none, search its libraries."
)


@rule("anomaly-mode-on", anchors=ANNOUNCED, outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    return _waste.best_source(evidence, "anomaly-mode-on", _from_live_run, _from_text)


def _from_live_run(evidence: Evidence) -> Iterator[Claim]:
    facts = [fact for fact in evidence.of(AnomalyMode) if _was_left_on(fact)]
    # After a failure it was most likely on to find that.
    if not facts or any(raised.name != "KeyboardInterrupt" for raised in evidence.failures()):
        return
    fact = max(facts, key=_waste.share_of)
    span, share = fact.span, _waste.share_of(fact)
    samples = max(span.stack_samples, 1)
    at_most = share + 2 * math.sqrt(share / samples) + 3 / samples  # allows for sampling error
    flag = fact.switched is not None and "lightning" in fact.library
    proof = _waste.proof_of(evidence, "anomaly-mode-on")
    saved = 1 - proof.after / proof.before if proof and proof.proven else 0.0
    yield claim(
        *facts,
        title=f"anomaly detection is on, and takes {saved:.0%} of each step"
        if saved
        else f"anomaly detection is on, and takes at least {share:.0%} of {_waste.run_name(span)}"
        if share >= SMALL_SHARE
        else f"anomaly detection is on for {_waste.share_of(fact, fact.on_seconds):.0%} of "
        f"{_waste.run_name(span)}",
        explanation=[
            "Autograd records a Python stack for each op"
            + (f", which alone takes {_waste.seconds_of_run(fact)}." if share > 0 else "."),
            "It also checks each gradient for NaN"
            + (", and waits for the device each time." if span.on_device else ".")
            + ("" if saved else " `torchmedic profile --prove` measures the whole cost."),
            f"`{fact.library}` switched it on." if fact.library and not flag else "",
        ],
        fix=[_live_fix(fact, flag)],
        severity="note" if at_most < SMALL_SHARE and not span.on_device else "warning",
        at=fact.switched,
        label="this leads to it" if fact.library and not flag else "switched on here",
        share=share,
        ranks=_waste.ranks_at_fault(facts),
    )


def _was_left_on(fact: AnomalyMode) -> bool:
    span = fact.span
    least = _waste.TRIAL_SECONDS if span.cut_short else MIN_SECONDS_ON
    much = _waste.share_of(fact, fact.on_seconds) >= MIN_SHARE_ON
    long = fact.on_seconds * _waste.share_with_core(span) >= least
    return span.steps >= _waste.MIN_STEPS and long and (much or _waste.share_of(fact) >= MIN_SHARE)


def _live_fix(fact: AnomalyMode, flag: bool) -> str:
    later = "Turn it on only while you look for one fault."
    if flag:
        return f"Remove `detect_anomaly=True` from the `Trainer`. {later}"
    if fact.library:
        return "Turn off that library's option, or call `set_detect_anomaly(False)` after it."
    return f"Remove this use of anomaly detection. {later}" if fact.switched else FIX


def _from_text(evidence: Evidence) -> Iterator[Claim]:
    costs = [(table, _recording(table)) for table in profiles_of(evidence, "functions")]
    costly = [(table, cost) for table, cost in costs if _is_autograd(table, cost)]
    if costly:
        yield _profile_claim(*max(costly, key=lambda pair: pair[1].share))
    elif not evidence.of(AnomalyMode):  # otherwise the probe has measured it
        yield from [*_from_interrupt(evidence), *_from_warning(evidence)][:1]


def _recording(table: ProfileRows) -> Cost:
    recording, formatting = table.outermost(RECORDING), table.outermost(FORMATTING)
    seconds = recording.seconds + formatting.seconds
    parts = table.cost((*recording.rows, *formatting.rows), seconds, recording.calls)
    return table.outermost(WHOLE) or parts


def _is_autograd(table: ProfileRows, cost: Cost) -> bool:
    return (
        cost.share >= MIN_SHARE
        and cost.calls >= MIN_STACKS
        and bool(table.matching(TORCH))
        and table.outermost(OTHER_RECORDERS).seconds < cost.seconds / 2
    )


def _profile_claim(table: ProfileRows, cost: Cost) -> Claim:
    checks = table.summed(FILE_CHECKS)
    return claim(
        *cost.rows,
        title=f"{cost.share:.0%} of {table.whole} goes to recording Python stacks",
        explanation=[
            f"{cost.calls:,} stacks take {table.of_total(cost)}. Autograd records one for each "
            "op while anomaly detection is on.",
            f"The {duration(checks.seconds)} in `stat` are part of that, not data loading."
            if cost.seconds / 4 <= checks.seconds <= cost.seconds
            else "",
        ],
        fix=[f"{FIX} That saves up to {duration(cost.seconds)}."],
        severity="warning",
        confidence="likely",
        share=cost.share,
        quotes=cost.quotes,
    )


def _from_interrupt(evidence: Evidence) -> Iterator[Claim]:
    """Report a Ctrl-C that landed in `format_stack`, below a line that does not call it."""
    for raised in evidence.of(Raised):
        names = [frame.function for frame in raised.frames]
        if raised.name != "KeyboardInterrupt" or "format_stack" not in names[1:]:
            continue
        caller = raised.frames[names.index("format_stack", 1) - 1]
        if caller.code and "stack" not in caller.code and raised.passes("torch/"):
            yield claim(
                raised,
                title="the job was interrupted while autograd recorded a Python stack",
                explanation=f"`format_stack` runs below `{caller.function}`, which does not call "
                "it. Autograd does that for each op while anomaly detection is on.",
                fix=[FIX],
                severity="warning",
                confidence="likely",
                located=False,
                quotes=(),
            )


def _from_warning(evidence: Evidence) -> Iterator[Claim]:
    if any(evidence.failures()):  # it was turned on to find this very failure
        return
    for line, _ in evidence.lines(r"Anomaly Detection has been enabled|turned on .*detect_anomaly"):
        yield claim(
            line,
            title="anomaly detection is on, which slows every operation",
            explanation=["Autograd records a Python stack for each op and checks each gradient."],
            fix=["Once the fault that it was meant to find is gone, turn it off.", FIX],
            severity="warning",
        )
