"""Samples hold NaN or infinite values, which `check` finds before they reach the loss."""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import bad_samples, error_context
from torchmedic.analysis.claims import Claim
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.numerics import NonFinite

KINDS = ("non-finite",)


def non_finite_samples(evidence: Evidence) -> Iterator[Claim]:
    struck = any(spot.flaw.struck for spot in bad_samples.spots(evidence, KINDS))
    yield from bad_samples.with_scan(evidence, KINDS, _scanned, (), evidence.of(NonFinite) * struck)


def _scanned(spot: bad_samples.Spot) -> bad_samples.Told:
    flaw = spot.flaw
    values = wording.listed("NaN" if each == "nan" else each for each in flaw.values)
    if flaw.computed:
        title = f"{spot.subject('gives', 'give')} {values}{spot.in_field} on its way to the model"
        fix = "Look at these samples' values, and at the loop's `log`, root or division on them."
    else:
        title = f"{spot.subject('holds', 'hold')} {values}{spot.in_field}"
        fix = (
            "If the source has gaps, fill them in or drop those samples. If not, look for a"
            " division by 0 where the sample is made, such as by the spread of a constant signal."
        )
    return bad_samples.Told(
        title,
        [
            spot.extent() or bad_samples.made_later(spot),
            "Nothing on the way removes it, and one such batch is enough to spoil the weights."
            if any(fact.trained for fact in spot.facts) and not flaw.guard
            else "",
        ],
        [fix, "Do not hide it with `nan_to_num` before you know where it comes from."],
        [error_context.data_place(spot.scene)],
    )
