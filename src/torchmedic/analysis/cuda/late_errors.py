"""CUDA reports a kernel's failure late, in some other call. These helpers pair the two."""

from __future__ import annotations

import functools
import re

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised

# What a call says once an earlier kernel has broken the context.
ECHO = (
    r"device-side assert triggered|CUBLAS_STATUS_|CUDNN_STATUS_|cuDNN error|cudaErrorAssert"
    r"|(?:CUDA|HIP) error|cuda runtime error|failed to synchronize|cublas runtime error"
    r"|[Uu]nable to find (?:an engine|a valid cuDNN)"
)
LATE = "CUDA reports errors late, so the line that raised may not be the one at fault."


def echo_of(evidence: Evidence, fault: Fact) -> Raised | None:
    """The exception in which a failed kernel surfaced, on the same rank if that shows."""
    best = _best_echoes(evidence)
    ranks = set(fault.origin.ranks)
    echoes = [best[rank] for rank in (*fault.origin.ranks, None) if rank in best]

    def fit(raised: Raised) -> tuple[bool, bool, bool]:
        same_rank = bool(ranks.intersection(raised.origin.ranks))
        return raised.own_frame is not None, same_rank, raised.cause is None

    return max(echoes, key=fit, default=None)


@functools.lru_cache(maxsize=1)  # asked for each rank
def _best_echoes(evidence: Evidence) -> dict[int | None, Raised]:
    """For each rank, and under None for all."""
    echoes = [raised for raised, _ in evidence.errors(ECHO) if "out of memory" not in raised.text]
    best: dict[int | None, Raised] = {}
    for raised in sorted(echoes, key=lambda each: (not each.own_frame, each.cause is not None)):
        for rank in (*raised.origin.ranks, None):
            best.setdefault(rank, raised)
    return best


def echo_note(echo: Raised | None) -> str:
    """Why the exception and its line are not the cause."""
    if echo is None:
        return ""
    status = re.search(r"(CUBLAS|CUDNN)_STATUS_\w+", echo.text)
    if status is None:
        return LATE
    library = "cuBLAS" if status[1] == "CUBLAS" else "cuDNN"
    return f"{status[0]} is only an echo: {library} is not at fault. {LATE}"
