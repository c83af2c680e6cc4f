"""Training spends much of its time waiting for data.

The model is idle whenever the next batch is not ready. A profile shows the wait as
`enumerate(DataLoader)`, as Lightning's `train_dataloader_next` or `get_train_batch`, or, with
workers, as `select.poll`, `_thread.lock` or `WaitForMultipleObjects`.

- With `num_workers=0`, loading and training take turns. Use workers.
- With workers, they are too few or each sample is too slow. A profile of the main process cannot
  see into them, but `torchmedic run` does, and names the slow line.

A faster model or GPU does not help until the wait is gone.

`torchmedic run` warns if the wait is at least 4 ms a batch and 30% of the run. A run that loses
under a second needs about 60%. Time in which a busy machine had no core for the job is not counted.
A profiler trace is read for the same wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from torchmedic.analysis.timing.rank_traces import (
    MIN_TRACE_SECONDS,
    TraceWaste,
    caller_frame,
    trace_wastes,
)
from torchmedic.analysis.timing.stragglers import live_lags, trace_lag
from torchmedic.model import wording
from torchmedic.model.findings import CONFIDENCES, Confidence
from torchmedic.model.traces import ProfilerTrace
from torchmedic.model.units import duration
from torchmedic.probe.schema.waste import MAX_WORKERS, DataWait, LineCost, Respawns
from torchmedic.rules import Claim, Evidence, claim, place, rule
from torchmedic.rules.speed import _profile_rows, _waste
from torchmedic.rules.speed._profile_rows import Cost, ProfileRows
from torchmedic.rules.speed._traces import in_function

MIN_PROFILE_SHARE = 0.25
MIN_SHARE_OF_A_LINE = 0.15
MIN_CPU_SHARE = 0.4  # of the loading time; with less, loading mostly waits for I/O
FETCH_PHASE = r"train_dataloader_next|get_train_batch|fetch_next_train_batch|train_dataloader_idx"
TRAIN_PHASE = r"run_training_batch|optimizer_step_and_closure|training_step_and_backward"
OLD_TRAIN_PHASES = r"^:model_(?:forward|backward)$"
LIGHTNING_OPERATOR = r"^:(?:\[pl\].*train_dataloader_n|get_train_batch)"  # names are cut short
DECODING = (
    r"of '(?:ImagingDecoder|ImagingCore)'|\{(?:built-in method )?(?:imread|imdecode)\}"
    r"|PIL\._imaging|h5py.*:__getitem__$|npyio\w*\.py:load$"
)
WITH_WORKERS = r"_MultiProcessing|dataloader\.py:_try_get_data$|posix\.fork\}|\.CreateProcess\}"
IN_PROCESS = r"_SingleProcess|(?:^|/)fetch\.py:fetch$"
THRESHOLD = _waste.Threshold(seconds=0.5, short_share=0.6, long_share=0.3)
MIN_STACK_SAMPLES = 8
# Indexing and stacking an in-memory batch takes less than this, even if that dominates a tiny step.
MIN_BATCH_SECONDS = 0.004
VERY_LONG_SECONDS, MIN_BATCH_SECONDS_IF_VERY_LONG = 120.0, 0.001
MIN_TRACE_SHARE = 0.2
ONE_STALL = 0.8  # if one step has this share of the whole wait, it was a single stall
MORE_WORKERS = "The workers do not keep up. Raise `num_workers` if cores are free."
CHEAPER_SAMPLES = "Make a sample cheaper: decode and resize once, ahead of time, onto a local disk."


class Fetching(NamedTuple):
    table: ProfileRows
    cost: Cost
    confidence: Confidence = "confirmed"
    note: str = ""


@rule("input-bound", outcome="degraded")
def diagnose(evidence: Evidence) -> list[Claim]:
    return _waste.best_source(evidence, "input-bound", _from_live_run, _from_traces, _from_profiles)


def _from_live_run(evidence: Evidence) -> Iterator[Claim]:
    facts = _long_waits(evidence)
    if not facts:
        return
    fact = facts[0]
    span, loader = fact.span, fact.loaders[0]
    sampled = sum(line.seconds for line in loader.lines) or 1.0
    lines = [line for line in loader.lines if line.seconds >= MIN_SHARE_OF_A_LINE * sampled]
    top = lines[0] if lines else LineCost(seconds=0.0)
    where = f"`{top.frame.function}`" if top.frame else _callee(top)
    workers = wording.count(loader.workers, "worker")
    yield claim(
        *facts,
        title=f"{_waste.share_of(fact):.0%} of {_waste.run_name(span)} is spent waiting for data"
        + (f", most of it for {where}" if where and 2 * top.seconds > sampled else ""),
        explanation=[
            f"The wait is {_waste.seconds_of_run(fact)}: {duration(fact.seconds / span.batches)} "
            "a batch.",
            f"The loader has {workers}, and a worker takes "
            f"{duration(loader.seconds / max(loader.batches, 1))} to make a batch."
            if loader.workers
            else "The loader has no workers, so loading and training take turns.",
            "The device may still be running queued work for part of the wait."
            if span.on_device
            else "",
        ],
        fix=[_cheaper_loading_fix(fact, top), _more_workers_fix(fact)],
        severity="warning",
        confidence="likely" if span.on_device else "confirmed",
        at=top.frame or loader.built or fact.loop,
        label=_share_label(top, sampled) if top.frame else "this loader",
        related=[
            place(top.entry, "called from here"),
            place(loader.built, f"built with {workers if loader.workers else 'no workers'}")
            or place(fact.loop, "the job waits here"),
            *(place(line.frame, _share_label(line, sampled)) for line in lines[1:3]),
        ],
        share=_waste.share_of(fact),
        ranks=_waste.ranks_at_fault(facts),
    )


def _long_waits(evidence: Evidence) -> list[DataWait]:
    """Return the waits that matter, the longest first. A straggler's is left to that rule."""
    waits = [wait for wait in evidence.of(DataWait) if wait.loaders and _matters(wait)]
    lagging = {timing.origin.ranks for lag in live_lags(evidence) for timing in lag.slow}
    waits = [wait for wait in waits if wait.origin.ranks not in lagging]
    return sorted(waits, key=lambda wait: -wait.seconds)


