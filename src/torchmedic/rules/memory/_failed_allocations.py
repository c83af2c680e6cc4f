"""Judges and describes an allocation that failed, as a CUDA memory snapshot shows it."""

from __future__ import annotations

from torchmedic.analysis.claims import Claim, claim
from torchmedic.analysis.memory.sizes import size_of
from torchmedic.model import wording
from torchmedic.model.findings import Place, Severity
from torchmedic.model.snapshots import FailedAllocation
from torchmedic.model.usage import MemoryGroup
from torchmedic.rules.memory._gpu_message import FRAGMENTED_SHARE

USE_EXPANDABLE_SEGMENTS = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before the job starts: it changes no "
    "result."
)


def is_fragmented(failed: FailedAllocation) -> bool:
    """Whether gaps made it fail, by the same test as for an error message's figures."""
    total = failed.reserved + (failed.device_free or 0)
    return failed.reserved - failed.allocated >= max(failed.request, FRAGMENTED_SHARE * total)


def failure_claim(
    failed: FailedAllocation, title: str, explanation: list[str], fix: list[str]
) -> Claim:
    """Build the claim for a failed allocation, with the lines that held most memory."""
    severity: Severity = "note" if failed.steps_after else "error"
    after = f"The job caught this, and went on for {wording.count(failed.steps_after, 'step')}."
    return claim(
        failed,
        title=title,
        explanation=[*explanation, after if failed.steps_after else ""],
        fix=fix,
        severity=severity,
        at=failed.frame,
        label=f"asks for {size_of(failed.request)}",
        related=map(_holder, failed.holders[:3]),
    )


def _holder(held: MemoryGroup) -> Place | None:
    site, blocks = held.site, wording.count(held.blocks, "block")
    if site is None:
        return None
    label = f"{size_of(held.bytes)} in {blocks} was allocated here"
    return Place(file=site.file, line=site.line, function=site.function, label=label)
