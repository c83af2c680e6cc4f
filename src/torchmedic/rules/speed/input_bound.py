"""Training spends much of its time waiting for data.

The model is idle whenever the next batch is not ready. A profile shows the wait as
`enumerate(DataLoader)`, as Lightning's `train_dataloader_next` or `get_train_batch`, or, with
workers, as `select.poll`, `_thread.lock` or `WaitForMultipleObjects`.

- With `num_workers=0`, loading and training take turns. Use workers.
- With workers, they are too few or each sample is too dear. A profile of the main process cannot
  see into them, but `torchmedic run` does, and names the slow line.

A faster model or GPU does not help until the wait is gone.

`torchmedic run` warns from 30% of a long run, and from 60% of one that loses under a second, if
a batch keeps it waiting for 4 ms or more. Time in which a busy machine had no core for the job is
not counted. A profiler trace is read for the same wait.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.analysis.timing.profile_rows import (
    BACKWARD,
    BLOCKED,
    LOADER_NEXT,
    LOADER_OPERATOR,
    TORCH,
    Cost,
    Timings,
    duration,
    stalls,
    timings,
)
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import CONFIDENCES, Confidence
from torchmedic.probe.schema.waste import DataWait, LineCost, Respawns
from torchmedic.rules.rule import rule
from torchmedic.rules.speed import _data_waits, _waste
from torchmedic.rules.speed._traces import input_bound_in_trace

MIN_SHARE = 0.25
MIN_SHARE_OF_A_LINE = 0.15
MOSTLY_ASLEEP = 0.4  # of the loading time on a core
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


class Wait(NamedTuple):
    table: Timings
    cost: Cost
    confidence: Confidence = "confirmed"
    note: str = ""


@rule("input-bound", outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    # The probe also tells a busy machine and a worker's start from a slow loader. A trace adds
    # only whether a device was idle.
    judged = [*evidence.of(DataWait), *evidence.of(Respawns)]
    on_cpu = any(not fact.span.on_device for fact in judged)
    traced = () if on_cpu else input_bound_in_trace(evidence)
    sources = _live(evidence), traced, _profiled(evidence)
    yield from _waste.first_of(evidence, "input-bound", *sources)


def _live(evidence: Evidence) -> Iterator[Claim]:
    facts = _data_waits.starved(evidence)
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
        title=f"{_waste.share_of(fact):.0%} of {_waste.whole(span)} is spent waiting for data"
        + (f", most of it for {where}" if where and 2 * top.seconds > sampled else ""),
        explanation=[
            f"The wait is {_waste.of_run(fact)}: {duration(fact.seconds / span.batches)} a batch.",
            f"The loader has {workers}, and a worker takes "
            f"{duration(loader.seconds / max(loader.batches, 1))} to make a batch."
            if loader.workers
            else "The loader has no workers, so loading and training take turns.",
            "The device may be working off its queue for part of the wait."
            if span.on_device
            else "",
        ],
        fix=[_cheaper(fact, top), _more_workers(fact)],
        severity="warning",
        confidence="likely" if span.on_device else "confirmed",
        at=top.frame or loader.built or fact.loop,
        label=_part(top, sampled) if top.frame else "this loader",
        related=[
            place(top.entry, "called from here"),
            place(loader.built, f"built with {workers if loader.workers else 'no workers'}")
            or place(fact.loop, "the job waits here"),
            *(place(line.frame, _part(line, sampled)) for line in lines[1:3]),
        ],
        share=_waste.share_of(fact),
        ranks=_waste.at_fault(facts),
    )


def _callee(line: LineCost) -> str:
    package, _, function = line.name.partition(":")
    return f"`{function}` of {package}" if function else ""


def _part(line: LineCost, sampled: float) -> str:
    callee = f", mostly in {_callee(line)}" if line.name else ""
    return f"{line.seconds / sampled:.0%} of the loading time{callee}"


def _cheaper(fact: DataWait, line: LineCost) -> str:
    if fact.computing() < MOSTLY_ASLEEP:
        return (
            "Loading mostly waits, as for a disk or a server. Cache the samples locally, or "
            "fetch many at once."
        )
    if line.frame:
        return "Make that line cheaper: do its work once, ahead of time, or on whole arrays."
    if line.name.startswith("torch:"):
        return "For tensors that are in memory, slice whole batches: `x[order[i : i + size]]`."
    return _waste.CHEAPER_SAMPLES


def _more_workers(fact: DataWait) -> str:
    loader, needed = fact.loaders[0], fact.workers_needed()
    if needed <= loader.workers:
        cores = wording.count(fact.span.cores, "core")
        return f"More workers would not help: this process has {cores}."
    setting = _waste.option(f"num_workers={needed}", loader.built)
    split = " Split the stream between them, or each deals all of it." * loader.iterable
    return f"Or load more in parallel: try {setting}.{split}"


def _profiled(evidence: Evidence) -> Iterator[Claim]:
    tables = timings(evidence, "functions", "operators", "phases")
    waits = [wait for wait in map(_wait, tables) if wait and wait.cost.share >= MIN_SHARE]
    if waits:
        # An operator table leaves out the time in Python, so the longest profile is the truest.
        yield _starved(max(waits, key=lambda wait: wait.table.seconds), waits, tables)


def _wait(table: Timings) -> Wait | None:
    if table.profile.of == "phases":
        return _phase_wait(table)
    if table.profile.section:  # Lightning's sections are compared as phases
        return None
    fetching = table.outermost(LOADER_NEXT) or table.added(LOADER_OPERATOR)
    if fetching := fetching or table.outermost(LIGHTNING_OPERATOR):
        return Wait(table, fetching)
    if not table.matching(TORCH):
        return None
    blocked, decoding = table.added(BLOCKED), table.added(DECODING)
    if decoding.seconds > blocked.seconds:
        note = "Samples are read and decoded in the training process itself."
        return Wait(table, decoding, "likely", note)
    if not blocked:
        return None
    trains = table.matching(WITH_WORKERS) or table.matching(BACKWARD)
    note = f"`{blocked.rows[0].name}` is where a DataLoader waits for its workers."
    return Wait(table, blocked, "likely" if trains else "possible", note)


def _phase_wait(table: Timings) -> Wait | None:
    fetching, training = table.outermost(FETCH_PHASE), table.outermost(TRAIN_PHASE)
    training = training or table.added(OLD_TRAIN_PHASES)
    if not fetching or not (training or table.profile.seconds):
        return None
    if not training:
        return Wait(table, fetching)
    # The total also holds start-up and validation; the loop is these two.
    loop = fetching.seconds + training.seconds
    share = fetching.seconds / loop if loop else 0.0
    note = (
        f"Fetching batches takes {duration(fetching.seconds)}; training on them takes "
        f"{duration(training.seconds)}."
    )
    return Wait(table, Cost(fetching.rows, fetching.seconds, fetching.calls, share), note=note)


def _starved(wait: Wait, waits: list[Wait], tables: list[Timings]) -> Claim:
    table, cost = wait.table, wait.cost
    phases = table.profile.of == "phases"
    whole = "the training loop" if phases and wait.note else table.whole
    # bottleneck lists only the slowest calls, one to a row.
    long = stalls([row for other in waits for row in other.table.matching(LOADER_OPERATOR)])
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
        fix=_advice(wait, tables),
        severity="warning",
        confidence=confidence,
        share=cost.share,
        quotes=cost.quotes,
    )


def _advice(wait: Wait, tables: list[Timings]) -> list[str]:
    run = [table for table in tables if table.profile.section] or [wait.table]
    if any(table.matching(WITH_WORKERS) or table.added(BLOCKED).share > 0.5 for table in run):
        return [
            _waste.MORE_WORKERS,
            f"{_waste.CHEAPER_SAMPLES} One profile with `num_workers=0` shows what is dear.",
        ]
    if any(table.matching(f"{IN_PROCESS}|{DECODING}") for table in run):
        needed = wait.cost.share / max(1 - wait.cost.share, 0.01)
        return [_waste.first_workers(needed), _waste.CHEAPER_SAMPLES]
    return ["Raise the loader's `num_workers` if cores are free.", _waste.CHEAPER_SAMPLES]
