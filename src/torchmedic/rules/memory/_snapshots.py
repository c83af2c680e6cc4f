"""The findings in a CUDA memory snapshot: a request that failed, a broken pool, a leak."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from torchmedic.analysis.claims import Claim, claim, place
from torchmedic.analysis.memory.sizes import GIB, size_of
from torchmedic.analysis.message_text import continuing
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Place, Severity
from torchmedic.model.snapshots import Accumulation, FailedAllocation, Pool
from torchmedic.model.usage import Held
from torchmedic.rules.memory._gpu_message import FRAGMENTED_SHARE
from torchmedic.rules.memory._leaks import CAUSAL_SHARE

WASTED_SHARE, WASTED_BYTES = 0.3, GIB  # of the pool; healthy ones lose a tenth or two
MIN_NEEDLESS = 3
MIN_LEAKED = 16 << 20

EXPANDABLE = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before the job starts: it changes no "
    "result."
)
FEW_SIZES = "Pad or bucket inputs to a few sizes."
_NAMES = {"optimizer": "optimizer state", "other": "blocks of no known kind"}


def is_fragmented(refusal: FailedAllocation) -> bool:
    """The same bar as for an error message's figures."""
    total = refusal.reserved + (refusal.device_free or 0)
    return refusal.reserved - refusal.allocated >= max(refusal.request, FRAGMENTED_SHARE * total)


def too_big(refusal: FailedAllocation, stage: str, fix: Sequence[str]) -> Claim:
    request, unused = size_of(refusal.request), refusal.reserved - refusal.allocated
    total = refusal.reserved + (refusal.device_free or 0)
    if refusal.device_free is not None and refusal.request > total:
        return _refused(
            refusal,
            f"one tensor of {request} is larger than all the {size_of(total)} that this process "
            f"could have of {refusal.device}",
            ["No amount of freeing makes it fit, and the pool's gaps play no part."],
            [
                "Print the shapes on this line, and look for an unintended broadcast. If the shape "
                "is meant, compute it in chunks.",
                "If the card is larger than that, `nvidia-smi` shows who holds the rest.",
            ],
        )
    may_fit = unused + (refusal.device_free or 0) >= refusal.request and not refusal.expandable
    kinds = sorted(refusal.categories.items(), key=lambda pair: -pair[1])
    shares = (f"{_NAMES.get(kind, kind)} {size_of(size)}" for kind, size in kinds if size)
    return _refused(
        refusal,
        f"{request} more did not fit on {refusal.device}: tensors already hold "
        f"{size_of(refusal.allocated)}",
        [
            stage,
            f"Held: {'; '.join(shares)}." if refusal.allocated else "",
            f"{size_of(unused)} more is reserved but unused{_and_free(refusal)}, so it may just "
            "fit without those gaps."
            if may_fit
            else f"The request was too big: only {size_of(unused)} is reserved but unused"
            f"{_and_free(refusal)}. Allocator settings will not help.",
        ],
        [EXPANDABLE if may_fit else "", *fix],
    )


def broken_up(refusal: FailedAllocation) -> Claim:
    unused, gap = size_of(refusal.reserved - refusal.allocated), refusal.largest_gap
    if gap is None:
        why = "Segments are expandable already, so the rest is in other streams' or graphs' pools."
    elif gap < refusal.request:
        why = f"The unused memory lies in gaps between them, and the largest is {size_of(gap)}."
    else:
        why = (
            f"One gap has {size_of(gap)}, but the request could not use it: it is another "
            "stream's or a CUDA graph's, or `max_split_size_mb` forbids splitting it."
        )
    return _refused(
        refusal,
        f"{size_of(refusal.request)} did not fit on {refusal.device}, though {unused} is reserved "
        "and unused",
        [
            f"Tensors hold {size_of(refusal.allocated)} of a pool of {size_of(refusal.reserved)}.",
            why,
        ],
        [
            "" if refusal.expandable else EXPANDABLE,
            f"{FEW_SIZES} If it still fails, lower the batch size.",
        ],
    )


