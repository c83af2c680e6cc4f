"""Puts the measurements of one trace together as facts."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from torchmedic.model.traces import Caller, Launches, ProfilerTrace, TraceStep
from torchmedic.probe.schema.profile import PHASES, Time, Timing
from torchmedic.sources.trace import costs
from torchmedic.sources.trace.compiles import find_compiles
from torchmedic.sources.trace.gpu import GpuActivity
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import Role, Work
from torchmedic.sources.trace.span_arrays import Span, SpanUnion, divided
from torchmedic.sources.trace.steps import Steps
from torchmedic.sources.trace.waits import find_waits

GPU_SHARES = ("compute", "data", "communication", "copies", "idle")
# Generous guesses at the microseconds that recording one event costs the host. They only raise
# the bar for a warning, and are never shown as a measurement.
OPERATOR_COST, STACK_COST, FUNCTION_COST, RUNTIME_COST = 3.0, 20.0, 1.0, 2.0


def measure(
    host: HostActivity, gpu: GpuActivity | None, steps: Steps, device: str
) -> tuple[Timing, ProfilerTrace] | None:
    """Returns the trace's timing facts, or None if its steps took no time."""
    edges = gpu.edges(steps.marks) if gpu else steps.marks
    window, spans, count = (edges[0], edges[-1]), list(pairwise(edges)), len(steps.numbers)
    seconds = (window[1] - window[0]) / 1e6
    if seconds <= 0:
        return None
    if gpu:
        parts = divided(gpu.layers(), "idle", spans)
        shown = list(GPU_SHARES)
        spent = costs.Costs(host, costs.gpu_items(gpu, Work, window), count)
    else:
        parts = divided(host.phases(), "other", spans)
        shown = [name for name in PHASES if name == "data" or any(part[name] for part in parts)]
        spent = costs.Costs(host, costs.host_items(host, window), count)
    parts = [{name: part[name] for name in shown} for part in parts]
    time = Time(
        step_seconds=seconds / count,
        shares={name: sum(part[name] for part in parts) / seconds for name in shown},
        steps=count if steps.marked else None,
        device=device,
        gpu=gpu.breakdown(window) if gpu else {},
        lines=spent.lines(),
        modules=spent.modules(),
        kernels=spent.kernels(),
    )
    blocked, waits = find_waits(gpu, steps) if gpu else ([0.0] * count, ())
    starved = gpu.starved if gpu else SpanUnion()
    loader, loader_caller = _loader(host)
    collectives = [*costs.host_collectives(host, window)]
    collectives += costs.gpu_items(gpu, [Work.COMMUNICATION], window) if gpu else ()
    traced = ProfilerTrace(
        steps=tuple(
            TraceStep(
                number=number,
                seconds=(span[1] - span[0]) / 1e6,
                parts=part,
                fetching=host.loading.within(*on_host) / 1e6,
                blocked=waited,
                starved=starved.within(*span) / 1e6,
                compiling=host.compiling.within(*on_host) / 1e6,
            )
            for number, span, on_host, part, waited in zip(
                steps.numbers, spans, steps.spans, parts, blocked, strict=True
            )
        ),
        marked=steps.marked,
        on_gpu=gpu is not None,
        overhead=_overhead(host, [(steps.marks[0], steps.marks[-1])]) / count,
        loader_overhead=_overhead(host, list(host.loading)) / count,
        loader=loader,
        loader_caller=loader_caller,
        waits=waits,
        launches=costs.launches(gpu, spent, window, count) if gpu else Launches(),
        collectives=costs.Costs(host, collectives, count).operators(),
        compiles=find_compiles(host, steps),
    )
    return Timing(time=time, by_step=tuple(parts)), traced


def _loader(host: HostActivity) -> tuple[str, Caller | None]:
    """Returns the slowest loader span and its caller. PyTorch's own wins: it shows the workers."""
    track, names = host.main.roles[Role.LOADER], host.tables.names
    lengths: Counter[int] = Counter()
    for start, end, name in track:
        lengths[name] += round(end - start)
    if not lengths:
        return "", None
    slowest = max(lengths, key=lambda name: lengths[name] * (1 + ("DataLoader)" in names[name])))
    return names[slowest], host.caller_at(host.main, track.starts[track.tags.index(slowest)])


def _overhead(host: HostActivity, spans: list[Span]) -> float:
    """Estimates the profiler's cost within the spans, by their share of the operators."""
    tables = host.tables
    operators = sum(len(thread.operators) for thread in host.threads)
    measured = sum(thread.operators.count(*span) for thread in host.working for span in spans)
    total = (
        operators * OPERATOR_COST
        + tables.stacks * STACK_COST
        + tables.functions * FUNCTION_COST
        + tables.runtime_calls * RUNTIME_COST
    )
    return total * (measured / operators if operators else 1) / 1e6
