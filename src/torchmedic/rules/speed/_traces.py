"""What the speed rules find in a profiler trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.analysis.timing.profile_rows import duration
from torchmedic.analysis.timing.rank_traces import (
    MIN_SECONDS,
    Waste,
    in_function,
    lag_in,
    located,
    number,
    usual_share,
    wastes,
)
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.traces import Compile, ProfilerTrace, Step, Wait
from torchmedic.rules.speed._waste import (
    CHEAPER_SAMPLES,
    FEWER_READS,
    FEWER_UPLOADS,
    FIND_WAITS,
    MORE_WORKERS,
    first_workers,
)

MIN_DATA_SHARE = 0.2
ONE_STALL = 0.8  # of the whole wait
MANY_WAITS = 10  # in a step; copying a batch and reading the loss take a few
MIN_SHARE_OF_MANY, MIN_SHARE_OF_FEW = 0.1, 0.25
FEWEST_WAITS_UNMARKED = 20  # without steps, fewer are set-up or a benchmark's own timing
MIN_RECOMPILES = 3  # in the few steps of a trace
LATE_RECOMPILE = 5  # dynamic shapes, evaluation and a short last batch each take one

WAIT_FIXES = {
    "read": FEWER_READS,
    "upload": FEWER_UPLOADS,
    "explicit": "Remove `synchronize()` from the loop. To time the GPU, record `torch.cuda.Event`s "
    "and read them later.",
    "free": "Remove `torch.cuda.empty_cache()` from the loop. If it is not there, the allocator is "
    "freeing its cache because memory is nearly full: use less of it.",
}
WRITTEN_AS = {
    "aten::item": "`.item()` or `float(tensor)`",
    "aten::is_nonzero": "`if tensor:`",
    "aten::index": "indexing with a mask",
}


def input_bound_in_trace(evidence: Evidence) -> Iterator[Claim]:
    for waste in wastes(evidence, _data_wait):
        lag = lag_in(waste.job)
        if not (lag and lag.part == "data" and len(lag.slow) >= len(waste.alike)):  # a straggler
            yield _waiting_for_data(waste)


def _data_wait(trace: ProfilerTrace) -> float:
    wait = trace.part("data")
    # A loader that indexes tensors sample by sample is slowed far more than the model.
    unprofiled = wait - trace.loader_overhead
    least = max(MIN_DATA_SHARE * (trace.step_seconds - trace.loader_overhead), MIN_SECONDS)
    return wait if trace.complete and unprofiled >= least else 0.0


def _waiting_for_data(waste: Waste) -> Claim:
    trace = waste.trace
    longest = max(trace.steps, key=lambda step: step.parts["data"])
    stall = longest.parts["data"]
    once = len(trace.steps) > 1 and stall >= ONE_STALL * waste.seconds * len(trace.steps)
    starting = once and longest is trace.steps[0]
    idler = "the GPU" if trace.on_gpu else "the training loop"
    fetching = fmean(step.fetching for step in trace.steps)
    hidden = fetching - waste.seconds
    unsure = trace.gpu_unseen or len(trace.steps) == 1
    return claim(
        trace,
        title=f"{idler} waited {duration(stall)} for data once, in step {longest.number}"
        if once
        else f"{idler} waits for data for {waste.share:.0%} of {waste.whole}",
        explanation=[
            f"Fetching batches{in_function(trace.loader_caller)} takes {duration(fetching)}"
            f"{waste.each}"
            + (
                f"; the GPU still has work for only {duration(hidden)} of that."
                if hidden > 0.05 * fetching
                else f", and {idler} is idle meanwhile."
            ),
            "The other steps hardly wait. Workers that start up look the same, so trace more "
            "steps, from the middle of an epoch."
            if once
            else "",
            "The trace does not show how much of this the GPU's work hides." * trace.gpu_unseen,
            waste.whose,
            waste.saving,
        ],
        fix=[_loader_advice(waste, fetching), CHEAPER_SAMPLES],
        severity="note" if starting else "warning",
        confidence="possible" if once else "likely" if unsure else "confirmed",
        at=located(trace.loader_caller),
        label="waits for the next batch",
        share=waste.share,
        ranks=waste.ranks,
        quotes=waste.quotes(trace.loader),
    )


def _loader_advice(waste: Waste, fetching: float) -> str:
    if "_MultiProcessing" in waste.trace.loader:
        return MORE_WORKERS
    if "_SingleProcess" not in waste.trace.loader:
        return "Load in worker processes, or raise `num_workers` if cores are free."
    return first_workers(2 * fetching / max(waste.trace.step_seconds - waste.seconds, 1e-6))


def host_sync_in_trace(evidence: Evidence) -> Iterator[Claim]:
    yield from map(_waiting_for_the_gpu, wastes(evidence, _sync_cost))


def sync_saving(trace: ProfilerTrace, step: Step, overhead: float = 0.0) -> float:
    """Without the waits, a step would last as long as the busier of the host and the GPU."""
    uploads = bool(trace.waits) and trace.waits[0].kind == "upload"
    spare = step.parts["idle"] + step.parts["copies"] * uploads - step.compiling - overhead
    return max(min(step.blocked, spare), 0.0)


def _sync_cost(trace: ProfilerTrace) -> float:
    calls = sum(wait.calls for wait in trace.waits)
    if not (trace.complete and calls) or (not trace.marked and calls < FEWEST_WAITS_UNMARKED):
        return 0.0
    least = MIN_SHARE_OF_MANY if calls >= MANY_WAITS else MIN_SHARE_OF_FEW
    if usual_share(trace.steps, lambda step: sync_saving(trace, step, trace.overhead)) < least:
        return 0.0
    saving = fmean(sync_saving(trace, step) for step in trace.steps)
    return saving if saving >= MIN_SECONDS else 0.0


def _waiting_for_the_gpu(waste: Waste) -> Claim:
    trace = waste.trace
    # The first wait after a long pass is charged for all of it, so the frequent one is at fault.
    frequent = max(trace.waits, key=lambda wait: wait.calls)
    main = frequent if frequent.calls >= MANY_WAITS else trace.waits[0]
    others = [wait for wait in trace.waits if wait is not main][:2]
    blocked = fmean(step.blocked for step in trace.steps)
    where = in_function(main.caller) or (f" in `{main.within}`" if main.within else "")
    written = WRITTEN_AS.get(main.name, "")
    return claim(
        trace,
        title=f"`{main.name}` waits for the GPU {_times(main)}{waste.each}, which costs up to "
        f"{waste.share:.0%} of the time",
        explanation=[
            f"The host is blocked for {duration(blocked)}{waste.each}, and cannot queue work "
            f"ahead. The GPU is idle for {duration(trace.part('idle'))}"
            + (f" and copies for {duration(trace.part('copies'))}" * (main.kind == "upload"))
            + ".",
            f"It is called{where}." if where else "",
            f"In Python, that is {written}." if written else "",
            f"Other waits: {wording.listed(f'`{w.name}` {_times(w)}' for w in others)}."
            if others
            else "",
            waste.whose,
            waste.saving,
        ],
        fix=[
            WAIT_FIXES[main.kind],
            FIND_WAITS
            if main.kind in ("read", "upload")
            and not (main.caller and main.caller.line_is == "call")
            else "",
        ],
        severity="warning",
        confidence="likely",
        at=located(main.caller),
        label="waits here" if main.caller and main.caller.line_is == "call" else "waits within",
        related=[place(located(wait.caller), f"`{wait.name}` waits too") for wait in others],
        share=waste.share,
        ranks=waste.ranks,
        quotes=waste.quotes(main.name),
    )


def _times(wait: Wait) -> str:
    return "once" if number(wait.calls) == "1" else f"{number(wait.calls)} times"


def recompilation_in_trace(evidence: Evidence) -> Iterator[Claim]:
    for waste in wastes(evidence, _recompile_cost):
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
                waste.whose,
                waste.saving,
            ],
            fix=[
                "Run with `TORCH_LOGS=recompiles` to see the guard that fails. If a size changes, "
                "mark it with `torch._dynamo.mark_dynamic` or pad to a few sizes; pass a changing "
                "Python number as a tensor."
            ],
            severity="warning",
            confidence="likely" if last.earlier is None else "confirmed",
            at=function,
            label="compiled again and again",
            share=waste.share,
            ranks=waste.ranks,
            quotes=waste.quotes("_compile.compile_inner"),
        )


def _recompiles(trace: ProfilerTrace) -> list[Compile]:
    """Those of the function that has most. Each graph break adds a first compilation."""
    # Step 0 is expected to compile, and several times if a compiled layer is used in many sizes.
    later = [each for each in trace.compiles if each.step or not trace.marked]
    if all(each.earlier is None for each in later):
        return later if len({each.step for each in later}) >= MIN_RECOMPILES else []
    counts = Counter(each.frame for each in later if each.earlier)
    frame = max(counts, key=counts.__getitem__, default=None)
    again = [each for each in later if each.earlier and each.frame == frame]
    late = len(again) > 1 and (again[-1].earlier or 0) >= LATE_RECOMPILE
    return again if late or len(again) >= MIN_RECOMPILES else []


def _recompile_cost(trace: ProfilerTrace) -> float:
    return sum(each.seconds for each in _recompiles(trace)) / len(trace.steps)