def wasteful(pool: Pool) -> Claim | None:
    """Without a failure. Memory that is merely cached between two steps is no waste."""
    spare = pool.most_reserved - pool.most_allocated if pool.traced else pool.split_free
    if pool.expandable or spare < max(WASTED_BYTES, WASTED_SHARE * pool.most_reserved):
        return None
    if pool.traced and pool.needless >= MIN_NEEDLESS:
        return claim(
            pool,
            title=f"the pool on {pool.device} grew to {size_of(pool.most_reserved)}, though "
            f"tensors never held more than {size_of(pool.most_allocated)}",
            explanation=[
                f"{pool.needless:,} times after the first step it took a new segment while its "
                "gaps added up to more than the request.",
                "Tensor sizes that change from step to step are the usual cause. It does no harm "
                "until the card is full.",
            ],
            fix=[EXPANDABLE, FEW_SIZES],
            severity="warning",
            confidence="likely",
            at=pool.frame,
            label="most of those requests came from here",
        )
    if pool.traced:
        return None
    return claim(
        pool,
        title=f"{size_of(spare)} of the {size_of(pool.reserved)} reserved on {pool.device} lies in "
        "gaps between live tensors",
        explanation=["A snapshot without a history cannot show whether the next step fills them."],
        fix=[f"If the job runs out of memory: {continuing(EXPANDABLE)}"],
        severity="note",
        confidence="possible",
    )


def leaks(evidence: Evidence) -> Iterator[Claim]:
    by_device: dict[tuple[str, str], list[Accumulation]] = {}
    for each in evidence.of(Accumulation):
        by_device.setdefault((each.origin.source, each.device), []).append(each)
    for key, lines in by_device.items():
        lines.sort(key=lambda each: -each.step_bytes)
        held = sum(each.held.bytes for each in lines)
        if held >= MIN_LEAKED:
            refusals = (
                r for r in evidence.of(FailedAllocation) if (r.origin.source, r.device) == key
            )
            yield _leak(lines, held, next(refusals, None))


def _leak(lines: list[Accumulation], held: int, refusal: FailedAllocation | None) -> Claim:
    top = lines[0]
    fatal = refusal is not None and not (refusal.steps_after or is_fragmented(refusal))
    if refusal and fatal:
        fatal = held >= max(CAUSAL_SHARE * refusal.allocated, refusal.request)
    where = (
        re.sub(r".*[\\/]", "", f"{top.frame.file}:{top.frame.line}") if top.frame else "one place"
    )
    # A graph is many lines' blocks, all from the forward pass.
    graph = len(lines) > 1 and all(each.held.category == "activations" for each in lines[:2])
    others = f" and {wording.count(len(lines) - 1, 'other line')}" if lines[1:] else ""
    return claim(
        top,
        title=f"memory on {top.device} grows by {size_of(top.total_step_bytes)} a step: what "
        f"{where} allocates is not freed",
        explanation=[
            f"{top.steps_kept:,} of the {top.steps:,} steps examined left blocks behind. Those "
            f"from {where}{others} held {size_of(held)} at the end.",
            "They come from several lines of a forward pass, as when a result is kept with its "
            "graph."
            if graph
            else "",
            "A snapshot shows where memory was allocated, not which variable keeps it, nor "
            "whether that has a bound.",
        ],
        fix=[
            "Find where this result is stored or summed, and keep `.item()` or `.detach().cpu()` "
            "instead. Compute metrics under `torch.no_grad()`.",
            "`torchmedic run` on the job names the variable and the line that adds to it.",
        ],
        severity="error" if fatal else "warning",
        confidence="likely",
        at=top.frame,
        label=f"{size_of(top.step_bytes)} a step stays allocated",
        related=[
            place(top.caller, "called from here"),
            *(place(each.frame, f"{size_of(each.step_bytes)} a step") for each in lines[1:3]),
        ],
    )


def _refused(
    refusal: FailedAllocation, title: str, explanation: list[str], fix: list[str]
) -> Claim:
    severity: Severity = "note" if refusal.steps_after else "error"
    after = f"The job caught this, and went on for {wording.count(refusal.steps_after, 'step')}."
    return claim(
        refusal,
        title=title,
        explanation=[*explanation, after if refusal.steps_after else ""],
        fix=fix,
        severity=severity,
        at=refusal.frame,
        label=f"asks for {size_of(refusal.request)}",
        related=map(_holder, refusal.holders[:3]),
    )


def _holder(held: Held) -> Place | None:
    site, blocks = held.site, wording.count(held.blocks, "block")
    if site is None:
        return None
    label = f"{size_of(held.bytes)} in {blocks} was allocated here"
    return Place(file=site.file, line=site.line, function=site.function, label=label)


def _and_free(refusal: FailedAllocation) -> str:
    free = refusal.device_free
    return "" if free is None else f", and the driver has {size_of(free)}"