def _matters(wait: DataWait) -> bool:
    span = wait.span
    if span.stack_samples < MIN_STACK_SAMPLES or span.batches <= 0:
        return False
    if wait.loaders[0].workers:
        rest = _waste.other_seconds(wait)
        seconds = _wait_due_to_workers(wait, rest)
    else:
        seconds = wait.seconds * _waste.share_with_core(span)
        rest = (span.seconds - wait.seconds) * _waste.share_with_core(span)
    seconds = min(seconds, wait.seconds - wait.longest)  # one stall, or a suspended job
    very_long = seconds >= VERY_LONG_SECONDS
    least = MIN_BATCH_SECONDS_IF_VERY_LONG if very_long else MIN_BATCH_SECONDS
    if seconds < least * span.batches:
        return False
    return THRESHOLD.is_met(span, seconds, seconds / (seconds + max(rest, 0.0)))


def _wait_due_to_workers(wait: DataWait, rest: float) -> float:
    """Estimate the part of the wait that the workers' own work explains, from the first one."""
    supply = sum(
        max(loader.seconds - loader.queued, loader.ran * loader.workers / max(wait.span.cores, 1))
        for loader in wait.loaders
    )
    without_queue = wait.seconds - sum(loader.queued for loader in wait.loaders)
    return min(wait.seconds, supply, max(without_queue, supply - rest))


def _callee(line: LineCost) -> str:
    package, _, function = line.name.partition(":")
    return f"`{function}` of {package}" if function else ""


def _share_label(line: LineCost, sampled: float) -> str:
    callee = f", mostly in {_callee(line)}" if line.name else ""
    return f"{line.seconds / sampled:.0%} of the loading time{callee}"


def _cheaper_loading_fix(fact: DataWait, line: LineCost) -> str:
    if fact.computing() < MIN_CPU_SHARE:
        return (
            "Loading mostly waits, as for a disk or a server. Cache the samples locally, or "
            "fetch many at once."
        )
    if line.frame:
        return "Make that line cheaper: do its work once, ahead of time, or on whole arrays."
    if line.name.startswith("torch:"):
        return "For tensors that are in memory, slice whole batches: `x[order[i : i + size]]`."
    return CHEAPER_SAMPLES


