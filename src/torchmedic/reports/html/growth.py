"""Draws the memory use that `run` recorded, for a job that leaked or ran out of memory."""

from __future__ import annotations

from markupsafe import Markup

from torchmedic.model import units
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.probe.schema.memory import HOST, GrowingVariable, MemoryUse
from torchmedic.reports.html import plots
from torchmedic.reports.html.bars import segments
from torchmedic.reports.html.palette import BLUE, VERMILION, faded
from torchmedic.reports.html.plots import Plots
from torchmedic.reports.html.templating import render

CODES = ("memory-leak", "host-out-of-memory", "gpu-out-of-memory")
MIN_READINGS = 3
MAX_LIMIT_RATIO = 3  # a limit of more than this many times the use would flatten the line


def section(diagnosis: Diagnosis, evidence: Evidence, charts: Plots) -> Markup:
    finding = next((each for each in diagnosis.findings if each.code in CODES), None)
    if finding is None or diagnosis.memory:
        return Markup()
    largest = max(evidence.of(GrowingVariable), key=lambda growth: growth.bytes, default=None)
    on_host = finding.code == "host-out-of-memory" or (
        finding.code == "memory-leak" and (largest is None or largest.device == HOST)
    )
    use = max(
        (each for each in evidence.of(MemoryUse) if (each.device == HOST) == on_host),
        key=lambda each: (each.origin.rank in finding.ranks, each.used),
        default=None,
    )
    if use is None or not use.used:
        return Markup()
    breakdown, chart = use.breakdown, _history(use, charts)
    if not (chart or breakdown):
        return Markup()
    held = {}
    if breakdown:
        held = {name: getattr(breakdown, name) for name in ("parameters", "optimizer", "gradients")}
        held["variables"] = sum(variable.bytes for variable in breakdown.variables)
    return render(
        "growth.html",
        use=use,
        chart=chart,
        breakdown=breakdown,
        held=segments(held, lambda count: units.size(int(count))),
        total=sum(held.values()),
    )


def _history(use: MemoryUse, charts: Plots) -> Markup:
    readings = sorted(dict(use.history).items())
    if len(readings) < MIN_READINGS:
        return Markup()
    peak = max(used for _, used in readings)
    unit, scale = units.size_unit(peak)
    trace = {
        "x": [step for step, _ in readings],
        "y": [round(used / scale, 3) for _, used in readings],
        "mode": "lines+markers",
        "line": {"color": BLUE, "width": 1.6},
        "marker": {"size": 5},
        "fill": "tozeroy",
        "fillcolor": faded(BLUE, 0.12),
        "hovertemplate": f"%{{y:.4~g}} {unit}<extra></extra>",
    }
    layout: plots.Spec = {
        "xaxis": plots.step_axis(readings[0][0], readings[-1][0]),
        "yaxis": plots.axis(unit, rangemode="tozero", nticks=6),
    }
    if use.room and 0 < use.room.limit < MAX_LIMIT_RATIO * peak:
        height = use.room.limit / scale
        across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": height, "y1": height}
        layout["shapes"] = [{**across, "line": {"color": VERMILION, "width": 1.5, "dash": "dash"}}]
        words = plots.flag(0, f"limit {units.size(use.room.limit)}", VERMILION, False)
        layout["annotations"] = [{**words, "xref": "paper", "yref": "y", "y": height}]
    return charts.add("the memory in use, by step", [trace], layout, 260)
