"""GPU memory is there, but in small pieces.

PyTorch keeps the blocks that it gets from the driver, and splits them for later tensors. When
sizes vary from step to step, the gaps can add up to more than a request without any one of them
holding it.

torchmedic reports this when the memory that is reserved but unallocated is both larger than the
request and at least a tenth of the card. PyTorch's own message suggests fragmentation whatever
the figures are. In a memory snapshot it also reports a pool that keeps taking new segments, and
ends at least 30% and 1 GiB larger than its tensors ever were.

Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` (before torch 2.1, `max_split_size_mb:128`),
and pad inputs to a few fixed sizes.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.claims import Claim, Effect
from torchmedic.model.evidence import Evidence
from torchmedic.model.snapshots import FailedAllocation, Pool
from torchmedic.rules.memory import _gpu_message, _snapshots
from torchmedic.rules.rule import rule


@rule(
    "gpu-memory-fragmented",
    anchors=("out of memory",),
    refines=(*_gpu_message.RAISED_IN, "gpu-out-of-memory"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    refusals = evidence.of(FailedAllocation)
    yield from map(_snapshots.broken_up, filter(_snapshots.is_fragmented, refusals))
    if all(refusal.steps_after for refusal in refusals):
        yield from filter(None, map(_snapshots.wasteful, evidence.of(Pool)))
    shortage = _gpu_message.shortage(evidence)
    if not (shortage and (figures := shortage.figures) and figures.verdict == "fragmented"):
        return
    setting = _gpu_message.allocator_setting(shortage.seen.fact.text)
    yield shortage.claim(
        f"{figures.request} did not fit on {figures.gpu}, though {figures.unused} is reserved "
        "and unused",
        [
            f"Tensors hold only {figures.allocated} of {figures.total}. The unused memory lies "
            "in gaps between them, each too small for the request.",
            "Tensor sizes that change from step to step are the usual cause.",
        ],
        [
            f"Set {setting} before the job starts.",
            "Pad or bucket inputs to a few sizes. If it still fails, lower the batch size.",
        ],
        "likely",
    )