def _more_workers_fix(fact: DataWait) -> str:
    loader, needed = fact.loaders[0], fact.workers_needed()
    if needed <= loader.workers:
        cores = wording.count(fact.span.cores, "core")
        return f"More workers would not help: this process has {cores}."
    setting = _waste.option(f"num_workers={needed}", loader.built)
    split = " Split the stream between them, or each yields all of it." * loader.iterable
    return f"Or load more in parallel: try {setting}.{split}"


def _from_traces(evidence: Evidence) -> Iterator[Claim]:
    # On the CPU the probe knows better: it can rule out a busy machine and a worker's start.
    if any(not fact.span.on_device for fact in (*evidence.of(DataWait), *evidence.of(Respawns))):
        return
    for waste in trace_wastes(evidence, _trace_cost):
        lag = trace_lag(waste.job)
        if not (lag and lag.part == "data" and len(lag.slow) >= len(waste.affected)):  # a straggler
            yield _trace_claim(waste)


def _trace_cost(trace: ProfilerTrace) -> float:
    wait = trace.part("data")
    # A loader that indexes tensors sample by sample is slowed far more than the model.
    unprofiled = wait - trace.loader_overhead
    least = max(MIN_TRACE_SHARE * (trace.step_seconds - trace.loader_overhead), MIN_TRACE_SECONDS)
    return wait if trace.complete and unprofiled >= least else 0.0


def _trace_claim(waste: TraceWaste) -> Claim:
    trace = waste.trace
    longest = max(trace.steps, key=lambda step: step.parts["data"])
    stall = longest.parts["data"]
    once = len(trace.steps) > 1 and stall >= ONE_STALL * waste.seconds * len(trace.steps)
    starting = once and longest is trace.steps[0]
    waiter = "the GPU" if trace.on_gpu else "the training loop"
    fetching = fmean(step.fetching for step in trace.steps)
    hidden = fetching - waste.seconds
    unsure = trace.gpu_unseen or len(trace.steps) == 1
    return claim(
        trace,
        title=f"{waiter} waited {duration(stall)} for data once, in step {longest.number}"
        if once
        else f"{waiter} waits for data for {waste.share:.0%} of {waste.whole}",
        explanation=[
            f"Fetching batches{in_function(trace.loader_caller)} takes {duration(fetching)}"
            f"{waste.per_step}"
            + (
                f"; the GPU still has work for only {duration(hidden)} of that."
                if hidden > 0.05 * fetching
                else f", and {waiter} is idle meanwhile."
            ),
            "The other steps hardly wait. Workers that start up look the same, so trace more "
            "steps, from the middle of an epoch."
            if once
            else "",
            "The trace does not show how much of this the GPU's work hides." * trace.gpu_unseen,
            waste.source_sentence,
            waste.saving,
        ],
        fix=[_trace_advice(waste, fetching), CHEAPER_SAMPLES],
        severity="note" if starting else "warning",
        confidence="possible" if once else "likely" if unsure else "confirmed",
        at=caller_frame(trace.loader_caller),
        label="waits for the next batch",
        share=waste.share,
        ranks=waste.ranks,
        quotes=waste.quotes(trace.loader),
    )


def _trace_advice(waste: TraceWaste, fetching: float) -> str:
    if "_MultiProcessing" in waste.trace.loader:
        return MORE_WORKERS
    if "_SingleProcess" not in waste.trace.loader:
        return "Load in worker processes, or raise `num_workers` if cores are free."
    return _add_workers_fix(2 * fetching / max(waste.trace.step_seconds - waste.seconds, 1e-6))


def _from_profiles(evidence: Evidence) -> Iterator[Claim]:
    tables = _profile_rows.profiles_of(evidence, "functions", "operators", "phases")
    waits = [w for w in map(_fetching, tables) if w and w.cost.share >= MIN_PROFILE_SHARE]
    if waits:
        # An operator table leaves out the time in Python, so the longest profile is used.
        yield _profile_claim(max(waits, key=lambda wait: wait.table.seconds), waits, tables)


