"""Draws where a step's time goes: by phase, step, rank, line, module and kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from markupsafe import Markup

from torchmedic.model import units
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.probe.schema.profile import Time, TimeSpent, Timing
from torchmedic.probe.schema.replicas import RankTiming
from torchmedic.reports import usage
from torchmedic.reports.html import plots
from torchmedic.reports.html.bars import StackedBar, segments
from torchmedic.reports.html.palette import colours
from torchmedic.reports.html.plots import Plots
from torchmedic.reports.html.step_time_chart import icicle
from torchmedic.reports.html.templating import render

MAX_ROWS = 40
MAX_STEPS = 200  # beyond that, the slowest of every few
MIN_STEPS = 3
MAX_SINGLE_RANKS = 8


def section(diagnosis: Diagnosis, evidence: Evidence, charts: Plots) -> Markup:
    blamed = {rank for finding in diagnosis.findings for rank in finding.ranks}
    time = diagnosis.time
    if time is None:
        return _rank_timings(diagnosis, evidence.of(RankTiming), blamed)
    timing = next((each for each in evidence.of(Timing) if each.origin.rank == time.rank), None)
    places = {(f.location.file, f.location.line) for f in diagnosis.findings if f.location}
    return render(
        "timing.html",
        time=time,
        usage=usage,
        phases=segments(time.shares, lambda share: units.time(share * time.step_seconds)),
        chart=timing and _steps(timing.by_step, list(time.shares), charts),
        colours=colours(time.shares),
        ranks=_bars(time.ranks, blamed),
        icicle=icicle(time, places),
        lines=_slowest(usage.by_line(time.lines)),
        modules=_slowest(usage.without_wrappers(time.modules)),
        kernels=_slowest(time.kernels),
    )


def _slowest(spent: Sequence[TimeSpent]) -> list[TimeSpent]:
    return sorted(spent, key=lambda each: -each.seconds)[:MAX_ROWS]


def _bars(ranks: Sequence[Time], blamed: set[int]) -> list[StackedBar]:
    few = len(ranks) <= MAX_SINGLE_RANKS
    groups = [[time] for time in ranks] if few else usage.alike_times(ranks)
    means = [usage.mean_time(group) for group in groups]
    longest = max((mean.step_seconds for mean in means), default=0.0) or 1.0
    return [
        StackedBar(
            usage.named(group),
            mean.step_seconds / longest,
            units.time(mean.step_seconds),
            segments({n: s * mean.step_seconds for n, s in mean.shares.items()}, units.time),
            blamed=all(time.rank in blamed for time in group),
        )
        for group, mean in zip(groups, means, strict=True)
    ]


def _rank_timings(diagnosis: Diagnosis, timings: Sequence[RankTiming], blamed: set[int]) -> Markup:
    """Draws each rank's sampled step time, if there is a straggler."""
    if not any(finding.code == "straggler" for finding in diagnosis.findings):
        return Markup()
    times = {}
    for timing in sorted(timings, key=lambda each: each.stack_samples):  # the longest launch wins
        kinds = ("working", "loading", "waiting")
        spent = {kind: sum(getattr(each, kind) for each in timing.windows) for kind in kinds}
        total, steps = sum(spent.values()), sum(each.steps for each in timing.windows)
        if total and steps and (rank := timing.origin.rank) is not None:
            shares = {activity: seconds / total for activity, seconds in spent.items()}
            times[rank] = Time(step_seconds=total / steps, shares=shares, rank=rank)
    bars = _bars([times[rank] for rank in sorted(times)], blamed)
    return render("timing.html", time=None, ranks=bars) if len(bars) > 1 else Markup()


def _steps(by_step: Sequence[dict[str, float]], phases: list[str], charts: Plots) -> Markup:
    if len(by_step) < MIN_STEPS:
        return Markup()
    totals = [sum(step.values()) for step in by_step]
    stride = math.ceil(len(totals) / MAX_STEPS)
    shown = [
        max(range(start, min(start + stride, len(totals))), key=totals.__getitem__)
        for start in range(0, len(totals), stride)
    ]
    unit, scale = units.time_unit(max(totals))
    traces = [
        {
            "type": "bar",
            "name": plots.label(phase.replace("_", " ")),
            "x": [at - at % stride + 1 for at in shown],
            "y": [round(by_step[at].get(phase, 0.0) / scale, 4) for at in shown],
            "marker": {"color": colour, "line": {"width": 0}},
            "hovertemplate": f"%{{y:.3g}} {unit}",
        }
        for phase, colour in colours(phases).items()
        if any(step.get(phase) for step in by_step)
    ]
    title = "measured step" + (f" (the slowest of every {stride:,})" if stride > 1 else "")
    layout = {
        "barmode": "stack",
        "bargap": 0.45 if len(shown) < 30 else 0.15,
        "xaxis": plots.x_axis(title, showspikes=False, dtick=1 if len(shown) <= 20 else None),
        "yaxis": plots.axis(unit, nticks=6, fixedrange=True),
    }
    return charts.add("each step's time by phase", traces, layout, 240)
