"""Summarises each loss curve as its level at the start and at the end."""

from __future__ import annotations

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Loss
from torchmedic.model.grouping import grouped
from torchmedic.model.loss_levels import levels
from torchmedic.probe.schema.curves import Curve

MAX_TERMS = 2  # where no total was logged, as in a GAN


def losses_of(evidence: Evidence) -> tuple[Loss, ...]:
    """One for each model or logged run of the last attempt that has any, and its evaluation."""
    curves = [curve for curve in evidence.of(Curve) if curve.points[1:]]
    curves = [curve for curve in curves if not curve.name] or curves  # the probe saw every step
    last = max((curve.origin.attempt for curve in curves), default=0)
    curves = [curve for curve in curves if curve.origin.attempt == last]
    curves.sort(key=lambda c: (c.origin.model or 0, 0 if c.name else c.origin.rank or 0))
    shown = []
    for own in grouped(curves, lambda curve: (curve.origin.model, curve.run)).values():
        totals = [curve for curve in own if not (curve.evaluation or curve.is_term)]
        shown += totals[:1] or [curve for curve in own if curve.is_term][:MAX_TERMS]
        shown += [curve for curve in own if curve.evaluation][:1]
    return tuple(map(_summary, shown))


def _summary(curve: Curve) -> Loss:
    first, last = levels(curve)
    return Loss(
        first=first,
        last=last,
        first_step=curve.points[0].step,
        last_step=curve.last_step or curve.points[-1].step,
        unit=curve.unit,
        name=curve.name,
        passes=1 if curve.name else curve.passes,
        evaluation=curve.evaluation,
        model=curve.origin.model,
        run=curve.run,
    )
