"""Finds a GPU kernel's failed assertion, which is printed above the exception that it caused."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchmedic.analysis.claims import Claim, claim, quote_at
from torchmedic.analysis.cuda.late_errors import late_error_note, late_error_of
from torchmedic.analysis.error_matches import anchored, line_matches
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.model.findings import Confidence
from torchmedic.probe.schema.errors import Raised

ANCHORS = ("] Assertion ", "Device-side assertion `")  # CUDA's and ROCm's
TO_SEE_VALUES = "To see the value and its sample, run it under `torchmedic run --replay`."


class Assertion(NamedTuple):
    line: Line
    check: str  # "t >= 0 && t < n_classes"
    late_error: Raised | None

    def claim(
        self,
        title: str,
        explanation: Iterable[str],
        fix: Iterable[str],
        confidence: Confidence = "confirmed",
    ) -> Claim:
        return claim(
            self.line,
            title=title,
            explanation=[*explanation, late_error_note(self.late_error)],
            fix=fix,
            confidence=confidence,
            at=self.late_error.own_frame if self.late_error else None,
            step=self.late_error.origin.step if self.late_error else None,
            quotes=[quote_at(self.line, f"Assertion `{self.check}` failed")],
        )


def _is_measured(evidence: Evidence, check: str) -> bool:
    """Say whether the probe has found the bad values themselves, which says more."""
    contexts = (raised.context for raised in evidence.failures() if raised.context)
    kinds = {each.out_of_range.kind for each in contexts if each.out_of_range}
    return "label" in kinds if "n_classes" in check else bool(kinds - {"label"})


def assertions(evidence: Evidence, checks: str) -> Iterator[Assertion]:
    """Find the assertions whose condition matches `checks`, one for each set of ranks."""
    condition = rf"[^`\n]{{0,200}}?(?:{checks})[^`\n]{{0,200}}"
    # Markdown swallows the backticks.
    pattern = rf"(?:(?:\] |^)A|Device-side a)ssertion `?(?P<check>{condition})(?<!')[`']? failed"
    reported = set()
    is_measured = functools.cache(functools.partial(_is_measured, evidence))
    for error in line_matches(evidence, *anchored(("ssertion ",), pattern)):
        line = error.fact
        if is_measured(error.match["check"]):
            continue
        if isinstance(line, Line) and line.origin.ranks not in reported:
            reported.add(line.origin.ranks)
            yield Assertion(line, error.match["check"], late_error_of(evidence, line))
