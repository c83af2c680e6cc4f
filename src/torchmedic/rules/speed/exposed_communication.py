"""Collectives run while nothing computes.

DDP and FSDP send one part of the gradients while they compute the next, so that communication
costs little. It is exposed when there is too much of it for the computation to hide, when the link
is slow, or when the code waits for each collective before it goes on.

This is found in profiler traces. A collective also lasts for as long as a rank waits in it for a
slower one, and one rank's trace cannot tell the two apart. Give `explain` the folder with every
rank's trace: only the time that even the last rank to arrive spends is then counted, and a rank
that is always last is reported as a `straggler`.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean, median_low

from torchmedic.analysis.timing.rank_traces import (
    MIN_TRACE_SECONDS,
    TraceWaste,
    common_steps,
    exposed_time,
    jobs,
)
from torchmedic.model import wording
from torchmedic.model.traces import ProfilerTrace
from torchmedic.model.units import duration
from torchmedic.rules import Claim, Evidence, claim, rule
from torchmedic.rules.speed._traces import count_text

MIN_SHARE = 0.2  # the last bucket of gradients can never be hidden
FIXES = (
    (
        ("all_to_all", "alltoall"),
        "Start each all-to-all early with `async_op=True`, and compute something else before "
        "waiting for it. Send it in bf16, and keep its group within one machine if you can.",
    ),
    (
        ("gather", "scatter"),
        "Prefetch the next shards (FSDP2's `set_modules_to_forward_prefetch`, FSDP1's "
        "`forward_prefetch`), send them in bf16, and shard only within a machine (a 2D mesh, or "
        "`HYBRID_SHARD`) if the model fits.",
    ),
    (
        ("send", "recv"),
        "Pipeline stages wait for each other: use more micro-batches, and even out the stages.",
    ),
    (
        ("broadcast",),
        "If these are DDP's buffers and they need not agree, pass `broadcast_buffers=False` "
        "(`forward_sync_buffers` where torch has deprecated that).",
    ),
)
REDUCE_LESS = (
    "Compute more for each exchange: raise the batch size, or accumulate gradients under "
    "`model.no_sync()` (with FSDP2, `model.set_requires_gradient_sync(False)`). If you reduce "
    "gradients yourself after `backward()`, let DDP overlap them."
)


@rule("exposed-communication", outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    every = jobs(evidence)
    found = filter(None, (_exposed_waste(job, len(every) > 1) for job in every))
    yield from map(_claim, sorted(found, key=lambda waste: -waste.share))


def _exposed_waste(job: list[ProfilerTrace], among_other_jobs: bool) -> TraceWaste | None:
    job = [trace for trace in job if trace.complete and not trace.gpu_unseen]
    if not job:
        return None
    # Any rank but the last to arrive also counts the time that it waits for the others.
    least = [min(steps, key=exposed_time) for steps in zip(*common_steps(job), strict=True)]
    usual = median_low(exposed_time(step) / step.seconds if step.seconds else 0.0 for step in least)
    seconds = fmean(map(exposed_time, least))
    trace = min(job, key=lambda trace: trace.part("communication"))
    if usual < MIN_SHARE or seconds < MIN_TRACE_SECONDS or not trace.collectives:
        return None
    return TraceWaste(trace, seconds, job, job, among_other_jobs)


def _claim(waste: TraceWaste) -> Claim:
    trace, slowest = waste.trace, waste.trace.collectives[0]
    listed = [
        f"`{row.name}` ({count_text(row.calls)} for {duration(row.seconds)})"
        for row in trace.collectives[:3]
    ]
    everyone = trace.world is not None and len(waste.job) >= trace.world > 1
    seen = wording.count(len(waste.job), "trace")
    name = slowest.name.lower()
    return claim(
        trace,
        title=f"{waste.share:.0%} of {waste.whole} is communication that no computation hides, "
        f"mostly `{slowest.name}`",
        explanation=[
            f"The collectives{' in a step' * trace.marked} are {wording.listed(listed)}.",
            f"Even the last of the {trace.world} ranks to arrive spends this long, so no slow "
            "rank explains it."
            if everyone
            else f"This includes any wait for a slower rank, which {seen} cannot rule out. Give "
            "`explain` the traces of all ranks.",
            f"This is from {trace.origin.source}." * waste.among_other_jobs,
            waste.saving,
        ],
        fix=[
            next((fix for words, fix in FIXES if any(word in name for word in words)), REDUCE_LESS),
            "Check the link: `NCCL_DEBUG=INFO` shows `NET/Socket` where NCCL found no fast one."
            if "nccl" in name
            else "Gloo sends a GPU's tensors through the host: use the `nccl` backend."
            if trace.on_gpu and "gloo" in name
            else "",
        ],
        severity="warning",
        confidence="possible" if len(trace.steps) < 2 else "confirmed" if everyone else "likely",
        share=waste.share,
        ranks=[],
        quotes=waste.quotes(slowest.name),
    )
