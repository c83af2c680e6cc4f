"""The job made no progress for a long time, and no deadlock is proven.

After `--hang-after` seconds without a batch, a step or a finished collective, torchmedic looks at
every process: its stack, its loader's workers, and the collective that it waits in. It names the
rank that the others wait for, and the line where that rank stands. The same finding comes from
Flight Recorder dumps, which show the absent rank but not what it was doing.

It is a warning when a process stands still: on a lock, a queue, a dead disk or server, or in
native code that holds the GIL. It is only a note when the process is busy (evaluating, saving,
compiling), waits for input or is in a debugger, and when the job went on afterwards. `--stop`
never ends such a job, since it may yet recover.

- In a loader's worker: a lock or a connection that was made before the fork is the usual cause.
  Open it in the worker, or pass `multiprocessing_context="spawn"`.
- On one rank while the others wait: they give up at the group's timeout. If the work is meant to
  take that long, share it among the ranks or raise `timeout=` in `init_process_group`.

In a profiler trace it is a note, for a GPU that is idle for 40% of the time in long pauses which
no other diagnosis explains.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import signals
from torchmedic.analysis.error_matches import ended_well
from torchmedic.analysis.hangs.blockers import find_blocker
from torchmedic.analysis.hangs.deadlocks import find_deadlock
from torchmedic.analysis.hangs.rank_locations import hang_consequences, own_errors
from torchmedic.analysis.hangs.timeouts import find_timeouts
from torchmedic.analysis.timing.rank_traces import TraceWaste, trace_wastes
from torchmedic.model.traces import ProfilerTrace
from torchmedic.model.units import duration
from torchmedic.rules import Claim, Evidence, claim, rule


@rule("stalled", refines=("preempted",), outcome="hung")
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    yield from _blocked(evidence)
    yield from map(_idle_gpu, trace_wastes(evidence, _idle_seconds))


def _blocked(evidence: Evidence) -> Iterator[Claim]:
    found = None if find_deadlock(evidence) else find_blocker(evidence)
    if found is None:
        return
    recovered = found.position.recovered or ended_well(evidence)
    if find_timeouts(evidence) and found.waiting and not recovered:
        return  # `collective-timeout` reports it
    is_over = recovered or _has_another_end(evidence)
    if is_over and found.may_recover and not found.waiting:
        return
    is_note = is_over or found.may_recover
    ends = [] if is_note else hang_consequences(evidence) + signals.scheduler_stops(evidence)
    yield claim(
        found.position,
        *ends,
        title=found.title(past=is_over),
        explanation=["The job went on afterwards."]
        if recovered
        else [*found.explanation, "It was still there when the job was stopped." * bool(ends)],
        fix=[] if recovered and found.may_recover else found.fix,
        severity="note" if is_note else "warning",
        confidence=found.confidence,
        at=found.frame,
        located=False,
        label=found.label,
        related=found.related,
        ranks=found.ranks,
        quotes=(),
    )


def _has_another_end(evidence: Evidence) -> bool:
    """Say whether the job ended by an error of its own, and not by Ctrl-C or a signal."""
    crashes = signals.exits_by(evidence, "SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")
    return bool(own_errors(evidence) or crashes) and not signals.interrupted(evidence)


def _idle_seconds(trace: ProfilerTrace) -> float:
    """Count the idle time only if the trace has long pauses, where "no fault found" misleads."""
    return trace.part("idle") if trace.complete and trace.paused else 0.0


def _idle_gpu(waste: TraceWaste) -> Claim:
    trace, brief = waste.trace, len(waste.trace.steps) == 1
    return claim(
        trace,
        title=f"the GPU is idle for {waste.share:.0%} of {'the trace' if brief else 'each step'}, "
        "and the cause is not known",
        explanation=[
            f"That is {duration(waste.seconds)} of {duration(trace.step_seconds)}. Waits for data, "
            "other ranks, compilation and launches do not account for it.",
            "This need not be a fault: start-up and a first step look the same." * brief,
            waste.source_sentence,
        ],
        fix=[
            "Trace several steps after a warm-up: `schedule(wait=5, warmup=2, active=5)`." * brief,
            "`torchmedic profile` on the job names the lines that take the host's time.",
        ],
        severity="note",
        ranks=waste.ranks,
    )
