"""Measures and describes the steps of a profiler trace, for the speed rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import median_low

from torchmedic.model.traces import Caller, ProfilerTrace, TraceStep


def sync_saving(trace: ProfilerTrace, step: TraceStep, overhead: float = 0.0) -> float:
    """Return what a step would save without its waits: the busier of host and GPU remains."""
    uploads = bool(trace.waits) and trace.waits[0].kind == "upload"
    spare = step.parts["idle"] + step.parts["copies"] * uploads - step.compiling - overhead
    return max(min(step.blocked, spare), 0.0)


def median_share(steps: Iterable[TraceStep], seconds: Callable[[TraceStep], float]) -> float:
    """Return the median share of a step, so that a slow first step does not count."""
    return median_low([seconds(step) / step.seconds for step in steps if step.seconds] or [0.0])


def in_function(caller: Caller | None) -> str:
    """Name the caller's function, if the trace does not know its line."""
    if caller is None or caller.line_is == "call":
        return ""
    function = caller.frame.function
    return f" in {caller.frame.file}" if function == "<module>" else f" in `{function}`"


def count_text(value: float) -> str:
    """Format a count per step, which need not be whole."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")
