"""One rank was alive and busy with work of its own while the others waited for it.

A rank that is slower in every step slows down all of them: its data is on slower storage, its
samples are larger, or it does work that the others skip. `torchmedic run` samples each rank's
stack, and names the rank and the line when they add 30% or more to the usual step. An occasional
save or evaluation is not counted, nor is time that a busy machine takes away. With GPUs only
data loading is compared, because a host may wait for its device on any line. Given the
profiler traces of several ranks, `explain` names one that adds 15% or more to the usual step.

A rank can also be busy for so long that the others time out. Typical work that only rank 0 does:
preparing a dataset, evaluating, saving a large checkpoint.

Share the work between the ranks, or do it in a job of its own before training. This is the one
fault where a longer `timeout=` in `init_process_group` is a fair fix, if the work must stay
where it is. Ranks that have different amounts of data look the same, and need equal shares.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.hangs.timeouts import Timeouts, find_timeouts
from torchmedic.analysis.ranks import ranks_of, who
from torchmedic.analysis.timing import stragglers
from torchmedic.analysis.timing.rank_traces import caller_frame, jobs
from torchmedic.model import wording
from torchmedic.model.collectives import ProgressBarAdvanced
from torchmedic.model.units import duration, rough_duration
from torchmedic.rules import Claim, Effect, Evidence, claim, place, rule

# Context managers that hold the other ranks back while the first one works.
RANK_ZERO_FIRST = (
    *("main_process_first", "local_main_process_first", "_goes_first"),
    *("rank_zero_first", "torch_distributed_zero_first", "zero_first"),
)
EVEN_DATA = (
    "Find what is different about its data: slower storage, or larger samples. Even out the "
    "shares, or hide the wait with more `num_workers`."
)
SHARE_WORK = (
    "If only this rank does that work, do it less often or share it. If all do, compare their "
    "inputs' sizes and their machines."
)
# A trace's parts of a step: what to call each, and what to do if a rank has too much of it.
PARTS = {
    "data": ("waiting for data", EVEN_DATA),
    "compute": (
        "computing on its GPU",
        "Give the ranks batches of equal cost, such as equal numbers of tokens. If they have "
        "them, look for throttling of that GPU with `nvidia-smi -q -d PERFORMANCE`.",
    ),
    "copies": ("copying", "Compare the size of its batches, and its GPU's PCIe link."),
    "idle": (
        "with its GPU idle",
        "Its host is behind. Look for work that only this rank does, such as logging, and for "
        "other processes on its cores.",
    ),
    "forward": ("in the forward pass", SHARE_WORK),
    "backward": ("in the backward pass", SHARE_WORK),
    "optimizer": ("in the optimizer", SHARE_WORK),
    "other": ("outside PyTorch's operators", SHARE_WORK),
}
LONGER_TIMEOUT = (
    "If the work must stay on one rank, raise `timeout=` in `init_process_group` to cover it."
)


@rule(
    "straggler",
    refines=("collective-timeout", "native-crash", "rank-killed"),
    leads_to=(Effect.ENDS_RANK,),
    follows=(Effect.ENDS_RANK,),
    outcome="hung",
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    yield from map(_from_live_run, stragglers.live_lags(evidence))
    yield from map(_from_traces, filter(None, map(stragglers.trace_lag, jobs(evidence))))
    timeouts = find_timeouts(evidence)
    if timeouts is None or 0 in timeouts.waiting:
        return
    if moving := evidence.of(ProgressBarAdvanced):
        yield _busy(
            timeouts,
            f"A progress bar went on from {moving[0].before} to {moving[0].after} of "
            f"{moving[0].total} at its usual pace during the timeout. Rank 0 usually draws it, so "
            "it was probably busy with work that the others do not share.",
            "Give all ranks the same number of batches, and split evaluation between them.",
            moving[0],
        )
    elif any(seen.calls(*RANK_ZERO_FIRST) for seen in timeouts.errors):
        yield _busy(
            timeouts,
            "The ranks wait here while rank 0 runs the block alone, and it did not finish in time.",
            "Prepare and cache the data in a single process before the job.",
        )


def _title(name: str, loading: bool, share: float) -> str:
    slow = "slow to load its data" if loading else "slow"
    return f"{name} is {slow}, and costs the other ranks {share:.0%} of each step"


def _from_live_run(lag: stragglers.LiveLag) -> Claim:
    slowest, others = lag.slow[0], wording.ranks(ranks_of(lag.others))
    name = wording.ranks(slowest.origin.ranks)
    loading = lag.line is not None and lag.line.doing == "loading"
    steps = stragglers.steps_of(slowest)
    return claim(
        *lag.slow,
        title=_title(name, loading, lag.extra / lag.step),
        explanation=[
            f"A step takes {duration(lag.step)}. {name.capitalize()} needs about "
            f"{duration(lag.extra)} more for its own work than {others}, which must wait for it: "
            f"{rough_duration(lag.extra * steps)} in the {steps:,} steps that were sampled.",
            f"Also slow: {wording.ranks(ranks_of(lag.slow[1:]))}." if lag.slow[1:] else "",
        ],
        fix=[
            EVEN_DATA
            if loading
            else "If only this rank runs that line, run it less often or share the work. If all "
            "do, compare their inputs' sizes and their machines."
        ],
        severity="warning",
        at=lag.line.frame if lag.line else None,
        label=f"{duration(lag.line_seconds)} a step on {name}, "
        f"{duration(lag.usual_line_seconds)} elsewhere",
        related=[place(lag.waiting.frame, "the others wait here") if lag.waiting else None],
        ranks=ranks_of(lag.slow),
        follows=(),
        outcome="degraded",
    )


def _from_traces(lag: stragglers.TraceLag) -> Claim:
    slowest, step = lag.slow[0], lag.slow[0].step_seconds
    name, others = wording.ranks(slowest.origin.ranks), wording.ranks(ranks_of(lag.others))
    doing, fix = PARTS[lag.part]
    loading, share = lag.part == "data", min(lag.seconds / step, 1.0)
    also = ranks_of(lag.slow[1:])
    return claim(
        *lag.slow,
        title=_title(name, loading, share),
        explanation=[
            f"{name.capitalize()} spends {duration(slowest.part(lag.part))} a step {doing}, "
            f"against {duration(stragglers.mean_part(lag.others, lag.part))} on {others}.",
            f"The others wait for it in collectives, where they spend "
            f"{duration(stragglers.mean_part(lag.others, 'communication'))} and it spends "
            f"{duration(slowest.part('communication'))}.",
            f"Also slow: {wording.ranks(also)}." if also else "",
            f"A fix saves at most {duration(lag.seconds)} of a {duration(step)} step.",
        ],
        fix=[fix],
        severity="warning",
        # The ranks' profilers do not start at the same moment, which one step cannot rule out.
        confidence="confirmed" if len(slowest.steps) > 1 else "possible",
        at=caller_frame(slowest.loader_caller) if loading else None,
        label="waits for the next batch",
        share=share,
        ranks=ranks_of(lag.slow),
        follows=(),
        outcome="degraded",
    )


def _busy(timeouts: Timeouts, why: str, fix: str, *also: ProgressBarAdvanced) -> Claim:
    return claim(
        *timeouts.cites,
        *also,
        title=f"{who(timeouts.waiting)} waited{timeouts.how_long} in {timeouts.what} while rank 0 "
        "was busy",
        explanation=[why],
        fix=[fix, LONGER_TIMEOUT],
        confidence="likely",
        at=timeouts.frame,
        located=False,
        label="waited here",
        ranks=[0],
        quotes=timeouts.quotes,
    )