def _fetching(table: ProfileRows) -> Fetching | None:
    if table.profile.of == "phases":
        return _phase_wait(table)
    if table.profile.section:  # Lightning's sections are compared as phases
        return None
    fetching = table.outermost(_profile_rows.LOADER_NEXT) or table.summed(
        _profile_rows.LOADER_OPERATOR
    )
    if fetching := fetching or table.outermost(LIGHTNING_OPERATOR):
        return Fetching(table, fetching)
    if not table.matching(_profile_rows.TORCH):
        return None
    blocked, decoding = table.summed(_profile_rows.BLOCKED), table.summed(DECODING)
    if decoding.seconds > blocked.seconds:
        note = "Samples are read and decoded in the training process itself."
        return Fetching(table, decoding, "likely", note)
    if not blocked:
        return None
    trains = table.matching(WITH_WORKERS) or table.matching(_profile_rows.BACKWARD)
    note = f"`{blocked.rows[0].name}` is where a DataLoader waits for its workers."
    return Fetching(table, blocked, "likely" if trains else "possible", note)


def _phase_wait(table: ProfileRows) -> Fetching | None:
    fetching, training = table.outermost(FETCH_PHASE), table.outermost(TRAIN_PHASE)
    training = training or table.summed(OLD_TRAIN_PHASES)
    if not fetching or not (training or table.profile.seconds):
        return None
    if not training:
        return Fetching(table, fetching)
    # The total also holds start-up and validation; the loop is these two.
    loop = fetching.seconds + training.seconds
    share = fetching.seconds / loop if loop else 0.0
    note = (
        f"Fetching batches takes {duration(fetching.seconds)}; training on them takes "
        f"{duration(training.seconds)}."
    )
    return Fetching(table, Cost(fetching.rows, fetching.seconds, fetching.calls, share), note=note)


def _profile_claim(wait: Fetching, waits: list[Fetching], tables: list[ProfileRows]) -> Claim:
    table, cost = wait.table, wait.cost
    phases = table.profile.of == "phases"
    whole = "the training loop" if phases and wait.note else table.whole
    # bottleneck lists only the slowest calls, one to a row.
    long = _profile_rows.stalls(
        [row for other in waits for row in other.table.matching(_profile_rows.LOADER_OPERATOR)]
    )
    confidence = min((other.confidence for other in waits), key=CONFIDENCES.index)
    per_batch = wait.confidence == "confirmed" and cost.calls and not long
    each = f": {duration(cost.seconds / cost.calls)} a batch" if per_batch else ""
    return claim(
        *cost.rows,
        *(other.cost.rows[0] for other in waits),
        title=f"{cost.share:.0%} of {whole} is spent waiting"
        + (", possibly for data" if confidence == "possible" else " for data"),
        explanation=[
            "" if phases and wait.note else f"The wait is {table.of_total(cost)}{each}.",
            wait.note,
            f"Most of it comes in {len(long)} stalls of about {duration(sum(long) / len(long))}."
            if len(long) > 1
            else "",
            "The model is idle meanwhile, so a faster model or GPU would gain little.",
        ],
        fix=_profile_advice(wait, tables),
        severity="warning",
        confidence=confidence,
        share=cost.share,
        quotes=cost.quotes,
    )


def _profile_advice(wait: Fetching, tables: list[ProfileRows]) -> list[str]:
    run = [table for table in tables if table.profile.section] or [wait.table]
    if any(
        table.matching(WITH_WORKERS) or table.summed(_profile_rows.BLOCKED).share > 0.5
        for table in run
    ):
        return [
            MORE_WORKERS,
            f"{CHEAPER_SAMPLES} One profile with `num_workers=0` shows what is slow.",
        ]
    if any(table.matching(f"{IN_PROCESS}|{DECODING}") for table in run):
        needed = wait.cost.share / max(1 - wait.cost.share, 0.01)
        return [_add_workers_fix(needed), CHEAPER_SAMPLES]
    return ["Raise the loader's `num_workers` if cores are free.", CHEAPER_SAMPLES]


def _add_workers_fix(needed: float) -> str:
    """Advise a number of workers for a loader that has none."""
    workers = min(max(math.ceil(needed), 2), MAX_WORKERS)
    return (
        f"The loader has no workers, so loading and training take turns. Try "
        f"`num_workers={workers}`, if you have the cores."
    )
