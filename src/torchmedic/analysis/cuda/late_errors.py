"""Pairs a failed kernel with the later call in which CUDA reported it."""

from __future__ import annotations

import functools
import re

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised

# What a call says once an earlier kernel has broken the context.
LATE_ERROR = (
    r"device-side assert triggered|CUBLAS_STATUS_|CUDNN_STATUS_|cuDNN error|cudaErrorAssert"
    r"|(?:CUDA|HIP) error|cuda runtime error|failed to synchronize|cublas runtime error"
    r"|[Uu]nable to find (?:an engine|a valid cuDNN)"
)
REPORTED_LATE = "CUDA reports errors late, so the line that raised may not be the one at fault."


def late_error_of(evidence: Evidence, fault: Fact) -> Raised | None:
    """Find the exception in which a failed kernel surfaced, on the same rank if that is known."""
    best = _best_by_rank(evidence)
    ranks = set(fault.origin.ranks)
    errors = [best[rank] for rank in (*fault.origin.ranks, None) if rank in best]

    def fit(raised: Raised) -> tuple[bool, bool, bool]:
        same_rank = bool(ranks.intersection(raised.origin.ranks))
        return raised.own_frame is not None, same_rank, raised.cause is None

    return max(errors, key=fit, default=None)


@functools.lru_cache(maxsize=1)  # asked for each rank
def _best_by_rank(evidence: Evidence) -> dict[int | None, Raised]:
    """Pick the most informative late error for each rank, and under None for all ranks."""
    errors = [
        raised for raised, _ in evidence.errors(LATE_ERROR) if "out of memory" not in raised.text
    ]
    best: dict[int | None, Raised] = {}
    for raised in sorted(errors, key=lambda each: (not each.own_frame, each.cause is not None)):
        for rank in (*raised.origin.ranks, None):
            best.setdefault(rank, raised)
    return best


def late_error_note(raised: Raised | None) -> str:
    """Say why the exception and its line are not the cause."""
    if raised is None:
        return ""
    status = re.search(r"(CUBLAS|CUDNN)_STATUS_\w+", raised.text)
    if status is None:
        return REPORTED_LATE
    library = "cuBLAS" if status[1] == "CUBLAS" else "cuDNN"
    return f"{status[0]} is only a consequence: {library} is not at fault. {REPORTED_LATE}"
