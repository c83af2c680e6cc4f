"""The GPU finishes each kernel before Python has launched the next.

Launching an operator costs the host some microseconds, however little work it holds. When most
kernels are shorter than that, the GPU idles between them and a faster GPU gains nothing.

- Give each kernel more work: a larger batch, or one batched operator in place of a Python loop.
- Launch fewer: `torch.compile` fuses small operators, and `fused=True` does so for an optimizer.
- Launch them all at once: CUDA graphs, as in `torch.compile(mode="reduce-overhead")`.

This is found in a profiler trace, from the pauses of under 0.5 ms that end with a kernel which had
only just been launched. Profiling slows the host and so widens those pauses, above all with
`with_stack=True`. An estimate of that is taken off before judging, but compare the trace's step
time with your usual one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from torchmedic.analysis.timing.rank_traces import TraceWaste, trace_wastes
from torchmedic.model import wording
from torchmedic.model.traces import ProfilerTrace, TraceStep
from torchmedic.model.units import duration
from torchmedic.rules import Claim, Evidence, claim, rule
from torchmedic.rules.speed._traces import count_text, median_share, sync_saving

MIN_SHARE = 0.3  # of the step as it would be without the profiler
MAX_OVERHEAD = 0.75  # of the pauses; beyond it, what is left is within the estimate's error
MIN_LAUNCHES = 100  # in a step; fewer take a millisecond or two
MAX_KERNEL_SECONDS = 50e-6  # the median; a launch takes the host a fraction of this
OPTIMIZER_SHARE = 0.25  # of the launches; a fused optimizer needs a handful


@rule("launch-bound", refines=("stalled",), outcome="degraded")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    yield from map(_claim, trace_wastes(evidence, _cost))


def _cost(trace: ProfilerTrace) -> float:
    launches = trace.launches
    short = launches.median_seconds <= MAX_KERNEL_SECONDS
    if not (trace.complete and short and launches.count >= MIN_LAUNCHES):
        return 0.0

    def unprofiled(step: TraceStep) -> TraceStep:
        starved = step.starved - sync_saving(trace, step) - trace.overhead
        return replace(step, starved=starved, seconds=max(step.seconds - trace.overhead, 0.0))

    starved = fmean(step.starved for step in trace.steps)
    usual = median_share(map(unprofiled, trace.steps), lambda step: step.starved)
    return starved if usual >= MIN_SHARE and trace.overhead <= MAX_OVERHEAD * starved else 0.0


def _claim(waste: TraceWaste) -> Claim:
    trace, launches = waste.trace, waste.trace.launches
    commonest = [f"`{row.name}` ({count_text(row.calls)})" for row in launches.commonest]
    return claim(
        trace,
        title=f"the GPU waits between {count_text(launches.count)} short kernels for "
        f"{waste.share:.0%} of {waste.whole}",
        explanation=[
            f"Half of them take {duration(launches.median_seconds)} or less, and the host cannot "
            f"launch them that fast. The GPU computes for {duration(trace.part('compute'))}"
            f"{waste.per_step}.",
            f"The commonest come from {wording.listed(commonest)}.",
            waste.source_sentence,
            f"{waste.saving} Profiling slows the host, so expect less.",
        ],
        fix=[
            f"The optimizer launches {launches.in_optimizer:.0%} of them: give it `fused=True` or "
            "`foreach=True`."
            if launches.in_optimizer >= OPTIMIZER_SHARE
            else "",
            "Raise the batch size, and replace Python loops over small tensors with batched "
            "operators.",
            '`torch.compile(model, mode="reduce-overhead")` fuses kernels and launches them as '
            "one CUDA graph.",
        ],
        severity="warning",
        confidence="likely" if trace.marked else "possible",
        share=waste.share,
        ranks=waste.ranks,
        quotes=waste.quotes(launches.commonest[0].name),
    )
