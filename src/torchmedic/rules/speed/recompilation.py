"""torch.compile keeps compiling the same function, or has given up on it.

Compiled code is valid only while its guards hold: tensor shapes, Python numbers, the identity of
objects, the grad mode. Each failed guard costs a new compilation, and after a limit of them the
function runs uncompiled for every new input.

The failed guard says what to change:

- A shape: mark the dimension with `torch._dynamo.mark_dynamic`, or pad to a few sizes.
- A Python number: pass it as a tensor, or keep it out of the compiled function.
- An object's identity: create it once, outside the loop.

Raising the limit helps only if the inputs come in a known, small number of kinds.
`TORCH_LOGS=recompiles` prints every failed guard.

`torchmedic run` needs no such log. It warns once torch.compile has given up on a function, or has
recompiled one five times and that takes 10% of a long run. A profiler trace shows compilations
too, but no guard.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from torchmedic.analysis.ranks import ranks_of
from torchmedic.analysis.timing.rank_traces import trace_wastes
from torchmedic.model import wording
from torchmedic.model.profiles import Recompiled
from torchmedic.model.traces import Compile, ProfilerTrace
from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import Recompiles
from torchmedic.rules import Claim, Evidence, Raised, claim, place, rule
from torchmedic.rules.speed import _waste

MIN_RECOMPILES = 5  # dynamic shapes, evaluation and a short last batch each take one
THRESHOLD = _waste.Threshold(seconds=0.2, short_share=0.25, long_share=0.1)
LIMIT_ERROR = (
    r"FailOn(?:Recompile|Cache)LimitHit|(?:Recompile|Cache)LimitExceeded|\bRecompileError"
    r"|(?:cache_size|recompile)_limit reached"
)
# What a guard says, what that means, and the fix. The first that fits counts.
GUARDS = (
    (
        r"(?:size|stride|rank) mismatch|\.size\(\)|\.shape\[|\blen\(",
        "A size changes from call to call.",
        "Mark that dimension with `torch._dynamo.mark_dynamic`, or pad inputs to a few sizes.",
    ),
    (
        r"GLOBAL_STATE|grad_mode|requires_grad|dtype mismatch|dispatch key|autocast|\.training",
        "It is called in changing modes or with changing kinds of tensor.",
        "Keep the dtype, device, autocast and grad mode the same from call to call.",
    ),
    (
        r"check_obj_id|check_type_id|ID_MATCH|___check_code|\bid\(",
        "It meets a new object on each call, such as another module or a fresh function.",
        "Create that object once, or compile the caller that loops over them.",
    ),
    (
        r" == -?\d",
        "A Python number changes from call to call, and each value is compiled in as a constant.",
        "Pass that number as a tensor, or keep it out of the compiled function.",
    ),
)
RAISE_LIMIT = (
    "Raising `{}` helps only if the inputs come in a few known kinds: each new one costs a "
    "compilation."
)
UNKNOWN_GUARD = (
    "Something that the compiled code depends on changes from call to call.",
    "Run with `TORCH_LOGS=recompiles` to see every guard that fails.",
)
MIN_TRACE_RECOMPILES = 3  # in the few steps of a trace


@rule("recompilation", refines=("compile-failed",), outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    return _waste.best_source(evidence, "recompilation", _from_run_or_log, _from_traces)


def _from_run_or_log(evidence: Evidence) -> Iterator[Claim]:
    errors = [raised for raised, _ in evidence.errors(LIMIT_ERROR)]
    logged = evidence.of(Recompiled)
    repeated = [f for f in logged if f.limit is not None or f.origin.count >= MIN_RECOMPILES]
    repeated.sort(key=lambda fact: (fact.limit is None, not (fact.function and fact.function.own)))
    timed = [fact for fact in evidence.of(Recompiles) if _matters(fact)]
    gave_up = {fact.function.function for fact in repeated if fact.function and fact.limit}
    # Prefer the log if the job ended before the probe had recorded that the limit was reached.
    if timed and not errors and (not gave_up or any(fact.limit for fact in timed)):
        yield _live_claim(timed, repeated)
    elif repeated or errors:
        yield _log_claim(repeated, errors)


def _matters(fact: Recompiles) -> bool:
    seconds = fact.seconds * _waste.share_with_core(fact.span)
    costly = THRESHOLD.is_met(fact.span, seconds, _waste.share_of(fact))
    return fact.limit is not None or (fact.times >= MIN_RECOMPILES and costly)


def _guard(reasons: tuple[str, ...]) -> tuple[list[str], str]:
    """Explain the guard that failed last, and return the fix for it."""
    guard = wording.shortened(reasons[0].partition("  #")[0], 110) if reasons else ""
    meaning, fix = next((g[1:] for g in GUARDS if re.search(g[0], guard)), UNKNOWN_GUARD)
    return [f"The guard that failed last is `{guard}`." if guard else "", meaning], fix


def _live_claim(timed: list[Recompiles], logged: list[Recompiled]) -> Claim:
    fact = min(timed, key=lambda fact: (fact.limit is None, not fact.function.own, -fact.seconds))
    name = f"`{fact.function.function}`" if fact.function.own else "the compiled model"
    explanation, fix = _guard(fact.reasons)
    alike = [other for other in timed if other.span == fact.span]  # of the same process
    share = _waste.share_of(fact, sum(other.seconds for other in alike))
    return claim(
        fact,
        *logged,
        title=f"torch.compile gave up on {name} after compiling it {fact.limit} times"
        if fact.limit
        else f"torch.compile recompiled {name} {fact.times} times, in {share:.0%} of "
        f"{_waste.run_name(fact.span)}",
        explanation=[
            *explanation,
            f"Compiling it again took {_waste.seconds_of_run(fact)}."
            + " New inputs now run uncompiled." * bool(fact.limit),
            f"{wording.count(len(alike) - 1, 'other function')} had the same problem."
            if alike[1:]
            else "",
        ],
        fix=[fix, RAISE_LIMIT.format("recompile_limit")],
        severity="warning",
        at=fact.function if fact.function.own else fact.called,
        label="this function" if fact.function.own else "called here",
        related=[place(fact.called, "called here")],
        share=share,
        ranks=_waste.ranks_at_fault(timed),
    )


def _log_claim(repeated: list[Recompiled], errors: list[Raised]) -> Claim:
    fact = repeated[0] if repeated else Recompiled(function=None)
    name = f"`{fact.function.function}`" if fact.function else "a function"
    explanation, fix = _guard(fact.reasons)
    others = {other.function for other in repeated} - {fact.function}
    if errors:
        title = f"torch.compile recompiled {name} too often, and raised an error"
    elif fact.limit is not None:
        title = f"torch.compile gave up on {name} after compiling it {fact.limit} times"
    else:
        title = f"torch.compile recompiled {name} {fact.origin.count} times"
    return claim(
        *errors,
        *repeated,
        title=title,
        explanation=[
            *explanation,
            "New inputs now run uncompiled." if fact.limit is not None and not errors else "",
            f"{wording.count(len(others), 'other function')} had the same problem."
            if others
            else "",
        ],
        fix=[fix, RAISE_LIMIT.format(fact.setting or "recompile_limit")],
        severity="error" if errors else "warning",
        at=fact.function if fact.function and fact.function.own else None,
        ranks=ranks_of([*errors, *repeated]),
        outcome="failed" if errors else None,
    )


def _from_traces(evidence: Evidence) -> Iterator[Claim]:
    for waste in trace_wastes(evidence, _trace_cost):
        again = _recompiles(waste.trace)
        last = again[-1]
        function = next((each.function for each in again if each.function), None)
        name = f"`{function.function}`" if function else "a function"
        steps = sorted({each.step for each in again if each.step is not None})
        yield claim(
            waste.trace,
            title=f"torch.compile recompiled {name} {len(again)} times, which takes "
            f"{waste.share:.0%} of the traced time",
            explanation=[
                f"A compilation takes {duration(fmean(each.seconds for each in again))}"
                + (f"; they come in steps {wording.listed(steps)}." if steps[1:] else "."),
                f"The last made version {last.earlier + 1} of that function, which "
                f"torch.compile's logs call [{last.frame}/{last.earlier}]."
                if last.earlier is not None
                else "The trace does not say whether it is the same function each time.",
                waste.source_sentence,
                waste.saving,
            ],
            fix="Run with `TORCH_LOGS=recompiles` to see the guard that fails. If a size changes, "
            "mark it with `torch._dynamo.mark_dynamic` or pad to a few sizes; pass a changing "
            "Python number as a tensor.",
            severity="warning",
            confidence="likely" if last.earlier is None else "confirmed",
            at=function,
            label="compiled again and again",
            share=waste.share,
            ranks=waste.ranks,
            quotes=waste.quotes("_compile.compile_inner"),
        )


def _recompiles(trace: ProfilerTrace) -> list[Compile]:
    """Return the recompilations of the function that has most of them."""
    # Step 0 is expected to compile, and several times if a compiled layer is used in many sizes.
    later = [each for each in trace.compiles if each.step or not trace.marked]
    # A first compilation is no recompilation: each graph break adds one.
    if all(each.earlier is None for each in later):
        return later if len({each.step for each in later}) >= MIN_TRACE_RECOMPILES else []
    counts = Counter(each.frame for each in later if each.earlier)
    frame = max(counts, key=counts.__getitem__, default=None)
    again = [each for each in later if each.earlier and each.frame == frame]
    late = len(again) > 1 and (again[-1].earlier or 0) >= MIN_RECOMPILES
    return again if late or len(again) >= MIN_TRACE_RECOMPILES else []


def _trace_cost(trace: ProfilerTrace) -> float:
    return sum(each.seconds for each in _recompiles(trace)) / len(trace.steps)
