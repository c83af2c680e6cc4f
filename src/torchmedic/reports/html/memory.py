"""Draws what holds the memory: at the peak, over time, by rank and by line."""

from __future__ import annotations

from collections.abc import Mapping

from markupsafe import Markup

from torchmedic.model import units
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.usage import Memory, MemoryTimeline
from torchmedic.reports import usage
from torchmedic.reports.html import plots
from torchmedic.reports.html.bars import Segment, StackedBar, segments
from torchmedic.reports.html.palette import VERMILION, colours, faded
from torchmedic.reports.html.plots import Plots
from torchmedic.reports.html.templating import render

MAX_ROWS = 40
MAX_BARS = 16
MAX_STEP_RULES = 50
# What stays from step to step lies at the bottom, so that what comes and goes has a level floor.
STACKING = ("parameters", "optimizer", "gradients", "inputs", "activations")


def section(diagnosis: Diagnosis, evidence: Evidence, charts: Plots) -> Markup:
    memory = diagnosis.memory
    if memory is None:
        return Markup()
    own = (memory.device, memory.peak_bytes)
    timelines = (
        each
        for each in evidence.of(MemoryTimeline)
        if (each.memory.device, each.memory.peak_bytes) == own and len(each.moments) > 1
    )
    timeline = max(timelines, key=lambda each: each.origin.rank == memory.rank, default=None)
    sizes = timeline.sizes if timeline else {}
    return render(
        "memory.html",
        memory=memory,
        usage=usage,
        categories=_segments(memory.at_peak),
        chart=timeline and _timeline(timeline, charts),
        steps=timeline and 0 < len(timeline.step_starts) <= MAX_STEP_RULES,
        layers=[name for name in _stacked(sizes) if any(sizes[name])],
        ranks=_bars(memory),
        largest=memory.largest[:MAX_ROWS],
        colours=colours([*sizes, *memory.at_peak, *(held.category for held in memory.largest)]),
    )


def _stacked(categories: Mapping[str, object]) -> list[str]:
    return sorted(categories, key=lambda name: (*STACKING, name).index(name))


def _segments(at_peak: Mapping[str, int]) -> list[Segment]:
    parts = {name: at_peak[name] for name in _stacked(at_peak)}
    return segments(parts, lambda held: units.size(int(held)))


def _bars(memory: Memory) -> list[StackedBar]:
    groups = usage.alike_memories(memory.ranks)[:MAX_BARS]
    fullest = max((group[0].peak_bytes for group in groups), default=0) or 1
    return [
        StackedBar(
            usage.named(group, memory.device != "cpu"),
            group[0].peak_bytes / fullest,
            units.size(group[0].peak_bytes),
            _segments(group[0].at_peak),
        )
        for group in groups
    ]


def _timeline(timeline: MemoryTimeline, charts: Plots) -> Markup:
    sizes = {name: timeline.sizes[name] for name in _stacked(timeline.sizes)}
    totals = [sum(column) for column in zip(*sizes.values(), strict=False)][: len(timeline.moments)]
    if not any(totals):
        return Markup()
    unit, scale = units.size_unit(max(totals))
    span = timeline.moments[-1] - timeline.moments[0]
    time_unit, tick = units.time_unit(span / 5) if timeline.timed else ("", 1.0)
    moments = [round(moment / tick, 6) for moment in timeline.moments]
    shown = {name: colour for name, colour in colours(sizes).items() if any(sizes[name])}
    traces, floor = [], [0] * len(totals)
    # Stacked here: plotly would sort and merge the points that share a moment, and lose the peak.
    for name, colour in shown.items():
        floor = [below + held for below, held in zip(floor, sizes[name], strict=False)]
        trace = {
            "name": plots.label(name.replace("_", " ")),
            "x": moments,
            "y": [round(top / scale, 3) for top in floor],
            "customdata": [round(held / scale, 3) for held in sizes[name]],
            "mode": "lines",
            "line": {"width": 0, "color": colour, "shape": "hv", "simplify": False},
            "fill": "tonexty",
            "fillcolor": faded(colour, 0.88),
            "hovertemplate": f"%{{customdata:.4~g}} {unit}",
        }
        traces.append(trace)
    peak = moments[totals.index(max(totals))]
    starts = timeline.step_starts if len(timeline.step_starts) <= MAX_STEP_RULES else ()
    leftwards = peak > (moments[0] + moments[-1]) / 2
    layout = {
        "xaxis": plots.x_axis(
            f"time ({time_unit})" if timeline.timed else "allocations and frees, in order",
            range=[moments[0], moments[-1]],
            exponentformat="none",
        ),
        "yaxis": plots.axis(unit, range=[0, 1.04 * max(totals) / scale], fixedrange=True, nticks=7),
        "legend": {"traceorder": "reversed"},
        "shapes": [
            *(plots.rule_at(start / tick, plots.RULE) for start in starts),
            plots.rule_at(peak, VERMILION, "dash", 1.5),
        ],
        "annotations": [plots.flag(peak, f"peak {units.size(max(totals))}", VERMILION, leftwards)],
    }
    return charts.add("the memory over time, by category", traces, layout, 330)
